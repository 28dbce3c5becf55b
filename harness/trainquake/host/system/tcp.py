"""TCP sockets as the kernel lists them, and how to abort one."""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import struct
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from trainquake.host.system import addresses, netlink

Endpoint = tuple[str, int]

# From linux/sock_diag.h and linux/inet_diag.h.
ESTABLISHED, LISTENING = 1, 10
ANY_STATE = range(1, 12)
_LIST, _DESTROY = 20, 21
_ID_SIZE = 48


class TcpSocket(NamedTuple):
    inode: int
    local: Endpoint
    remote: Endpoint
    is_listening: bool
    #: What names it to the kernel.
    handle: bytes
    user: int


def sockets(states: range | list[int]) -> list[TcpSocket]:
    """Those of this network namespace."""
    found = []
    with contextlib.closing(netlink.Netlink(netlink.SOCK_DIAG)) as link:
        for family, size in ((socket.AF_INET, 4), (socket.AF_INET6, 16)):
            query = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, sum(1 << state for state in states))
            for body in link.ask((_LIST, netlink.DUMP, query + bytes(_ID_SIZE))):
                local_port, remote_port, *raw = struct.unpack_from("!HH16s16s", body, 4)
                local, remote = (addresses.from_bytes(each[:size]) for each in raw)
                user, inode = struct.unpack_from("=2I", body, 4 + _ID_SIZE + 12)
                ends, handle = ((local, local_port), (remote, remote_port)), query + body[4 : 4 + _ID_SIZE]
                found.append(TcpSocket(inode, *ends, body[1] == LISTENING, handle, user))
    return found


def destroy(each: TcpSocket) -> None:
    """From outside its process. This takes CAP_NET_ADMIN, and CONFIG_INET_DIAG_DESTROY."""
    with contextlib.closing(netlink.Netlink(netlink.SOCK_DIAG)) as link:
        link.ask((_DESTROY, netlink.ACK, each.handle))


def abort(descriptor: int) -> None:
    """Connecting to AF_UNSPEC aborts a connection, and leaves its descriptor for its owner to close."""
    ctypes.CDLL(None).connect(descriptor, bytes(16), 16)


def open_in(pid: int) -> Iterator[tuple[int, int]]:
    """The descriptor and the inode of each socket of a process."""
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if (link := os.readlink(f"/proc/{pid}/fd/{name}")).startswith("socket:["):
                    yield int(name), int(link[8:-1])


def endpoint(address: tuple[Any, ...]) -> Endpoint:
    """From one of Python's socket addresses."""
    host = address[0].partition("%")[0]
    return addresses.from_bytes(
        socket.inet_pton(socket.AF_INET6 if ":" in host else socket.AF_INET, host)
    ), address[1]


def peer(sock: socket.socket) -> Endpoint | None:
    try:
        return endpoint(sock.getpeername())
    except OSError:
        return None


def from_sockaddr(raw: bytes) -> Endpoint | None:
    address = {socket.AF_INET.value: raw[4:8], socket.AF_INET6.value: raw[8:24]}.get(
        int.from_bytes(raw[:2], sys.byteorder)
    )
    return (addresses.from_bytes(address), int.from_bytes(raw[2:4], "big")) if address else None
