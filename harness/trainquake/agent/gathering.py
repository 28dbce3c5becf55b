"""Reads a probe's lines without being woken by each one, which a rank would pay for."""

from __future__ import annotations

import contextlib
import os
import select
import socket
from collections.abc import Iterator

#: The longest that a line waits to be read, unless the probe rings its bell or ends.
NAP_MS = 5
#: After this many naps with nothing to read, steps are long enough to pay for a waking.
NAPS = 20
_CHUNK = 1 << 16


def gather(sock: socket.socket) -> Iterator[bytes]:
    """A probe may pass a bell with its first line. Without one, each line is read as it comes."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
        chunk, passed = socket.recv_fds(sock, _CHUNK, 1)[:2]
        bell = opened.enter_context(socket.socket(fileno=passed[0])) if passed else None
        if bell is not None:
            os.set_inheritable(bell.fileno(), False)
        unfinished = bytearray()
        while chunk:
            unfinished += chunk
            if b"\n" in chunk:
                *lines, unfinished = unfinished.split(b"\n")
                yield from (bytes(line) + b"\n" for line in lines)
            # More is on its way, and the rank may be waiting for room.
            more = unfinished or len(chunk) == _CHUNK
            chunk = sock.recv(_CHUNK) if bell is None or more else _after_a_nap(sock, bell)


def _after_a_nap(sock: socket.socket, bell: socket.socket) -> bytes:
    alarms = select.poll()
    alarms.register(sock, select.POLLHUP)
    alarms.register(bell, select.POLLIN)
    for _ in range(NAPS):
        if alarms.poll(NAP_MS):
            with contextlib.suppress(BlockingIOError):
                bell.recv(_CHUNK, socket.MSG_DONTWAIT)
            break
        with contextlib.suppress(BlockingIOError):
            return sock.recv(_CHUNK, socket.MSG_DONTWAIT)
    return sock.recv(_CHUNK)
