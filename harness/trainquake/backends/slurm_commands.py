"""The command lines that SLURM and its container wrappers are given."""

from __future__ import annotations

import csv
import io
import math
import os
import re
import subprocess
import sys

from trainquake.backends import Waiting
from trainquake.backends.remote import RUN_LABEL, deadline_of
from trainquake.errors import BackendError
from trainquake.scenario.backend_configs import Mount, SlurmConfig
from trainquake.scenario.plan import Plan

#: What the commands say of a controller that is overloaded, or is being restarted.
BUSY = re.compile(
    r"Socket timed out|Unable to contact slurm controller|Zero Bytes were|temporarily unavailable"
)


def environment() -> dict[str, str]:
    """Without what an enclosing job has set, which salloc, srun and squeue would take for their defaults."""
    ours = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
    return {
        name: value
        for name, value in os.environ.items()
        if name in ours or not name.startswith(("SLURM_", "SRUN_", "SQUEUE_", "SCANCEL_"))
    }


def ask(*argv: str) -> str:
    """For a command that does no harm if it is run twice."""
    return Waiting.for_an_answer(60).outlast(BUSY, lambda: _run(argv))


def _run(argv: tuple[str, ...]) -> str:
    try:
        done = subprocess.run(
            argv,
            input="",
            capture_output=True,
            text=True,
            errors="replace",
            env=environment(),
            timeout=120,
            start_new_session=True,
        )
    except FileNotFoundError:
        raise BackendError(f"there is no {argv[0]} here; run trainquake on a login node") from None
    except subprocess.TimeoutExpired:
        raise BackendError(f"{argv[0]} did not answer in two minutes") from None
    if done.returncode:
        raise BackendError(complaint(done.stderr.splitlines()) or f"{argv[0]} failed")
    return done.stdout


def complaint(lines: list[str]) -> str:
    said = [line.split("error: ")[-1].strip() for line in lines if line.strip()]
    return "; ".join(dict.fromkeys(said[-2:]))


def request(plan: Plan, for_a_service: bool) -> list[str]:
    """The flags of one allocation."""
    config = plan.profile.slurm
    values: dict[str, object] = {
        "partition": config.lighthouse_partition or config.partition if for_a_service else config.partition,
        "account": config.account,
        "qos": config.qos,
        "time": math.ceil((config.time_limit or deadline_of(plan)) / 60),
        "nodes": 1 if for_a_service else config.nodes_per_replica,
        "ntasks-per-node": 1,
    }
    if not for_a_service:
        values["cpus-per-task"] = config.cpus or max(1, plan.most_ranks // config.nodes_per_replica)
        values["mem"] = f"{config.memory >> 20}M" if config.memory else _whole_node_memory(config.flags)
        values["gres" if config.gres else "gpus-per-node"] = config.gres or plan.gpus_per_host
    extra = _without_resources(config.flags) if for_a_service else config.flags
    return [*(f"--{name}={value}" for name, value in values.items() if value), *extra]


def _whole_node_memory(flags: list[str]) -> str | None:
    """--exclusive grants every CPU of a node, but only the memory that was asked for. 0 asks for all."""
    asked = any(flag.startswith("--mem") and not flag.startswith("--mem-bind") for flag in flags)
    return "0" if "--exclusive" in flags and not asked else None


def _without_resources(flags: list[str]) -> list[str]:
    """GPUs or a whole node would be wasted on a service."""
    kept, wanted = [], True
    for word in flags:
        if word.startswith("-"):
            wanted = not word.startswith(
                ("--exclusive", "--gpu", "--gres", "-G", "--mem", "--cpus-per", "-c")
            )
        kept += [word] * wanted
    return kept


def step(job: str, node: str, name: str, gpus: int) -> list[str]:
    """Runs one task on one node of a job, with all that the job has there."""
    config = [f"--jobid={job}", f"--nodelist={node}", "--nodes=1", "--ntasks=1", "--overlap", "--whole"]
    if gpus:
        # A step inherits no GPUs that came with --exclusive, and asks one node for all those of --gpus.
        config.append(f"--gres=gpu:{gpus}")
    return ["srun", *config, f"--job-name={name}", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--quiet"]


def python_in_wrapper(
    config: SlurmConfig, mounts: list[Mount], device: str, run: str, name: str, starts: bool
) -> list[str]:
    """What follows srun's flags. With `starts` it makes the host's container, and otherwise it joins it."""
    python = config.python or ["python3" if config.container else sys.executable]
    image, flags = config.image or "", config.container_flags
    if config.container == "pyxis":
        if not starts:
            # A container that could be joined needs a name, and Pyxis may leave a named one on the node.
            return ["python3"]
        # enroot's root is read-only by default, and has no home, so no library could write its cache.
        return [f"--container-image={image}", "--container-writable", *_pyxis_mounts(mounts), *flags, *python]
    mounts_given = [
        word
        for each in mounts
        for word in (
            "--mount",
            _fields(
                "type=bind", f"source={each.source}", f"destination={each.at}", *["readonly"] * each.read_only
            ),
        )
    ]
    if config.container == "apptainer":
        # Its containers share the node's network, where a second one finds the agent's socket.
        gpus = {"rocm": ["--rocm"], "cuda": ["--nv"]}.get(device, [])
        return ["apptainer", "--quiet", "exec", "--no-eval", *gpus, *mounts_given, *flags, image, *python]
    if config.container == "docker":
        if not starts:
            return ["docker", "exec", "--interactive", name, *python]
        gpus = {
            "rocm": ["--device=/dev/kfd", "--device=/dev/dri", "--group-add=video"],
            "cuda": ["--gpus=all"],
        }.get(device, [])
        making = [
            "--rm",
            "--pull=missing",
            "--network=host",
            "--ipc=host",
            f"--name={name}",
            f"--label={RUN_LABEL}={run}",
        ]
        return [
            "docker",
            "run",
            *making,
            *gpus,
            *mounts_given,
            *flags,
            f"--entrypoint={python[0]}",
            image,
            *python[1:],
        ]
    return python


def _pyxis_mounts(mounts: list[Mount]) -> list[str]:
    for mount in mounts:
        if not mount.suits_pyxis:
            raise BackendError(f"Pyxis cannot mount {mount.source}, which has a comma or a colon")
    listed = ",".join(f"{mount.source}:{mount.at}{':ro' if mount.read_only else ''}" for mount in mounts)
    return [f"--container-mounts={listed}"] if mounts else []


def _fields(*fields: str) -> str:
    """Docker and Apptainer both read --mount as a line of CSV."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(fields)
    return line.getvalue()
