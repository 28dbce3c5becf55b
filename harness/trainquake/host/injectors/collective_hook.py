"""A hook before every collective of a process group, by which faults act on the next ones."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainquake.host.plugins.injection import Injection

#: What torch.distributed calls on a group, across the releases of torch that are supported.
_COLLECTIVES = """
    allreduce allreduce_coalesced allgather _allgather_base all_gather_single allgather_into_tensor_coalesced
    all_gather_single_coalesced reduce_scatter _reduce_scatter_base reduce_scatter_single
    reduce_scatter_tensor_coalesced reduce_scatter_single_coalesced alltoall alltoall_base all_to_all_single
    broadcast reduce gather scatter barrier send recv
""".split()  # noqa: SIM905

#: Those of torch's own groups that a fault-tolerance library uses between the replicas.
between_replicas: list[Any] = []


class Collective(NamedTuple):
    """A call that is about to be made."""

    name: str
    arguments: tuple[Any, ...]
    abort_group: Callable[[], None]


@dataclass
class _Delay:
    injection: Injection
    #: By how long each collective is held up, at most until the fault ends.
    seconds: float
    ends: float = math.inf
    count: int = 0


class CollectiveHook:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._once: list[Callable[[Collective], None]] = []
        self._delays: list[_Delay] = []

    def before_next(self, action: Callable[[Collective], None]) -> None:
        with self._lock:
            self._once.append(action)

    def delay_each(self, injection: Injection, seconds: float) -> None:
        """From the next collective on, for the fault's duration."""
        with self._lock:
            self._delays.append(_Delay(injection, seconds))

    def install(self, owner: Any, applies: Callable[..., bool], abort: Callable[[], None]) -> None:
        """Wrap the collectives of `owner`, which is a group or a class of groups."""

        def hooked(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original)
            def collective(*args: Any, **kwargs: Any) -> Any:
                if (self._once or self._delays) and applies(*args):
                    self.enter(Collective(name, args, abort))
                return original(*args, **kwargs)

            return collective

        for name in _COLLECTIVES:
            if hasattr(owner, name):
                setattr(owner, name, hooked(name, getattr(owner, name)))

    def enter(self, call: Collective) -> None:
        """That call is about to be made."""
        with self._lock:
            once = self._once.pop(0) if self._once else None
            waits = [self._wait_for(delay, call.name) for delay in self._delays]
        until = time.monotonic() + sum(waits)
        while (left := until - time.monotonic()) > 0:
            time.sleep(min(left, 60))
        if once is not None:
            once(call)

    def _wait_for(self, delay: _Delay, name: str) -> float:
        now = time.monotonic()
        if not delay.count:
            delay.injection.landed(f"{name} was held up", at=now)
            delay.ends = now + delay.injection.duration
            if math.isfinite(delay.ends):
                timer = threading.Timer(delay.injection.duration, self._end, [delay])
                timer.daemon = True
                timer.start()
        delay.count += 1
        return max(0.0, min(delay.seconds, delay.ends - now))

    def _end(self, delay: _Delay) -> None:
        with self._lock:
            self._delays.remove(delay)
        delay.injection.ended(f"collectives held up: {delay.count}")


@functools.cache
def ranks_hook() -> CollectiveHook:
    """The hook of torch's own groups. It goes in on first use, since it costs every collective a call."""
    from torch.distributed import distributed_c10d as c10d

    hook = CollectiveHook()

    def is_inside_the_replica(group: Any, *_: Any) -> bool:
        # torchft's groups are built on the same class, but are not registered with torch.
        return group in c10d._world.pg_map and group not in between_replicas

    hook.install(c10d.ProcessGroup, is_inside_the_replica, c10d._abort_process_group)
    return hook
