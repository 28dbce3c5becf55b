"""Sends the reports that have to wait for a device, in order, while the trainer goes on."""

from __future__ import annotations

import collections
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

from trainquake.host.protocol.connection import in_background


class Backlog:
    def __init__(self, guard: AbstractContextManager[None]) -> None:
        self._guard = guard
        self._start_empty()
        os.register_at_fork(after_in_child=self._start_empty)

    def _start_empty(self) -> None:
        #: A report stays here until it has been sent.
        self._reports: collections.deque[Callable[[], None]] = collections.deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    @property
    def is_empty(self) -> bool:
        return not self._reports

    def add(self, send: Callable[[], None]) -> None:
        with self._changed:
            self._reports.append(send)
            self._changed.notify_all()
            if self._thread is None:
                self._thread = in_background(self._work)

    def wait(self, seconds: float | None = None) -> None:
        """Until all has been sent."""
        if self._reports:
            with self._changed:
                self._changed.wait_for(lambda: self.is_empty, seconds)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._reports)
            with self._guard:
                self._reports[0]()
            with self._changed:
                self._reports.popleft()
                self._changed.notify_all()
