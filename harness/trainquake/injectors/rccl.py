"""Faults inside RCCL or NCCL. This arms `interposer.c`, whose count of hits is the proof."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Callable

from trainquake.injectors.hit import Report
from trainquake.wire import in_background

MODES = {"rccl-error": 1, "rccl-async-error": 2, "rccl-hang": 3, "rccl-delay": 4}
_CALLS = ("allreduce", "reduce-scatter", "all-gather", "broadcast", "send", "receive")
#: A bit for each call of the interposer.
OPERATIONS = {"any": 2 ** len(_CALLS) - 1, **{name: 1 << place for place, name in enumerate(_CALLS)}}
_PROOF = {
    "rccl-error": "calls that returned ncclSystemError",
    "rccl-async-error": "polls that were told of ncclSystemError",
    "rccl-hang": "calls that hung",
    "rccl-delay": "calls delayed",
}
#: An asynchronous error stays until its communicator is aborted, but not for ever.
_LINGER = 600.0


def arm(kind: str, hit: Report) -> None:
    library = ctypes.CDLL(None)
    if not hasattr(library, "trainquake_arm"):
        hit.missed("the interposer is not loaded: does the command replace LD_PRELOAD?")
        return
    library.trainquake_hits.restype = ctypes.c_long
    delay = ctypes.c_long(round(hit.settings.get("delay", 0) * 1e6))
    slot = library.trainquake_arm(MODES[kind], OPERATIONS[hit.settings["operation"]], delay)
    if slot < 0:
        hit.missed("too many rccl faults are armed in this rank")
    else:
        in_background(_follow, kind, hit, library, slot)


def _follow(kind: str, hit: Report, library: ctypes.CDLL, slot: int) -> None:
    try:
        _wait(lambda: library.trainquake_hits(slot), math.inf)
        hit.landed(f"{_PROOF[kind]}: {library.trainquake_hits(slot)}")
        if kind != "rccl-error":
            _wait(lambda: library.trainquake_aborted(slot), hit.duration or _LINGER)
        aborted, hits = library.trainquake_aborted(slot), library.trainquake_hits(slot)
    finally:
        library.trainquake_disarm(slot)
    if hit.duration:
        hit.ended("its communicator was aborted" if aborted else f"in all: {hits}")


def _wait(until: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not until() and time.monotonic() < deadline:
        time.sleep(0.002)
