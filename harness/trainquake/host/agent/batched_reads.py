"""Reads a probe's lines without being woken by each one, which a rank would pay for."""

from __future__ import annotations

import contextlib
import os
import select
import socket
from collections.abc import Iterator

#: The longest that a line waits to be read, unless the probe asks for a wakeup or ends.
POLL_INTERVAL_MS = 5
#: After this many polls with nothing to read, steps are long enough to pay for a wakeup.
MOST_POLLS = 20
_CHUNK = 1 << 16


def gather(sock: socket.socket) -> Iterator[bytes]:
    """A probe may pass a wakeup socket with its first line. Without one, each line is read as it comes."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
        chunk, passed = socket.recv_fds(sock, _CHUNK, 1)[:2]
        wakeup = opened.enter_context(socket.socket(fileno=passed[0])) if passed else None
        if wakeup is not None:
            os.set_inheritable(wakeup.fileno(), False)
        unfinished = bytearray()
        while chunk:
            unfinished += chunk
            if b"\n" in chunk:
                *lines, unfinished = unfinished.split(b"\n")
                yield from (bytes(line) + b"\n" for line in lines)
            # More is on its way, and the rank may be waiting for room.
            more = unfinished or len(chunk) == _CHUNK
            chunk = sock.recv(_CHUNK) if wakeup is None or more else _poll(sock, wakeup)


def _poll(sock: socket.socket, wakeup: socket.socket) -> bytes:
    alarms = select.poll()
    alarms.register(sock, select.POLLHUP)
    alarms.register(wakeup, select.POLLIN)
    for _ in range(MOST_POLLS):
        if alarms.poll(POLL_INTERVAL_MS):
            with contextlib.suppress(BlockingIOError):
                wakeup.recv(_CHUNK, socket.MSG_DONTWAIT)
            break
        with contextlib.suppress(BlockingIOError):
            return sock.recv(_CHUNK, socket.MSG_DONTWAIT)
    return sock.recv(_CHUNK)
