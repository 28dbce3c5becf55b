"""Process faults that are signals. The proof is what /proc shows afterwards."""

from __future__ import annotations

import collections
import contextlib
import resource
import signal
import threading
import time
from collections.abc import Iterator

from trainquake.agent.linux import Process
from trainquake.injectors.hit import Hit, Missed

#: How long the kernel gets to act on a signal. Tearing down a large GPU process is slow.
_PATIENCE = 30.0
_SLICE = 0.05

# Overlapping faults may each stop a process. It runs again when the last one lets go.
_holds: collections.Counter[Process] = collections.Counter()
_holds_lock = threading.Lock()


def kill(hit: Hit) -> None:
    _end(hit, hit.processes(), signal.SIGKILL, _PATIENCE)


def terminate(hit: Hit) -> None:
    _end(hit, hit.processes(), signal.SIGTERM, hit.settings["grace"])


def segfault(hit: Hit) -> None:
    victims = hit.ranks or hit.processes()
    for process in victims:
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
    _end(hit, victims, signal.SIGSEGV, _PATIENCE)


def _end(hit: Hit, victims: list[Process], number: signal.Signals, grace: float) -> None:
    sent = hit.on_time()
    victims = [process for process in victims if process.signal(number)]
    if not victims:
        raise Missed("the victim was gone", gone=True)
    # A trainer with a handler must be free to run it, and a frozen one cannot die of anything but SIGKILL.
    if number == signal.SIGKILL or not hit.wait(0.05, lambda: _gone(victims)):
        hit.applied()
    how = number.name
    if not hit.wait(grace, lambda: _gone(victims)) and not hit.closing.is_set():
        how += f", then SIGKILL {grace:g} s later"
        for process in victims:
            process.signal(signal.SIGKILL)
        hit.wait(_PATIENCE, lambda: _gone(victims))
    if hit.closing.is_set() or not _gone(victims):
        raise Missed(f"{_pids(victims)} outlived {how}", gone=hit.closing.is_set())
    hit.landed(f"{_pids(victims)} gone {(time.monotonic() - sent) * 1000:.0f} ms after {how}", at=sent)


def freeze(hit: Hit) -> None:
    victims = hit.processes()
    hit.on_time()
    with _stopped(hit, victims) as since:
        hit.landed(f"{_pids(victims)} in state T (stopped)", at=since)
        hit.applied()
        hit.wait(since + hit.duration - time.monotonic(), lambda: _gone(victims), poll=0.05)
    hit.ended(f"stopped for {time.monotonic() - since:.2f} s")


def slow(hit: Hit) -> None:
    """Stops and resumes the victim in slices short enough for its heartbeats to get out."""
    victims = hit.processes()
    began, stopped_for = hit.on_time(), 0.0
    while not stopped_for or not (time.monotonic() - began >= hit.duration or hit.closing.is_set()):
        try:
            with _stopped(hit, victims) as since:
                if not stopped_for:
                    hit.landed(f"{_pids(victims)} seen stopped in the first slice", at=since)
                    hit.applied()
                hit.closing.wait(_SLICE)
        except Missed:
            if not stopped_for:
                raise
            break
        stopped_for += (last := time.monotonic() - since)
        hit.closing.wait(last / (hit.settings["factor"] - 1))
    hit.ended(f"stopped for {stopped_for:.2f} s of {time.monotonic() - began:.2f} s")


@contextlib.contextmanager
def _stopped(hit: Hit, victims: list[Process]) -> Iterator[float]:
    with _holds_lock:
        _holds.update(victims)
    try:
        since = time.monotonic()
        for process in victims:
            process.signal(signal.SIGSTOP)
        if not hit.wait(_PATIENCE, lambda: all(process.state() in ("T", "t", "") for process in victims)):
            raise Missed(f"{_pids(victims)} did not stop")
        if _gone(victims):
            raise Missed("the victim was gone", gone=True)
        yield since
    finally:
        with _holds_lock:
            _holds.subtract(victims)
            for process in victims:
                if _holds[process] == 0:
                    del _holds[process]
                    process.signal(signal.SIGCONT)


def _gone(victims: list[Process]) -> bool:
    return not any(process.state() for process in victims)


def _pids(victims: list[Process]) -> str:
    return f"pid{'s' if len(victims) > 1 else ''} {', '.join(str(process.pid) for process in victims)}"
