"""Faults in a process group, of any backend. They land on the rank's next collective in that group."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainquake.injectors.hardware import flip_a_bit
from trainquake.injectors.hit import Report

#: What torch.distributed calls on a group, across the releases that torchft supports.
_COLLECTIVES = """
    allreduce allreduce_coalesced allgather _allgather_base all_gather_single allgather_into_tensor_coalesced
    all_gather_single_coalesced reduce_scatter _reduce_scatter_base reduce_scatter_single
    reduce_scatter_tensor_coalesced reduce_scatter_single_coalesced alltoall alltoall_base all_to_all_single
    broadcast reduce gather scatter barrier send recv
""".split()  # noqa: SIM905


@dataclass
class _Lasting:
    hit: Report
    #: Seconds by which each collective is held up, at most until the fault ends.
    holds: float
    ends: float = math.inf
    held: int = 0


class Gate:
    """Every collective of one group passes through here first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._once: list[tuple[str, Report]] = []
        self._lasting: list[_Lasting] = []

    def add(self, kind: str, hit: Report) -> None:
        with self._lock:
            if hit.duration:
                self._lasting.append(_Lasting(hit, hit.settings.get("delay", math.inf)))
            else:
                self._once.append((kind, hit))

    def guard(self, owner: Any, applies: Callable[..., bool], abort: Callable[[], None]) -> None:
        """Put the gate before the collectives of `owner`, which is a group or a class of groups."""

        def guarded(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original)
            def collective(*args: Any, **kwargs: Any) -> Any:
                if (self._once or self._lasting) and applies(*args):
                    self._enter(name, abort, args)
                return original(*args, **kwargs)

            return collective

        for name in _COLLECTIVES:
            if hasattr(owner, name):
                setattr(owner, name, guarded(name, getattr(owner, name)))

    def _enter(self, name: str, abort: Callable[[], None], arguments: tuple[Any, ...]) -> None:
        with self._lock:
            once = self._once.pop(0) if self._once else None
            holds = [self._hold(fault, name) for fault in self._lasting]
        until = time.monotonic() + sum(holds)
        while (left := until - time.monotonic()) > 0:
            time.sleep(min(left, 60))
        if once is not None and once[0] == "collective-abort":
            began = time.monotonic()
            abort()
            once[1].landed(f"{name} met an aborted group", at=began)
        elif once is not None and once[0] == "bit-flip":
            tensors = arguments[0] if isinstance(arguments[0], list) else arguments[:1]
            # A healer sends zeros, so the flip waits for a gradient.
            if any(tensor.any() for tensor in tensors):
                flip_a_bit(once[1], tensors)
            else:
                self.add(*once)
        elif once is not None:
            once[1].landed(f"{name} raised")
            raise RuntimeError(f"{name} failed: error injected by trainquake")

    def _hold(self, fault: _Lasting, name: str) -> float:
        now = time.monotonic()
        if not fault.held:
            fault.hit.landed(f"{name} was held up", at=now)
            fault.ends = now + fault.hit.duration
            if math.isfinite(fault.ends):
                timer = threading.Timer(fault.hit.duration, self._end, [fault])
                timer.daemon = True
                timer.start()
        fault.held += 1
        return max(0.0, min(fault.holds, fault.ends - now))

    def _end(self, fault: _Lasting) -> None:
        with self._lock:
            self._lasting.remove(fault)
        fault.hit.ended(f"collectives held up: {fault.held}")


@functools.cache
def ranks_gate() -> Gate:
    """The gate of torch's own groups. It goes in on first use, since it costs every collective a call."""
    from torch.distributed import distributed_c10d as c10d

    gate = Gate()
    # torchft's group is built on the same class, but is not registered with torch.
    gate.guard(c10d.ProcessGroup, lambda group, *_: group in c10d._world.pg_map, c10d._abort_process_group)
    return gate


def abort_ranks(hit: Report) -> None:
    """Acts at once, because DDP's and DTensor's collectives start in C++ and pass no gate."""
    from torch.distributed import distributed_c10d as c10d

    began, groups = time.monotonic(), len(c10d._world.pg_map)
    c10d._abort_process_group()
    if c10d.is_initialized():
        hit.missed("the default group survived the abort")
    else:
        hit.landed(f"groups aborted: {groups}; the default group is gone", at=began)
