"""The built-in workloads, as the controller sees them. Their trainers run on the hosts."""

from __future__ import annotations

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
    #: Run once for each rank. Its `main()` finds its settings as JSON in `sys.argv[1]`.
    module: str
    #: Checks `job.options` and fills in their defaults.
    resolve_options: Callable[[Job, Path], dict[str, Any]]


def _tiny_llama_options(job: Job, folder: Path) -> dict[str, Any]:
    # Hosts import this package too, and need not have pydantic.
    from trainquake.workloads.tiny_llama.options import resolve

    return resolve(job, folder)


WORKLOADS = {"tiny-llama": Workload("trainquake.workloads.tiny_llama.train", _tiny_llama_options)}


def workload_named(name: str) -> Workload:
    if name not in WORKLOADS:
        raise BadInput(f"unknown workload {name!r}; {suggestion(name, WORKLOADS)}", "workload")
    return WORKLOADS[name]
