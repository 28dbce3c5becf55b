"""A signal that this rank is to get in a later step than its siblings."""

from __future__ import annotations

import os
import threading

from trainquake.host.protocol.messages import SignalAfterStep


class LateSignal:
    def __init__(self) -> None:
        self._waiting: SignalAfterStep | None = None
        self._lock = threading.Lock()

    def expect(self, request: SignalAfterStep) -> None:
        if request.but_for != os.getpid():
            self._waiting = request
            # The rank may be waiting for the one that has had it.
            timer = threading.Timer(request.patience, self._send)
            timer.daemon = True
            timer.start()

    def in_step(self, step: int) -> None:
        if (request := self._waiting) is not None and step > request.step:
            self._send()

    def _send(self) -> None:
        with self._lock:
            request, self._waiting = self._waiting, None
        if request is not None:
            os.kill(os.getpid(), request.signal)
