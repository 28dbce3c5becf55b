"""The agent's channel to the controller."""

from __future__ import annotations

import contextlib
import queue
import time
from typing import Any, BinaryIO

from trainquake.wire import Message, encode, in_background

#: Past this many waiting messages, log lines are dropped. Events never are.
_BACKLOG = 5_000


class Uplink:
    """Sending never blocks, so a slow controller never slows a rank."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._queue: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._dropped = 0
        self._writer = in_background(self._write)

    def send(self, message: Message) -> None:
        self._queue.put(message)

    def event(self, type: str, **fields: Any) -> None:
        self.send({"type": type, "t": time.monotonic(), **fields})

    def log(self, name: str, text: str) -> None:
        if self._queue.qsize() > _BACKLOG:
            self._dropped += 1
            return
        if self._dropped:
            text, self._dropped = f"[trainquake: some output of this host was dropped here]\n{text}", 0
        self.send({"op": "log", "name": name, "text": text})

    def close(self) -> None:
        self._queue.put(None)
        self._writer.join(10)

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while (message := self._queue.get()) is not None:
                self._stream.write(encode(message))
                if self._queue.empty():
                    self._stream.flush()
            self._stream.flush()
