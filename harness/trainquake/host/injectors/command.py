"""The fault that runs a user's own commands on the victim's host."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Generator
from typing import Any

from trainquake.host.plugins.injection import Inconclusive, Injection, Missed
from trainquake.host.plugins.keys import BadKey, CommandLine
from trainquake.host.plugins.registry import DEFAULT_DURATION, fault

#: When the run ends, the agent waits a little longer than this for faults to be undone.
UNDO_AT_THE_END = 20.0


def _check_keys(keys: dict[str, Any]) -> dict[str, Any]:
    if not keys["run"] or not keys["run"][0]:
        raise BadKey("run", 'is empty; write for instance ["./drain-switch.sh", "on"]')
    return {"duration": DEFAULT_DURATION if keys.get("undo") else 0.0}


@fault("command", duration=0.0, check_keys=_check_keys)
def command(
    injection: Injection, run: CommandLine, undo: CommandLine | None = None
) -> Generator[str, None, str]:
    """Your command `run` is run on the victim's host, and after `duration`, `undo`."""
    env = {
        **os.environ,
        "TRAINQUAKE_REPLICA": "" if injection.replica is None else str(injection.replica),
        "TRAINQUAKE_PIDS": " ".join(map(str, injection.pids)),
    }
    deadline = math.inf

    def undo_is_overdue() -> bool:
        nonlocal deadline
        if injection.closing.is_set():
            deadline = min(deadline, time.monotonic() + UNDO_AT_THE_END)
        return time.monotonic() > deadline

    try:
        proof = _execute(run, injection.folder, env, injection.closing.is_set)
    except Inconclusive:
        # It may have done half of its work.
        with contextlib.suppress(Inconclusive):
            if undo:
                _execute(undo, injection.folder, env, undo_is_overdue)
        raise
    yield proof
    return _execute(undo, injection.folder, env, undo_is_overdue) if undo else ""


def _execute(argv: list[str], folder: str, env: dict[str, str], give_up: Callable[[], bool]) -> str:
    """Says how it ended, and raises `Missed` unless that was with status 0."""
    # Not a pipe, which a process that it leaves in the background would hold open.
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                argv,
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            raise Missed(f"cannot run {argv[0]} in {folder}: {error.strerror}") from None
        while process.poll() is None:
            if give_up():
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                raise Missed(f"{argv[0]} had not finished when the run ended")
            time.sleep(0.005)
        size = os.fstat(output.fileno()).st_size
        lines = (
            os.pread(output.fileno(), 4000, max(0, size - 4000)).decode(errors="replace").strip().splitlines()
        )
    said = f"{argv[0]} exited with status {process.returncode}" + "".join(f": {line}" for line in lines[-1:])
    if process.returncode:
        raise Missed(said)
    return said
