"""Messages between the controller, agents, shepherds and probes: one JSON object a line."""

from __future__ import annotations

import contextlib
import json
import socket
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Message = dict[str, Any]

#: The replica number under which the lighthouse appears.
LIGHTHOUSE = -1
#: The events that a rank sends at every step.
ROUTINE = frozenset(("quorum", "contribution", "vote", "digest"))


_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode(message: Message) -> bytes:
    return _to_json(message).encode() + b"\n"


def combined(digests: str) -> str:
    """One digest of eight hex digits for a run of them."""
    return f"{zlib.crc32(digests.encode()):08x}"


def variable_marks(env: Mapping[str, str]) -> dict[str, str]:
    """A checksum of each variable, by which a probe tells what was changed on the way from its agent."""
    return {name: f"{zlib.crc32(ascii((name, value)).encode()):x}" for name, value in env.items()}


def in_background(work: Callable[..., object], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="trainquake", daemon=True)
    thread.start()
    return thread


class Connection:
    """A socket that any thread may send on. A peer that has gone shows as the end of `receive`."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.encode: Callable[[Message], bytes] = encode
        self._lock = threading.Lock()
        self._lines = sock.makefile("rb")

    @classmethod
    def to(cls, path: str) -> Connection:
        sock = socket.socket(socket.AF_UNIX)
        # A trainer may have set a default timeout.
        sock.settimeout(None)
        sock.connect(path)
        return cls(sock)

    def send(self, message: Message) -> None:
        data = self.encode(message)
        # A rank pays for this at every step, and `suppress` is three calls more.
        try:
            with self._lock:
                self.socket.sendall(data, socket.MSG_NOSIGNAL)
        except OSError:
            pass

    def receive(self) -> Iterator[Message]:
        return map(json.loads, self._whole_lines())

    def _whole_lines(self) -> Iterator[bytes]:
        with contextlib.suppress(OSError):
            while (line := self._lines.readline()).endswith(b"\n"):
                yield line

    def close(self) -> None:
        with self._lock:
            self._lines.close()
            self.socket.close()
