"""Measures how long a job waits for the agent's own work, so that this is not taken for a hang."""

from __future__ import annotations

import threading
import time


class Stopwatch:
    """It runs while any thread is inside it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside, self._since, self._seconds = 0, 0.0, 0.0

    def __enter__(self) -> None:
        self._count(1)

    def __exit__(self, *_: object) -> None:
        self._count(-1)

    def take(self) -> float:
        """The seconds since the last call, with those of work that is still under way."""
        self._count(0)
        with self._lock:
            seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _count(self, entering: int) -> None:
        with self._lock:
            now = time.monotonic()
            if self._inside:
                self._seconds += now - self._since
            self._inside, self._since = self._inside + entering, now


class TimedLock:
    """A re-entrant lock. The stopwatch runs while it is held."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._lock, self._stopwatch = threading.RLock(), stopwatch

    def __enter__(self) -> None:
        self._lock.acquire()
        self._stopwatch.__enter__()

    def __exit__(self, *_: object) -> None:
        self._stopwatch.__exit__()
        self._lock.release()
