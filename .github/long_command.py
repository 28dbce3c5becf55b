"""Runs one command through several steps of a job, since GitHub gives a step at most 360 minutes.

start COMMAND...   starts it, and returns
wait MINUTES       shows its output until it ends or that time is up; fails if the command has failed
stop MINUTES       if it is still running, interrupts it, kills it after that time, and fails
"""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

#: The runner empties RUNNER_TEMP before each job.
FOLDER = Path(os.environ["RUNNER_TEMP"], "long-command")
LOCK, OUTPUT, SHOWN, PID, STATUS = (FOLDER / name for name in ("lock", "output", "shown", "pid", "status"))


def start(command: list[str]) -> int:
    FOLDER.mkdir()
    SHOWN.write_text("0")
    with LOCK.open("w") as lock, OUTPUT.open("wb") as output:
        # The supervisor inherits the lock, and holds it until the command has ended.
        fcntl.flock(lock, fcntl.LOCK_EX)
        supervisor = subprocess.Popen(
            [sys.executable, __file__, "supervise", *command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
    while not PID.exists() and supervisor.poll() is None:
        time.sleep(0.05)
    return 0


def supervise(command: list[str]) -> int:
    # A signal that the runner ignores would be ignored by the command too.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    process = subprocess.Popen(command, env=os.environ | {"PYTHONUNBUFFERED": "1"}, start_new_session=True)
    PID.with_suffix(".new").write_text(str(process.pid))
    PID.with_suffix(".new").rename(PID)
    status = process.wait()
    STATUS.write_text(str(status if status >= 0 else 128 - status))
    return 0


def wait(minutes: float) -> int:
    if not ends_within(minutes):
        print("\nIt is still running, and the next step goes on from here.")
        return 0
    if not STATUS.exists():
        print("\nIt ended with no exit status.")
        return 1
    return int(STATUS.read_text())


def stop(minutes: float) -> int:
    if not FOLDER.exists():
        return 0
    if not is_running():
        # It may have ended since the last wait.
        return wait(0)
    print("It has not finished, so it is interrupted.", flush=True)
    os.kill(int(PID.read_text()), signal.SIGINT)
    if not ends_within(minutes):
        os.killpg(int(PID.read_text()), signal.SIGKILL)
    return 1


def ends_within(minutes: float) -> bool:
    deadline = time.monotonic() + 60 * minutes
    while True:
        has_ended = not is_running()
        show_new_output()
        if has_ended or time.monotonic() > deadline:
            return has_ended
        time.sleep(0.2)


def is_running() -> bool:
    with LOCK.open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def show_new_output() -> None:
    with OUTPUT.open("rb") as output:
        output.seek(int(SHOWN.read_text()))
        if new := output.read():
            sys.stdout.buffer.write(new)
            sys.stdout.buffer.flush()
            # A cancelled step may end at any moment, and the next one reads this.
            SHOWN.with_suffix(".new").write_text(str(output.tell()))
            SHOWN.with_suffix(".new").rename(SHOWN)


def main() -> int:
    match sys.argv[1:]:
        case ["start", *command] if command:
            return start(command)
        case ["supervise", *command]:
            return supervise(command)
        case ["wait", minutes]:
            return wait(float(minutes))
        case ["stop", minutes]:
            return stop(float(minutes))
    print(__doc__, file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
