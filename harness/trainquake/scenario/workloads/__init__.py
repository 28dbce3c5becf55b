"""The built-in workloads, as the controller sees them. Their trainers run on the hosts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainquake.errors import BadInput
from trainquake.scenario.models import Job
from trainquake.scenario.workloads import tiny_llama, titan
from trainquake.words import suggestion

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
    #: Whether all its state is known to be in its state dict, so that its variables need not be searched.
    has_known_state: bool = True


WORKLOADS = {
    "tiny-llama": Workload(
        "trainquake.host.workloads.tiny_llama.train",
        tiny_llama.resolve,
        "trainquake.host.workloads.tiny_llama.recipe:replayable",
    ),
    "titan": Workload("trainquake.host.workloads.titan.train", titan.resolve, forks=False, ranks=2, pace=5),
}


def workload_named(name: str) -> Workload:
    if name not in WORKLOADS:
        raise BadInput(f"unknown workload {name!r}; {suggestion(name, WORKLOADS)}", "workload")
    return WORKLOADS[name]
