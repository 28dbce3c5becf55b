"""The probe's connection to its host's agent."""

from __future__ import annotations

import atexit
import contextlib
import os
import queue
import re
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, NoReturn, get_args

from trainquake.host.probe.agent_link import launched
from trainquake.host.probe.agent_link.backlog import Backlog
from trainquake.host.probe.agent_link.encoding import quickest_encoder
from trainquake.host.protocol import LAUNCHER_VARIABLE, EventType, Fields, StepEventType
from trainquake.host.protocol.connection import Connection, encode, in_background
from trainquake.host.protocol.messages import (
    Answer,
    Goodbye,
    Message,
    Question,
    RegisterRank,
    UnsupportedStack,
    Welcome,
)
from trainquake.host.protocol.settings import SETTINGS

_OF_EVERY_STEP = frozenset(get_args(StepEventType))
#: In seconds. A device that takes longer may never answer.
_LONGEST_LAG = 30
_OWN_FRAME = re.compile(r"trainquake/host/(probe|injectors|adapters|plugins)/")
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
    """Connects when the process joins the job, so launchers and helpers never do."""

    def __init__(self) -> None:
        self.closed = threading.Event()
        self.guard = Guard(self.fail)
        self.backlog = Backlog(self.guard)
        #: Whether the events of a round may wait in the backlog. Where peers act on a commit, they may not.
        self.may_lag = False
        #: The kernel's id of the thread that reads the agent's messages.
        self.listener = 0
        #: What the stack calls this start of the replica, once it is known.
        self.replica_id = ""
        self._connection: Connection | None = None
        self._wakeup: socket.socket | None = None
        self._failures: dict[str, bool] = {}
        self._crashed = False
        self._answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    def open(self, rank: int, handle: Callable[[Message], None]) -> None:
        if LAUNCHER_VARIABLE in os.environ:
            number = os.environ.get("REPLICA_GROUP_ID", "")
            launched.register(
                rank, replica_id=self.replica_id, number=int(number) if number.isdecimal() else None
            )
        self._connection = connection = Connection.to(os.environ["TRAINQUAKE_AGENT"])
        connection.encode_event = quickest_encoder()
        replica, attempt = map(int, os.environ["TRAINQUAKE_ATTEMPT"].split("/"))
        self._introduce(connection, RegisterRank(replica, attempt, rank))
        welcome = connection.wait_for(Welcome)
        for message in welcome.earlier if welcome else ():
            handle(message)
        self.listener = in_background(self._listen, connection.receive(), handle).native_id or 0
        os.register_at_fork(after_in_child=self._leave_to_parent)
        atexit.register(self._say_goodbye)
        self._watch_for_crash()
        self._report_failures()

    def _introduce(self, connection: Connection, identity: RegisterRank) -> None:
        """An agent that is given a wakeup socket may leave routine events unread for a moment."""
        if SETTINGS.loses_hosts:
            # What is unread goes with the host.
            connection.send(identity)
            return
        self._wakeup, theirs = socket.socketpair()
        self._wakeup.setblocking(False)
        with theirs:
            socket.send_fds(connection.socket, [encode(identity)], [theirs.fileno()])

    def send(self, message: Message | Fields) -> None:
        if self._connection is not None:
            self._connection.send(message)
            if self._wakeup is not None:
                with contextlib.suppress(OSError):
                    self._wakeup.send(b".", socket.MSG_NOSIGNAL)

    def event(self, type: EventType, **fields: Any) -> None:
        message = {"type": type, "t": time.monotonic(), **fields}
        if type not in _OF_EVERY_STEP:
            self.send(message)
        elif self._connection is not None:
            self._connection.send(message)

    def round_event(self, type: EventType, fields: Callable[[], Fields], must_wait: bool = False) -> None:
        """One that belongs to the latest round. `must_wait` says that `fields` would wait for a device."""
        if self.may_lag and (must_wait or not self.backlog.is_empty):
            now = time.monotonic()
            self.backlog.add(lambda: self.event(type, t=now, **fields()))
        else:
            self.event(type, **fields())

    def catch_up(self) -> None:
        """Send the rounds so far, since this process may be about to be killed."""
        if self.may_lag:
            self.backlog.wait(_LONGEST_LAG)

    def ask(self, kind: type[Question], **fields: Any) -> int:
        """Wait for the controller's answer. It is 0 if the run ends first."""
        token, attempt = (
            f"{os.getpid()}/{kind.__name__}",
            int(os.environ["TRAINQUAKE_ATTEMPT"].partition("/")[2]),
        )
        self.send(kind(token=token, attempt=attempt, **fields))
        while not self.closed.is_set():
            with contextlib.suppress(queue.Empty):
                if (answer := self._answers.get(timeout=0.5)).token == token:
                    return answer.number
        return 0

    def answered(self, answer: Answer) -> None:
        if answer.token.startswith(f"{os.getpid()}/"):
            self._answers.put(answer)

    def fail(self, reason: str) -> None:
        if reason not in self._failures and len(self._failures) < 10:
            self._failures[reason] = False
            print(f"trainquake: the probe failed: {reason}", file=sys.stderr)
            self._report_failures()

    def refuse(self, reason: str, code: str = "") -> None:
        """End the run, as one that could not start."""
        print(f"trainquake: {reason}", file=sys.stderr)
        if not self.is_open:
            self.open(int(os.environ.get("RANK", 0)), lambda message: None)
        self.send(UnsupportedStack(reason, code))

    def stop_the_job(self, reason: str, code: str) -> NoReturn:
        """Refuse it, and go no further."""
        self.refuse(reason, code)
        self.closed.wait()
        os._exit(1)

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
            self.send(Goodbye())

    def _leave_to_parent(self) -> None:
        if self._connection is not None:
            self._connection.leave_to_parent()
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
