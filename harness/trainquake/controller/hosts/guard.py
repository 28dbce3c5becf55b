"""What the hosts are told so that they keep a user's job from the files that were there before the run."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from trainquake.backends.interposer import guard_interposer
from trainquake.controller.hosts.bucket import CREDENTIALS
from trainquake.controller.hosts.storage import checkpoint_folder
from trainquake.errors import BackendError, BadInput
from trainquake.history import store
from trainquake.host.guard import LIBRARY, VARIABLE
from trainquake.host.protocol.messages import GuardFiles
from trainquake.host.system import scratch
from trainquake.scenario.plan import Plan

#: These have a server or another machine start the trainer, so it is no descendant of ours.
_STARTS_ELSEWHERE = ("ssh", "docker", "kubectl", "qsub", "bsub", "srun")
_DROPS_VARIABLES = re.compile(
    r"(--export|(SBATCH_EXPORT|SLURM_EXPORT_ENV))[= ](?!['\"]?ALL\b)[^\s]+", re.IGNORECASE
)


def validate(plan: Plan) -> None:
    """Refuse a command whose trainer would run unguarded."""
    command = plan.job.command or [""]
    program = os.path.basename(command[0])
    stays_here = (
        program == "srun" and "SLURMD_NODENAME" in os.environ and os.environ.get("SLURM_NNODES") == "1"
    )
    if program in _STARTS_ELSEWHERE and not stays_here:
        raise BadInput(
            f"has {program} start the trainer, so it could not be watched, or kept from your files;"
            " give the trainer's own command, and a profile that says where to run it",
            "job.command",
        )
    if program == "sbatch":
        texts = [
            " ".join(command),
            *(f"{name}={value}" for name, value in (os.environ | plan.variables).items()),
        ]
        for script in filter(Path.is_file, (Path(plan.folder, word[:255]) for word in command[1:])):
            with script.open(errors="replace") as file:
                texts.append(file.read(1 << 20))
                break
        if found := _DROPS_VARIABLES.search("\n".join(texts)):
            raise BadInput(
                f"has {found[0]}, so the job could not be watched, or kept from your files;"
                " begin that list with ALL",
                "job.command",
            )


@contextlib.contextmanager
def guard_request(plan: Plan, folder: Path, run_dir: Path, hidden: list[str]) -> Iterator[GuardFiles]:
    """The local backend's hosts share one private view. On the others, each host has its own."""
    is_local = plan.profile.backend == "local"
    hosts_differ = not is_local and (plan.job.replicas * plan.hosts_per_replica > 1 or plan.loses_hosts)
    request = GuardFiles(
        library=guard_interposer().hex(),
        run_dir=str(run_dir),
        checkpoint_folder=str(checkpoint_folder(plan, run_dir)),
        needs_real_checkpoints=plan.needs_file_operations or (hosts_differ and bool(plan.faults)),
        has_other_machines=not is_local,
        hidden=[*hidden, *CREDENTIALS] if plan.job.takes("bucket") else hidden,
        began=time.monotonic(),
    )
    if not is_local:
        if plan.job.is_launcher:
            request.batch_address = f"@trainquake-guard-{os.urandom(8).hex()}"
        yield request
        return
    request.state = tempfile.mkdtemp(prefix=scratch.PREFIX, dir=scratch.parent())
    request.private = str(folder / store.PRIVATE)
    ledger = scratch.hold(request.state)
    try:
        yield request
    finally:
        shutil.rmtree(request.state, ignore_errors=True)
        os.close(ledger)
        # An empty slot only stood for a deleted file.
        for slot in [*Path(request.private).glob("*"), Path(request.private)]:
            with contextlib.suppress(OSError):
                slot.rmdir()


def batch_variables(request: GuardFiles, folder: Path, env: dict[str, str]) -> dict[str, str]:
    """A batch job starts before any agent on its nodes, so it gets the library from the run's folder."""
    library = folder / "probe" / LIBRARY
    if not request.library or re.search(r"[\s:]", str(library)):
        needs = "a run folder with no space or colon in its path" if request.library else "a C compiler here"
        raise BackendError(f"to keep your files safe from a batch job, trainquake needs {needs}")
    library.write_bytes(bytes.fromhex(request.library))
    return {VARIABLE: request.batch_address, "LD_PRELOAD": f"{env['LD_PRELOAD']}:{library}"}
