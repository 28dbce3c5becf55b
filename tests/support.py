"""Helpers that several test files share."""

import contextlib
import os
import re
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from trainquake.history import store

ROOT = Path(__file__).parents[1]
JOBS = ROOT / "tests" / "jobs"
SHARED_DATA = ROOT.parent / "shared" / "data"
TIMEOUTS = {"heartbeat": "600ms", "collective": "1s", "join": "1500ms"}
CLI = [sys.executable, "-m", "trainquake"]


def verdicts(run):
    return {name: check.verdict for name, check in run.checks.items()}


def failed(run):
    return {name for name, verdict in verdicts(run).items() if verdict == "fail"}


def events(run, kind):
    return [event for event in store.read_history(getattr(run, "folder", run)) if isinstance(event, kind)]


def cli(*arguments, timeout=200, **options):
    return subprocess.run(
        [*CLI, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )


def doctor_lines(output):
    """By status, each line of `trainquake doctor` with its advice."""
    lines = {}
    for status, text in re.findall(r"^  (\w+) +(.*(?:\n {11}.*)*)", output, re.MULTILINE):
        lines.setdefault(status, []).append(" ".join(text.split()))
    return lines


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def marked_processes(mark):
    """Live processes whose environment has `mark` in it, each with its network namespace."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark.encode() in (entry / "environ").read_bytes():
                found[int(entry.name)] = os.readlink(entry / "ns" / "net")
    return found


def install(tmp_path, requirement):
    """Into a new environment, which borrows this one's dependencies but not its editable trainquake."""
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    flags = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"]
    subprocess.run([venv / "bin" / "python", "-m", "pip", "install", *flags, requirement], check=True)
    (tmp_path / "empty").mkdir()
    return venv / "bin" / "trainquake"
