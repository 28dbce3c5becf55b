"""Holds the rank at an armed phase until the controller has applied the fault, or declined to."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Collection

from trainquake.probe.link import Link
from trainquake.wire import Message


class Tripwires:
    def __init__(self, link: Link) -> None:
        self.rank = 0
        self._link = link
        self.armed: dict[int, Message] = {}
        self._lock = threading.Lock()
        self._tripped: set[int] = set()
        self.waiting: dict[str, threading.Event] = {}
        self._tokens = itertools.count()
        self._timers: list[threading.Timer] = []
        self._step_began = time.monotonic()
        self._step_lasts = 0.0

    def handle(self, message: Message) -> None:
        if message["op"] == "arm" and message["rank"] == self.rank:
            self.armed[message["id"]] = message
        elif message["op"] == "disarm":
            self.armed.pop(message["id"], None)
        elif message["op"] == "resume" and (waiting := self.waiting.pop(message["token"], None)):
            waiting.set()

    def reach(self, phase: str, step: int, roles: Collection[str]) -> bool:
        """Whether anything was armed here."""
        tripped = False
        for wire in self._eligible(step, roles):
            # A fault with no phase fires on a timer, but never later than its step's vote.
            if wire["phase"] == phase or (wire["phase"] is None and phase == "before-commit"):
                tripped |= self._trip(wire, step)
        if phase == "before-commit":
            for waiting in list(self.waiting.values()):
                self._wait(waiting)
        return tripped

    def begin_step(self, step: int, roles: Collection[str], after_commit: bool) -> None:
        now = time.monotonic()
        if after_commit:
            self._step_lasts = now - self._step_began
        self._step_began = now
        if not (self.armed or self._timers or self._tripped):
            return
        for timer in self._timers:
            timer.cancel()
        self._tripped.clear()
        self._timers = [
            threading.Timer(wire["moment"] * self._step_lasts, self._trip, [wire, step])
            for wire in self._eligible(step, roles)
            if wire["phase"] is None
        ]
        for timer in self._timers:
            timer.daemon = True
            timer.start()

    def _eligible(self, step: int, roles: Collection[str]) -> list[Message]:
        wires = list(self.armed.values())
        return [wire for wire in wires if step >= wire["step"] and wire["role"] in (None, *roles)]

    def _trip(self, wire: Message, step: int) -> bool:
        with self._lock:
            if wire["id"] in self._tripped or wire["id"] not in self.armed:
                return False
            self._tripped.add(wire["id"])
            token = f"{os.getpid()}/{next(self._tokens)}"
            waiting = self.waiting[token] = threading.Event()
        self._link.send({"op": "reached", "id": wire["id"], "token": token, "step": step})
        self._wait(waiting)
        return True

    def _wait(self, waiting: threading.Event) -> None:
        while not waiting.wait(0.5) and not self._link.closed.is_set():
            pass
