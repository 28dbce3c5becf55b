"""Messages and events on the wire, as one JSON object a line."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from trainquake.host.protocol import Fields
from trainquake.host.protocol.messages import CLASSES, TAG, Message

_Wanted = TypeVar("_Wanted", bound=Message)

_to_json = json.JSONEncoder(
    separators=(",", ":"),
    check_circular=False,
    default=lambda message: {TAG: CLASSES[type(message).__name__].__name__, **vars(message)},
).encode


def encode(item: Message | Fields) -> bytes:
    return _to_json(item).encode() + b"\n"


def typed(data: Fields) -> Message | Fields:
    """The message that a decoded object stands for. An event stays as it is."""
    return CLASSES[data.pop(TAG)](**data) if TAG in data else data


def decode(line: bytes) -> Message | Fields:
    item: Message | Fields = json.loads(line, object_hook=typed)
    return item


def in_background(work: Callable[..., object], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="trainquake", daemon=True)
    thread.start()
    return thread


class Connection:
    """A socket that any thread may send on. A peer that has gone shows as the end of `receive`."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.encode_event: Callable[[Fields], bytes] = encode
        self._lock = threading.Lock()
        self._lines = sock.makefile("rb")

    @classmethod
    def to(cls, path: str) -> Connection:
        sock = socket.socket(socket.AF_UNIX)
        # A trainer may have set a default timeout.
        sock.settimeout(None)
        sock.connect(path)
        return cls(sock)

    def send(self, item: Message | Fields) -> None:
        data = encode(item) if isinstance(item, Message) else self.encode_event(item)
        # A rank pays for this at every step, and `suppress` is three calls more.
        try:
            with self._lock:
                self.socket.sendall(data, socket.MSG_NOSIGNAL)
        except OSError:
            pass

    def receive(self) -> Iterator[Message]:
        with contextlib.suppress(OSError):
            while (line := self._lines.readline()).endswith(b"\n"):
                message = decode(line)
                assert isinstance(message, Message)
                yield message

    def wait_for(self, kind: type[_Wanted]) -> _Wanted | None:
        """The next message of that class, or None if the peer goes first."""
        return next((message for message in self.receive() if isinstance(message, kind)), None)

    def leave_to_parent(self) -> None:
        """After a fork. A data loader's worker that kept the socket would hide its parent's end."""
        if (descriptor := self.socket.detach()) >= 0:
            os.close(descriptor)

    def close(self) -> None:
        with self._lock:
            self._lines.close()
            self.socket.close()
