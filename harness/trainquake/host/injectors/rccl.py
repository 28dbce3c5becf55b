"""Faults inside RCCL or NCCL. This arms `interposer.c`, whose count of hits is the proof."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Callable
from typing import Literal, get_args

from trainquake.host.injectors.victims import RankInjection
from trainquake.host.plugins.keys import PositiveSeconds
from trainquake.host.plugins.registry import DEFAULT_DURATION, fault
from trainquake.host.protocol.connection import in_background

MODES = {"rccl-error": 1, "rccl-async-error": 2, "rccl-hang": 3, "rccl-delay": 4}
#: After "any", in the interposer's order.
Operation = Literal["any", "allreduce", "reduce-scatter", "all-gather", "broadcast", "send", "receive"]
_CALLS = [name for name in get_args(Operation) if name != "any"]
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


@fault("rccl-error", where="rank", manual=True, needs="rccl")
def rccl_error(injection: RankInjection, operation: Operation = "any") -> None:
    """One call of RCCL or NCCL returns an error."""
    _arm(injection, operation)


@fault("rccl-async-error", where="rank", manual=True, needs="rccl")
def rccl_async_error(injection: RankInjection, operation: Operation = "any") -> None:
    """A communicator reports an asynchronous error, until it is aborted."""
    _arm(injection, operation)


@fault("rccl-hang", where="rank", manual=True, needs="rccl", duration=_LINGER)
def rccl_hang(injection: RankInjection, operation: Operation = "any") -> None:
    """One call hangs until its communicator is aborted, or at most for `duration`."""
    _arm(injection, operation)


@fault("rccl-delay", where="rank", manual=True, needs="rccl", duration=DEFAULT_DURATION, blocks=False)
def rccl_delay(injection: RankInjection, operation: Operation = "any", delay: PositiveSeconds = 0.05) -> None:
    """For `duration`, each call starts `delay` late."""
    _arm(injection, operation, delay)


def _arm(injection: RankInjection, operation: Operation, delay: float = 0.0) -> None:
    kind = injection.request.kind
    library = ctypes.CDLL(None)
    if not hasattr(library, "trainquake_arm"):
        injection.missed("the interposer is not loaded: does the command replace LD_PRELOAD?")
        return
    library.trainquake_hits.restype = ctypes.c_long
    slot = library.trainquake_arm(MODES[kind], OPERATIONS[operation], ctypes.c_long(round(delay * 1e6)))
    if slot < 0:
        injection.missed("too many rccl faults are armed on this host")
    else:
        in_background(_follow, kind, injection, library, slot)


def _follow(kind: str, injection: RankInjection, library: ctypes.CDLL, slot: int) -> None:
    try:
        _wait(lambda: library.trainquake_hits(slot), math.inf)
        injection.landed(f"{_PROOF[kind]}: {library.trainquake_hits(slot)}")
        if kind != "rccl-error":
            _wait(lambda: library.trainquake_aborted(slot), injection.duration or _LINGER)
        aborted, hits = library.trainquake_aborted(slot), library.trainquake_hits(slot)
    finally:
        library.trainquake_disarm(slot)
    if injection.duration:
        injection.ended("its communicator was aborted" if aborted else f"in all: {hits}")


def _wait(until: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not until() and time.monotonic() < deadline:
        time.sleep(0.002)
