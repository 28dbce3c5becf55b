"""One end of a channel that outlives its streams: messages are numbered, and kept until acknowledged."""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable

from trainquake.host.protocol import Fields
from trainquake.host.protocol.connection import encode, in_background
from trainquake.host.protocol.messages import Message

#: Begins an agent's first line on each stream. A login shell or a wrapper may have printed others before it.
GREETING = b"trainquake-agent "
_BATCH = 500


class Spool:
    """Putting never blocks, so neither end can hold up the other."""

    def __init__(self) -> None:
        #: The number of the last message taken from the other end.
        self.received = 0
        self._changed = threading.Condition()
        self._acknowledged = 0
        self._written: collections.deque[bytes] = collections.deque()
        self._unwritten: collections.deque[bytes] = collections.deque()
        self._asides: list[bytes] = []
        self._numbers = itertools.count(1)
        self._write: Callable[[bytes], object] | None = None

    @property
    def backlog(self) -> int:
        return len(self._unwritten)

    def put(self, message: Message | Fields) -> None:
        self.put_line(encode(message))

    def put_line(self, line: bytes) -> None:
        with self._changed:
            self._unwritten.append(b"%d %s" % (next(self._numbers), line))
            self._changed.notify_all()

    def aside(self, message: Message) -> None:
        """Send on the present stream alone, ahead of the backlog."""
        with self._changed:
            if self._write is not None:
                self._asides.append(b"0 " + encode(message))
                self._changed.notify_all()

    def take(self, line: bytes) -> bytes:
        """The message in a line from the other end. Raises ValueError unless it is an aside or the next."""
        number, _, message = line.partition(b" ")
        if int(number) not in (0, self.received + 1):
            raise ValueError(f"message {int(number)} came after {self.received}")
        self.received += int(number) > 0
        return message

    def acknowledge(self, received: int) -> None:
        with self._changed:
            while self._acknowledged < received and self._written:
                self._written.popleft()
                self._acknowledged += 1
            self._changed.notify_all()

    def attach(self, write: Callable[[bytes], object], received: int) -> None:
        """Go on over a new stream, after the last message that the other end has."""
        with self._changed:
            self.acknowledge(received)
            self._unwritten.extendleft(reversed(self._written))
            self._written.clear()
            self._asides.clear()
            self._write = write
        in_background(self._pump, write)

    def detach(self) -> None:
        with self._changed:
            self._write = None
            self._changed.notify_all()

    def settle(self, seconds: float) -> bool:
        """Wait until the other end has everything."""
        with self._changed:
            return self._changed.wait_for(lambda: not (self._written or self._unwritten), seconds)

    def _pump(self, write: Callable[[bytes], object]) -> None:
        # It is the reader that finds out, and reports, that a stream has ended.
        with contextlib.suppress(OSError, ValueError):
            while True:
                with self._changed:
                    self._changed.wait_for(
                        lambda: self._write is not write or self._asides or self._unwritten
                    )
                    if self._write is not write:
                        return
                    lines = [self._unwritten.popleft() for _ in range(min(_BATCH, len(self._unwritten)))]
                    self._written.extend(lines)
                    lines, self._asides = self._asides + lines, []
                write(b"".join(lines))
