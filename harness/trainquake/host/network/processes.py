"""The agent's end of the link to one process that has the interposer."""

from __future__ import annotations

import contextlib
import enum
import itertools
import os
import socket
import struct
import time
from collections.abc import Iterator
from typing import NamedTuple

from trainquake.host.system.linux import Process

_MESSAGE = struct.Struct("=ii5q64s32s")
_PATIENCE = 20.0


class Kind(enum.IntEnum):
    """As in `interposer.h`."""

    REGISTER = 0
    LISTENING = 1
    CONNECTING = 2
    ACCEPTED = 3
    QUEUE_PAIR = 4
    LEND = 5
    DELAY = 6
    BREAK = 7


class Packet(NamedTuple):
    kind: int
    serial: int
    values: list[int]
    device: str
    address: bytes
    #: The socket that came with it. Close it soon: a connection stays open for as long as any copy does.
    sock: socket.socket | None


class NoAnswer(Exception):
    """The process is dead, or stopped."""


def receive(link: socket.socket) -> Packet:
    data, descriptors, _, _ = socket.recv_fds(link, _MESSAGE.size, 1, socket.MSG_CMSG_CLOEXEC)
    if not data:
        raise ConnectionResetError
    kind, serial, *values, device, address = _MESSAGE.unpack(data)
    sock = None
    for descriptor in descriptors:
        try:
            sock = socket.socket(fileno=descriptor)
        except OSError:
            # The job has given that number to a file.
            os.close(descriptor)
    return Packet(kind, serial, values, device.partition(b"\0")[0].decode(), address, sock)


def send(link: socket.socket, kind: int, serial: int = 0, *values: int) -> None:
    link.send(_MESSAGE.pack(kind, serial, *(*values, 0, 0, 0, 0, 0)[:5], b"", b""), socket.MSG_NOSIGNAL)


def inode_of(sock: socket.socket) -> int:
    return os.fstat(sock.fileno()).st_ino


class InterposedProcess:
    def __init__(self, process: Process, control: socket.socket) -> None:
        self.process = process
        self._control = control
        self._serials = itertools.count(1)
        #: It was stopped before it had answered.
        self.owes_an_answer = False
        control.settimeout(0.05)

    @property
    def is_running(self) -> bool:
        return self.process.state() not in ("", "T", "t")

    def ask(self, kind: Kind, *values: int) -> Packet:
        """Have the interposer's thread do something. It needs no GIL, and so answers in a rank that hangs."""
        serial, deadline = next(self._serials), time.monotonic() + _PATIENCE
        with contextlib.suppress(ConnectionError):
            if self.is_running:
                send(self._control, kind, serial, *values)
                self.owes_an_answer = True
            while self.is_running:
                with contextlib.suppress(TimeoutError):
                    if (answer := receive(self._control)).serial == serial:
                        self.owes_an_answer = False
                        return answer
                    if answer.sock:
                        answer.sock.close()
                if time.monotonic() > deadline:
                    raise TimeoutError(f"pid {self.process.pid} did not answer in {_PATIENCE:g} s")
        raise NoAnswer

    def catch_up(self) -> None:
        """Take a late answer, since a socket that came with it would otherwise stay open."""
        if self.owes_an_answer:
            self.ask(Kind.LEND, -1)

    @contextlib.contextmanager
    def borrow(self, descriptor: int, inode: int) -> Iterator[socket.socket | None]:
        """A copy of one of its sockets, or None if that has been closed."""
        sock = self.ask(Kind.LEND, descriptor).sock
        with sock or contextlib.nullcontext():
            yield sock if sock and inode_of(sock) == inode else None

    def close(self) -> None:
        self._control.close()
