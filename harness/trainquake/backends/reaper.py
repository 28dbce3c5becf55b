"""Releases what a ledger lists: at the end of its run, or by itself if the controller dies."""

import sys
import time
from pathlib import Path

from trainquake.backends import backend_named, ledger
from trainquake.errors import TrainquakeError
from trainquake.host.system import scratch
from trainquake.scenario.models import Profile


def holder(folder: Path) -> str:
    """The backend and the id of the run whose ledger this is, or nothing if the folder has none."""
    lines = ledger.read(folder)
    return f"{lines[0]['profile']['backend']} run {lines[0]['run']}" if lines else ""


def sweep(folder: Path) -> int:
    if not (lines := ledger.read(folder)):
        return 0
    head, *entries = lines
    profile = Profile(**head["profile"])
    return backend_named(profile.backend).sweep(profile, head["run"], entries)


def main() -> None:
    """The reaper. Its standard input ends when the controller does."""
    folder = Path(sys.argv[1])
    sys.stdin.buffer.read()
    deadline, clean_sweeps = time.monotonic() + 600, 0
    # A request that was under way when the controller died may be granted a little later.
    while clean_sweeps < 2 and time.monotonic() < deadline:
        try:
            clean_sweeps = 0 if sweep(folder) else clean_sweeps + 1
        except TrainquakeError:
            clean_sweeps = 0
            time.sleep(5)
        for process in scratch.strays(folder):
            process.signal(15)
        time.sleep(1)
    if clean_sweeps == 2:
        scratch.remove(folder)
