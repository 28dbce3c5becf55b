"""Takes a rank's Python stacks, even while it holds the GIL."""

from __future__ import annotations

import contextlib
import linecache
import os
import queue
import time
from pathlib import Path

from trainquake.host.agent.probes import Probe
from trainquake.host.agent.uplink import Uplink
from trainquake.host.protocol import Fields
from trainquake.host.protocol.messages import DumpStacks, StacksDumped, StacksGoTo
from trainquake.host.system.thread_dumps import DumpedFrame, threads_in

#: A probe that has not answered by then cannot get the GIL.
_PATIENCE = 1.0
_MOST_FRAMES, _MOST_THREADS = 60, 16


def report_stacks(probe: Probe, number: int, uplink: Uplink) -> None:
    fields: Fields = {"state": "silent"}
    if probe.process.state() in ("T", "t"):
        fields["state"] = "stopped"
    elif probe.stacks is not None:
        with contextlib.suppress(OSError):
            fields = _take(probe, probe.stacks, number)
    uplink.event("stacks", **vars(probe.identity), number=number, **fields)


def _take(probe: Probe, where: StacksGoTo, number: int) -> Fields:
    path = Path(where.path)
    earlier = path.stat().st_size
    probe.connection.send(DumpStacks(number))
    answer = _answer(probe, number)
    # Python gives up its handlers as it exits, and the signal would then end the process.
    if answer is None and probe.process.handles(where.signal):
        # Only now, since a dump from a signal handler is unsafe while Python code runs. It goes to the
        # probe's thread, so that no call of the trainer's is interrupted.
        os.kill(where.listener, where.signal)
        size, deadline = earlier, time.monotonic() + _PATIENCE
        while time.monotonic() < deadline and not earlier < size == path.stat().st_size:
            size = path.stat().st_size
            time.sleep(0.05)
    dumped = threads_in(path.read_bytes()[earlier:])
    threads = {thread: list(map(_with_its_code, frames[:_MOST_FRAMES])) for thread, frames in dumped.items()}
    return {
        "state": "running" if answer else "holds-gil" if threads else "silent",
        "frames": threads.pop(where.trainer, []),
        "others": list(threads.values())[:_MOST_THREADS],
        "collectives": answer.collectives if answer else [],
    }


def _answer(probe: Probe, number: int) -> StacksDumped | None:
    with contextlib.suppress(queue.Empty):
        while (answer := probe.dumps.get(timeout=_PATIENCE)).number != number:
            pass
        return answer
    return None


def _with_its_code(frame: DumpedFrame) -> Fields:
    return frame._asdict() | {"code": linecache.getline(frame.file, frame.line).strip()[:200]}
