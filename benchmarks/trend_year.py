"""How long `trainquake compare` takes on a year of nights, and how much it keeps.

Each night is a pytest invocation of 40 copies of a stored run, with simulated figures and a new commit.
"""

import resource
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec
from simulated_nights import NOISES, simulate
from targets import leave, report

import trainquake
from trainquake.history import store
from trainquake.report import invocation

TESTS, NIGHTS = 40, 365
STORED = Path(__file__).parents[1] / "tests/stored/30b5e50/run"


def write_nights(parent):
    result = trainquake.open_run(STORED).result
    plan, suite = (STORED / store.PLAN).read_bytes(), simulate(NOISES["usual"], 0, TESTS, NIGHTS)
    for night in range(NIGHTS):
        started = (datetime.now(UTC) - timedelta(days=NIGHTS - night)).isoformat(timespec="seconds")
        tests = []
        for number, figures in enumerate(suite):
            (folder := parent / f"{night:03}" / f"test_{number}").mkdir(parents=True)
            for fault in result.faults:
                # One test becomes four times slower in mid-year.
                slower = 4 if number == 0 and night > NIGHTS // 2 else 1
                fault.recovery.seconds = slower * float(figures["recovery"][night])
            result.started, result.commit, result.repeat = started, f"{night:012x}", "pytest suites/"
            result.start_seconds = float(figures["start"][night])
            result.loss_by_step = {step: float(figures["loss"][night]) for step in (8, 16, 32, 50)}
            (folder / store.PLAN).write_bytes(plan)
            (folder / store.RESULT).write_bytes(msgspec.json.encode(result))
            tests.append(invocation.StoredTest(name=folder.name, outcome="passed", folder=folder.name))
        stored = invocation.StoredInvocation(started=started, verdict="pass", tests=tests)
        store.write_json(folder.parent / invocation.FILE, stored)


def timed(source, out):
    began = time.monotonic()
    command = [sys.executable, "-m", "trainquake", "compare", source, "--out", out]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "regression: test_0: median recovery" in done.stdout, done.stderr
    return time.monotonic() - began


def main():
    with tempfile.TemporaryDirectory() as scratch:
        nights, out = Path(scratch, "nights"), Path(scratch, "trends")
        write_nights(nights)
        report(f"reading {TESTS * NIGHTS:,} run folders", timed(nights, out), " s", most=60)
        report("one night, with a year kept", timed(nights / f"{NIGHTS - 1:03}", out), " s", most=15)
        report("most memory", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000, " MB")
        for path in sorted(out.iterdir()):
            report(path.name, path.stat().st_size / 1e6, " MB")
    leave()


if __name__ == "__main__":
    main()
