"""What a container is given of the run's folder, and whose files it writes."""

from __future__ import annotations

import getpass
import os
from pathlib import Path

from trainquake.history.store import JOB
from trainquake.scenario.backend_configs import Mount
from trainquake.scenario.plan import Plan


def uses_run_dir(plan: Plan) -> bool:
    job = plan.job
    if job.takes("run_dir") or "{run_dir}" in (job.checkpoint_folder or ""):
        return True
    # That is where a built-in workload saves by default.
    return job.restart_policy.restarts_whole_job and job.checkpoint_folder is None


def owner_of(mounts: list[Mount]) -> tuple[str, int, list[int]] | None:
    """The user's name, id and groups, if a container with these mounts could leave files of root's here."""
    if os.getuid() == 0 or all(mount.read_only for mount in mounts):
        return None
    try:
        name = getpass.getuser()
    except (KeyError, OSError):
        name = f"user-{os.getuid()}"
    return name, os.getuid(), [os.getgid(), *os.getgroups()]


def with_run_dir(plan: Plan, run_folder: Path, given: list[Mount]) -> list[Mount]:
    """Those mounts, and `{run_dir}` if the job uses it. The rest of the run's folder is never writable."""
    mounts = {mount.at: mount for mount in given}
    folder, job_folder = run_folder.resolve(), run_folder / JOB
    for mount in list(mounts.values()):
        # The reports are often inside the folder that a command runs in.
        if not mount.read_only and folder.is_relative_to(source := Path(mount.source).resolve()):
            inside = Path(mount.at, folder.relative_to(source))
            mounts[str(inside)] = Mount(source=str(folder), target=str(inside), read_only=True)
            mounts[str(inside / JOB)] = Mount(source=str(job_folder), target=str(inside / JOB))
    if uses_run_dir(plan):
        mounts[str(job_folder)] = Mount(source=str(job_folder))
    # Pyxis mounts in this order, and a folder would cover what had been mounted inside it.
    return sorted(mounts.values(), key=lambda mount: len(Path(mount.at).parts))
