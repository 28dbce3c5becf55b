"""Where a job keeps its checkpoints, and how its hosts are to watch that folder."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import Any

from trainquake.backends.interposer import storage_interposer, why_not_built
from trainquake.errors import Unsupported
from trainquake.host.protocol.messages import WatchStorage
from trainquake.scenario.plan import Plan
from trainquake.stacks import stack_of


def validate(plan: Plan) -> None:
    if plan.job.takes("bucket") and (reason := why_not_built(storage_interposer)):
        raise Unsupported(
            f"has {{bucket}}, so the job's saves have to be followed, but {reason}", "job.command"
        )
    for entry, fault in plan.kinds():
        if fault.needs_file_operations and (reason := why_not_built(storage_interposer)):
            raise Unsupported(f"{fault.label()} has to see file operations, but {reason}", f"faults[{entry}]")


def checkpoint_folder(plan: Plan, run_dir: Path) -> Path:
    given = plan.job.checkpoint_folder
    if given is None:
        return run_dir if plan.job.command else run_dir / "checkpoints"
    if plan.job.command or given.startswith("{run_dir}"):
        return Path(given.replace("{run_dir}", str(run_dir)))
    # A folder of this run's own, so that it never resumes from another's.
    own = hashlib.sha256(f"{run_dir} {run_dir.stat().st_ino} {os.getpid()}".encode()).hexdigest()[:10]
    return Path(given, f"trainquake-{own}")


def watch_request(plan: Plan, run_dir: Path, recording: dict[str, Any]) -> WatchStorage | None:
    """`recording` has more fields of the request."""
    is_wanted = stack_of(plan).needs_checkpoints and not why_not_built(storage_interposer)
    if not (plan.needs_file_operations or is_wanted or plan.job.takes("bucket")):
        return None
    return WatchStorage(
        folder=str(checkpoint_folder(plan, run_dir)),
        library=storage_interposer().hex(),
        is_shared=plan.job.replicas * plan.hosts_per_replica > 1,
        has_a_bucket=plan.job.takes("bucket"),
        follows_syncs=bool(recording) or any(fault.kind == "power-loss" for _, fault in plan.kinds()),
        **recording,
    )
