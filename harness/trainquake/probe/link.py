"""The probe's connection to its host's agent."""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

from trainquake.probe.encoding import quickest_encoder
from trainquake.wire import ROUTINE, Connection, Message, encode, in_background

_OWN_FRAME = re.compile(r"trainquake/(probe|injectors)/")
_NATIVE_FRAME = re.compile(r"(\w+(?:Error|Exception)):.*?\n\nAt:\n\s*(.+?)\((\d+)\)", re.DOTALL)


class Guard:
    """A mistake of the probe's makes the run inconclusive, and leaves the trainer alone."""

    def __init__(self, fail: Callable[[str], None]) -> None:
        self._fail = fail

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        self._fail(self.describe(error))
        return True

    def describe(self, error: Exception) -> str:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return f"{type(error).__name__} in {_short(frame.filename)}:{frame.lineno}: {error}"


class Link:
    """Connects when the process first builds a Manager, so launchers and helpers never do."""

    def __init__(self) -> None:
        self.closed = threading.Event()
        self.guard = Guard(self.fail)
        self._connection: Connection | None = None
        self._bell: socket.socket | None = None
        self._failures: dict[str, bool] = {}
        self._crashed = False

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    def open(self, rank: int, handle: Callable[[Message], None]) -> None:
        self._connection = connection = Connection.to(os.environ["TRAINQUAKE_AGENT"])
        connection.encode = quickest_encoder()
        replica, incarnation = map(int, os.environ["TRAINQUAKE_INCARNATION"].split("/"))
        self._introduce(connection, {"replica": replica, "incarnation": incarnation, "rank": rank})
        messages = connection.receive()
        welcome = next(messages)
        for message in welcome["tripwires"] + [{"op": "release"}] * welcome["released"]:
            handle(message)
        in_background(self._listen, messages, handle)
        os.register_at_fork(after_in_child=self._leave_to_parent)
        atexit.register(self._say_goodbye)
        self._watch_for_crash()
        self._report_failures()

    def _introduce(self, connection: Connection, identity: Message) -> None:
        """An agent that is given a bell may leave routine events unread for a moment."""
        if "TRAINQUAKE_LOSES_HOSTS" in os.environ:
            # What is unread goes with the host.
            connection.send(identity)
            return
        self._bell, theirs = socket.socketpair()
        self._bell.setblocking(False)
        with theirs:
            socket.send_fds(connection.socket, [encode(identity)], [theirs.fileno()])

    def send(self, message: Message) -> None:
        if self._connection is not None:
            self._connection.send(message)
            if self._bell is not None:
                with contextlib.suppress(OSError):
                    self._bell.send(b".", socket.MSG_NOSIGNAL)

    def event(self, type: str, **fields: Any) -> None:
        message = {"type": type, "t": time.monotonic(), **fields}
        if type not in ROUTINE:
            self.send(message)
        elif self._connection is not None:
            self._connection.send(message)

    def fail(self, reason: str) -> None:
        if reason not in self._failures and len(self._failures) < 10:
            self._failures[reason] = False
            print(f"trainquake: the probe failed: {reason}", file=sys.stderr)
            self._report_failures()

    def refuse(self, reason: str) -> None:
        """End the run, as one that could not start."""
        print(f"trainquake: {reason}", file=sys.stderr)
        if not self.is_open:
            self.open(int(os.environ.get("RANK", 0)), lambda message: None)
        self.send({"op": "not-understood", "reason": reason})

    def _report_failures(self) -> None:
        for reason, reported in self._failures.items():
            if self.is_open and not reported:
                self._failures[reason] = True
                self.event("gap", reason=f"the probe failed: {reason}")

    def _listen(self, messages: Iterator[Message], handle: Callable[[Message], None]) -> None:
        for message in messages:
            with self.guard:
                handle(message)
        self.closed.set()

    def _say_goodbye(self) -> None:
        if not self._crashed:
            self.send({"op": "goodbye"})

    def _leave_to_parent(self) -> None:
        # A data loader's worker that kept the socket would hide the rank's death.
        if self._connection is not None:
            os.close(self._connection.socket.detach())
            self._connection = None

    def _watch_for_crash(self) -> None:
        previous = sys.excepthook

        def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            with self.guard:
                self._crashed = True
                text = "".join(traceback.format_exception(kind, error, trace))
                self.event("crashed", error=_headline(error), traceback=text)
            previous(kind, error, trace)

        sys.excepthook = excepthook


def _headline(error: BaseException) -> str:
    # An error in a hook that C++ called comes back as text inside a RuntimeError.
    if native := _NATIVE_FRAME.search(str(error)):
        return f"{native[1]} in {_short(native[2])}:{native[3]}"
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not _OWN_FRAME.search(frame.filename)
    ]
    where = f" in {_short(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
    message = "".join(str(error).strip().splitlines()[:1])
    return f"{type(error).__name__}{where}{': ' if message else ''}{message}"


def _short(path: str) -> str:
    return "/".join(path.split("/")[-2:])
