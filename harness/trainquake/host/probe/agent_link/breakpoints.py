"""Holds the rank at an armed phase until the controller has applied the fault, or declined to."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Collection

from trainquake.host.probe.agent_link.link import Link
from trainquake.host.protocol.messages import Arm, AtBreakpoint, Continue, Disarm


class Breakpoints:
    def __init__(self, link: Link, last_phase: str) -> None:
        self.rank = self.global_rank = 0
        #: Of a pipeline, those that this rank holds.
        self.stages: set[int] = set()
        self._last_phase = last_phase
        self._link = link
        self.armed: dict[int, Arm] = {}
        self._lock = threading.Lock()
        self._stopped_at: set[int] = set()
        self.waiting: dict[str, threading.Event] = {}
        self._tokens = itertools.count()
        self._timers: list[threading.Timer] = []
        self._step_began = time.monotonic()
        self._step_lasts = 0.0

    def handle(self, message: Arm | Disarm | Continue) -> None:
        match message:
            case Arm() if message.rank == (self.global_rank if message.is_global else self.rank):
                self.armed[message.occurrence] = message
            case Arm() if message.stage is not None:
                self.armed[message.occurrence] = message
            case Disarm(occurrence):
                self.armed.pop(occurrence, None)
            case Continue(token) if waiting := self.waiting.pop(token, None):
                waiting.set()

    def reach(self, phase: str, step: int, roles: Collection[str]) -> bool:
        """Whether anything was armed here."""
        stopped = False
        for point in self._eligible(step, roles):
            # A fault with no phase fires on a timer, but never later than its step's commit.
            if point.phase == phase or (point.phase is None and phase == self._last_phase):
                stopped |= self._stop(point, step)
        if phase == self._last_phase:
            for waiting in list(self.waiting.values()):
                self._wait(waiting)
        return stopped

    def begin_step(self, step: int, roles: Collection[str], after_commit: bool) -> None:
        now = time.monotonic()
        if after_commit:
            self._step_lasts = now - self._step_began
        self._step_began = now
        if not (self.armed or self._timers or self._stopped_at):
            return
        for timer in self._timers:
            timer.cancel()
        self._stopped_at.clear()
        self._timers = [
            threading.Timer(point.moment * self._step_lasts, self._stop, [point, step])
            for point in self._eligible(step, roles)
            if point.phase is None
        ]
        for timer in self._timers:
            timer.daemon = True
            timer.start()

    def _eligible(self, step: int, roles: Collection[str]) -> list[Arm]:
        points = [point for point in list(self.armed.values()) if point.stage in (None, *self.stages)]
        return [point for point in points if step >= point.step and point.role in (None, *roles)]

    def _stop(self, point: Arm, step: int) -> bool:
        with self._lock:
            if point.occurrence in self._stopped_at or point.occurrence not in self.armed:
                return False
            self._stopped_at.add(point.occurrence)
            token = f"{os.getpid()}/{next(self._tokens)}"
            waiting = self.waiting[token] = threading.Event()
        self._link.catch_up()
        self._link.send(AtBreakpoint(point.occurrence, step, token, self.rank))
        self._wait(waiting)
        return True

    def _wait(self, waiting: threading.Event) -> None:
        while not waiting.wait(0.5) and not self._link.closed.is_set():
            pass
