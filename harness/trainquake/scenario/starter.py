"""The files that `trainquake init` gives a user's own repository."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable
from pathlib import Path

from trainquake.errors import BadInput
from trainquake.scenario.loading import shipped
from trainquake.scenario.profile_search import PROFILE as PROFILE
from trainquake.words import listed

SCENARIO = "faults/my-job.toml"
_SIGNATURE = "\n# trainquake init may replace this file until you change it: "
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


def files(with_suites: bool = True) -> dict[str, str]:
    """Each by its path, as they are for the built-in workload."""
    names = [*(f"suites/{name}.py" for name in _SUITES), *(f"faults/{name}.toml" for name in _SCENARIOS)]
    found = {name: shipped(name).read_text() for name in names if with_suites}
    return found | {SCENARIO: _OWN_JOB, PROFILE: shipped("containers/profiles/laptop.toml").read_text()}


def signed(text: str) -> str:
    """With a last line by which a later `init` knows that nobody has changed the file."""
    return f"{text}{_SIGNATURE}{zlib.crc32(text.encode()):08x}\n"


def _is_as_signed(path: Path) -> bool:
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    return text == signed(text.rpartition(_SIGNATURE)[0])


def refuse_to_undo_a_fit(folder: Path) -> None:
    """With the files of the built-in workload in their place, the suites would pass without the trainer."""
    if fitted := [name for name in files() if _is_as_signed(folder / name)]:
        raise BadInput(
            f"has {listed(fitted)} fitted to a command, and a plain init would test the built-in workload"
            " instead; to fit again, run: trainquake init -- COMMAND; to start afresh, delete that first",
            str(folder),
        )


def refuse_what_is_in_the_way(folder: Path, names: Iterable[str]) -> None:
    """A starter file that nobody has changed is not."""
    starters = files()
    in_the_way = [
        name
        for name in names
        if os.path.lexists(folder / name)
        and not (_has(folder / name, starters.get(name, "")) or _is_as_signed(folder / name))
    ]
    in_the_way += [name for name in ("suites", "faults") if (folder / name).is_file()]
    if in_the_way:
        raise BadInput(
            f"has other {listed(in_the_way)} already, and init overwrites nothing of yours;"
            " move that away, or name another folder",
            str(folder),
        )


def write(folder: Path, wanted: dict[str, str]) -> list[str]:
    """Returns the files that it made. It makes none if one is in the way."""
    try:
        new = {name: text for name, text in wanted.items() if not _has(folder / name, text)}
        refuse_what_is_in_the_way(folder, new)
        for name, text in new.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise BadInput(f"cannot be written to: {error.strerror}", str(folder)) from None
    return list(new)


def _has(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode()
