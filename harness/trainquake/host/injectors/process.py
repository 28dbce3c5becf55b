"""Process faults that are signals. The proof is what /proc shows afterwards."""

from __future__ import annotations

import collections
import contextlib
import resource
import threading
import time
from collections.abc import Iterator
from signal import SIGCONT, SIGKILL, SIGSEGV, SIGSTOP, Signals
from typing import Annotated, Literal

from trainquake.host.injectors.victims import HostInjection
from trainquake.host.plugins.injection import Missed
from trainquake.host.plugins.keys import Bounds, Seconds
from trainquake.host.plugins.registry import DEFAULT_DURATION, fault
from trainquake.host.protocol.messages import SignalAfterStep
from trainquake.host.system.linux import Process

#: How long the kernel gets to act on a signal. Tearing down a large GPU process is slow.
_PATIENCE = 30.0
_SLICE = 0.05

# Overlapping faults may each stop a process. It runs again when the last one lets go.
_holds: collections.Counter[Process] = collections.Counter()
_holds_lock = threading.Lock()


@fault("kill", manual=True, fatal=True)
def kill(injection: HostInjection) -> None:
    """SIGKILL."""
    _end(injection, injection.processes(), SIGKILL, _PATIENCE)


@fault("terminate", manual=True, fatal=True)
def terminate(
    injection: HostInjection,
    grace: Seconds = 10.0,
    signal: Literal["SIGTERM", "SIGUSR1"] = "SIGTERM",
    staggered: bool = False,
) -> None:
    """A `signal`, then SIGKILL after `grace`, as a scheduler preempts a job.

    If it is `staggered`, the first rank gets it at once, and the others in their next step.
    """
    number, victims, ranks = Signals[signal], injection.processes(), injection.victim.ranks
    is_handled = any(rank.handles(number) for rank in ranks)
    sent = injection.on_time()
    # A launcher would die of SIGUSR1, and would pass SIGTERM on to all its ranks at once.
    warned = (ranks or victims) if staggered or signal == "SIGUSR1" else victims
    if staggered and ranks:
        warned = ranks[:1] if injection.replica == injection.request.first_victim else []
        but_for = warned[0].pid if warned else 0
        injection.victim.tell_ranks(SignalAfterStep(number, injection.request.step, grace / 4, but_for))
    _send(warned, number)
    injection.signal_sent(sent, is_handled)
    _await_the_end(injection, victims, number, grace, sent)


@fault("segfault", manual=True, fatal=True)
def segfault(injection: HostInjection) -> None:
    """SIGSEGV, with no core file."""
    victims = injection.victim.ranks or injection.processes()
    for process in victims:
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
    _end(injection, victims, SIGSEGV, _PATIENCE)


def _end(injection: HostInjection, victims: list[Process], number: Signals, grace: float) -> None:
    sent = injection.on_time()
    _await_the_end(injection, _send(victims, number), number, grace, sent)


def _send(victims: list[Process], number: Signals) -> list[Process]:
    """Returns those that were still there."""
    reached = [process for process in victims if process.signal(number)]
    if victims and not reached:
        raise Missed("the victim was gone", "gone")
    return reached


def _await_the_end(
    injection: HostInjection, victims: list[Process], number: Signals, grace: float, sent: float
) -> None:
    if number == SIGKILL and injection.holds_a_request:
        injection.wait(_PATIENCE, lambda: _gone(victims))
    # A trainer with a handler must be free to run it, and a frozen one cannot die of anything but SIGKILL.
    if number == SIGKILL or not injection.wait(0.05, lambda: _gone(victims)):
        injection.applied()
    how = number.name
    if not injection.wait(grace, lambda: _gone(victims)) and not injection.closing.is_set():
        how += f", then SIGKILL {grace:g} s later"
        for process in victims:
            process.signal(SIGKILL)
        injection.wait(_PATIENCE, lambda: _gone(victims))
    # The run's end stops every process, so an end that is seen after it proves nothing.
    if injection.closing.is_set():
        raise Missed(f"the run ended before {how} was seen to end {_pids(victims)}", "gone")
    if not _gone(victims):
        raise Missed(f"{_pids(victims)} outlived {how}")
    injection.landed(f"{_pids(victims)} gone {(time.monotonic() - sent) * 1000:.0f} ms after {how}", at=sent)


@fault("freeze", manual=True, duration=DEFAULT_DURATION)
def freeze(injection: HostInjection) -> None:
    """SIGSTOP for `duration`: heartbeats stop too."""
    victims = injection.processes()
    injection.on_time()
    with _stopped(injection, victims) as since:
        injection.landed(f"{_pids(victims)} in state T (stopped)", at=since)
        injection.applied()
        injection.wait(since + injection.duration - time.monotonic(), lambda: _gone(victims), poll=0.05)
    injection.ended(f"stopped for {time.monotonic() - since:.2f} s")


@fault("slow", manual=True, duration=DEFAULT_DURATION, blocks=False)
def slow(injection: HostInjection, factor: Annotated[float, Bounds(gt=1, le=100)] = 4.0) -> None:
    """A straggler that runs `factor` times slower for `duration`.

    Stops and resumes the victim in slices short enough for its heartbeats to get out.
    """
    victims = injection.processes()
    began, stopped_for = injection.on_time(), 0.0
    while not stopped_for or not (
        time.monotonic() - began >= injection.duration or injection.closing.is_set()
    ):
        try:
            with _stopped(injection, victims) as since:
                if not stopped_for:
                    injection.landed(f"{_pids(victims)} seen stopped in the first slice", at=since)
                    injection.applied()
                injection.closing.wait(_SLICE)
        except Missed:
            if not stopped_for:
                raise
            break
        stopped_for += (last := time.monotonic() - since)
        injection.closing.wait(last / (factor - 1))
    injection.ended(f"stopped for {stopped_for:.2f} s of {time.monotonic() - began:.2f} s")


@contextlib.contextmanager
def _stopped(injection: HostInjection, victims: list[Process]) -> Iterator[float]:
    with _holds_lock:
        _holds.update(victims)
    try:
        since = time.monotonic()
        for process in victims:
            process.signal(SIGSTOP)
        if not injection.wait(
            _PATIENCE, lambda: all(process.state() in ("T", "t", "") for process in victims)
        ):
            raise Missed(f"{_pids(victims)} did not stop")
        if _gone(victims):
            raise Missed("the victim was gone", "gone")
        yield since
    finally:
        with _holds_lock:
            _holds.subtract(victims)
            for process in victims:
                if _holds[process] == 0:
                    del _holds[process]
                    process.signal(SIGCONT)


def _gone(victims: list[Process]) -> bool:
    return not any(process.state() for process in victims)


def _pids(victims: list[Process]) -> str:
    return f"pid{'s' if len(victims) > 1 else ''} {', '.join(str(process.pid) for process in victims)}"
