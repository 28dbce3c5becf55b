"""Faults on RDMA. They move queue pairs to their error state, and the proof is those that were hit."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from trainquake.host.injectors.victims import HostInjection
from trainquake.host.network.queue_pairs import Breaker, QueuePair
from trainquake.host.plugins.injection import Missed
from trainquake.host.plugins.registry import fault

_NAMED = 8


@fault("rdma-error", manual=True, duration=0.0, network=True, needs="rdma")
def rdma_error(injection: HostInjection, device: str | None = None) -> None:
    """The victim's RDMA queue pairs break, as when a NIC fails. For `duration`, so do new ones."""
    began = injection.on_time()
    with _breaking(injection, lambda pair: device in (None, pair.device)) as hit:
        injection.applied()
        if not injection.wait(injection.duration, lambda: hit):
            reason = f"the victim had no connected queue pair{f' on {device}' if device else ''}"
            raise Missed(reason, "gone" if injection.closing.is_set() else "no-traffic")
        injection.landed_by("interposer", proof(hit), began)
        injection.sleep_until(began + injection.duration)
    if injection.duration:
        injection.ended(f"in all: {len(hit)}, over {time.monotonic() - began:.2f} s")


def across(injection: HostInjection, meaningless: str = "") -> contextlib.AbstractContextManager[list[str]]:
    """Break the queue pairs that cross a fault, or refuse it if it has a part that is `meaningless`."""
    watcher = injection.victim.watcher
    objection = meaningless and (
        f"meets RDMA traffic, where {meaningless} cannot be had: a queue pair either works or is broken."
        ' Use a plain partition or rdma-error, or set NCCL_IB_DISABLE = "1" in job.env'
    )
    return _breaking(
        injection,
        lambda pair: bool(watcher and watcher.queue_pairs.crosses(pair, injection.far_side)),
        objection,
    )


def proof(hit: list[str]) -> str:
    return f"RDMA queue pairs broken: {len(hit)} ({', '.join(hit[:_NAMED] + ['...'] * bool(hit[_NAMED:]))})"


@contextlib.contextmanager
def _breaking(
    injection: HostInjection, chooses: Callable[[QueuePair], bool], objection: str = ""
) -> Iterator[list[str]]:
    """Gives the names of those that are hit, as they are."""
    watcher = injection.victim.watcher
    if not (watcher and watcher.settings.rdma):
        yield []
        return
    if problem := watcher.unseen_rank():
        raise Missed(f"its queue pairs cannot be seen, since {problem}")
    breaker = Breaker(chooses, injection.refuse, objection)
    with watcher.breaking(breaker):
        if injection.is_refused or breaker.problem:
            raise Missed(breaker.problem or "it was refused")
        yield breaker.hit
    if breaker.problem:
        raise Missed(breaker.problem)
