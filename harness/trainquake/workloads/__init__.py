"""The built-in workloads, as the controller sees them. Their trainers run on the hosts."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainquake.errors import BadInput
from trainquake.words import suggestion

if TYPE_CHECKING:
    from trainquake.scenario.models import Job

DEFAULT_WORKLOAD = "tiny-llama"


@dataclass(frozen=True)
class Workload:
    #: Run once for each rank. Its `main()` finds its settings as JSON in `sys.argv[1]`, and calls its `run`.
    module: str
    #: Checks `job.options` and fills in their defaults.
    resolve_options: Callable[[Job, Path], dict[str, Any]]
    #: The function that makes its `Replayable` from its settings, as "module:function".
    replayable: str = ""
    #: Whether ranks may be forked from a parent that has imported it.
    forks: bool = True
    #: The default of `ranks_per_replica`.
    ranks: int = 1
    #: What the default timeouts are multiplied by.
    pace: float = 1.0


def _tiny_llama_options(job: Job, folder: Path) -> dict[str, Any]:
    # Hosts import this package too, and need not have pydantic.
    from trainquake.workloads.tiny_llama.options import resolve

    return resolve(job, folder)


def _titan_options(job: Job, folder: Path) -> dict[str, Any]:
    from trainquake.workloads.titan.options import resolve

    return resolve(job, folder)


WORKLOADS = {
    "tiny-llama": Workload(
        "trainquake.workloads.tiny_llama.train",
        _tiny_llama_options,
        "trainquake.workloads.tiny_llama.recipe:replayable",
    ),
    "titan": Workload("trainquake.workloads.titan.train", _titan_options, forks=False, ranks=2, pace=5),
}


def run_as_a_process(run: Callable[[dict[str, Any]], None]) -> None:
    try:
        run(json.loads(sys.argv[1]))
    except Exception:
        # A normal exit would wait for torchft's quorum thread, with heartbeats going out meanwhile.
        sys.excepthook(*sys.exc_info())
        sys.stderr.flush()
        os._exit(1)


def workload_named(name: str) -> Workload:
    if name not in WORKLOADS:
        raise BadInput(f"unknown workload {name!r}; {suggestion(name, WORKLOADS)}", "workload")
    return WORKLOADS[name]
