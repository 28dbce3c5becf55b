"""The files that `trainquake init` gives a user's own repository."""

from __future__ import annotations

from pathlib import Path

from trainquake.errors import BadInput
from trainquake.scenario.loading import shipped
from trainquake.words import listed

#: pytest takes this profile from its root folder, if it is given no other.
PROFILE = "chaos-profile.toml"
_SUITES = (
    "conftest",
    "test_recovery",
    "test_quorum_continuity",
    "test_loss_parity",
    "test_network",
    "test_lighthouse",
)
_SCENARIOS = ("kill-one-replica", "partition-one-replica", "bad-network", "rccl-every-180s", "mixed-soak")
_OWN_JOB = """\
# Your own trainer. Once the command is right: trainquake run faults/my-job.toml
[job]
# It runs once for each replica, in this folder, and is told of the others by torchft's usual variables.
folder = ".."
command = ["torchrun", "--nproc-per-node=1", "train.py", "--seed={seed}"]
replicas = 3
steps = 40

[job.timeouts]
join = "15s"  # above the timeout of your process group

[[faults]]
kind = "kill"
target = "replica:2"
at_step = 10
phase = "before-allreduce"
"""


def write(folder: Path) -> list[str]:
    """Returns the files that it made. It makes none if one is in the way."""
    names = [*(f"suites/{name}.py" for name in _SUITES), *(f"faults/{name}.toml" for name in _SCENARIOS)]
    files = {name: shipped(name).read_text() for name in names}
    files |= {"faults/my-job.toml": _OWN_JOB, PROFILE: shipped("containers/profiles/laptop.toml").read_text()}
    try:
        new = {name: text for name, text in files.items() if not _has(folder / name, text)}
        in_the_way = [name for name in new if (folder / name).exists() or (folder / name).is_symlink()]
        in_the_way += [name for name in ("suites", "faults") if (folder / name).is_file()]
        if in_the_way:
            raise BadInput(
                f"has other {listed(in_the_way)} already, and init overwrites nothing; name another folder",
                str(folder),
            )
        for name, text in new.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    except OSError as error:
        raise BadInput(f"cannot be written to: {error.strerror}", str(folder)) from None
    return list(new)


def _has(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode()
