"""`connection-reset`: from outside where the host allows it, and otherwise from inside each rank."""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import struct
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from trainquake.agent import netlink
from trainquake.injectors.hit import Hit, Missed

# From linux/sock_diag.h and linux/inet_diag.h.
_LIST, _DESTROY = 20, 21
_ESTABLISHED = 1 << 1
_ID_SIZE = 48


class _Connection(NamedTuple):
    inode: int
    local: tuple[str, int]
    remote: tuple[str, int]
    #: What names it to the kernel.
    handle: bytes


def reset(hit: Hit) -> None:
    hit.on_time()
    owners = {inode: process for process in hit.processes() for _, inode in _sockets_of(process.pid)}
    replica = {inode for process in hit.whole_replica() for _, inode in _sockets_of(process.pid)}
    with contextlib.closing(netlink.Netlink(netlink.SOCK_DIAG)) as link:
        everything = list(_established(link))
        own_ends = {(each.local, each.remote) for each in everything if each.inode in replica}
        chosen = [
            each
            for each in everything
            if each.inode in owners and (each.remote, each.local) not in own_ends and _is_aimed_at(each, hit)
        ]
        if not chosen:
            raise Missed("the victim had no such connection")
        began = time.monotonic()
        for each in chosen:
            # Without the right, or without CONFIG_INET_DIAG_DESTROY, it stays and the rank is asked.
            with contextlib.suppress(OSError):
                if hit.isolated:
                    link.ask((_DESTROY, netlink.ACK, each.handle))

        def left() -> set[int]:
            return {each.inode for each in chosen} & {each.inode for each in _established(link)}

        how = ""
        if inodes := left():
            how = " from inside the rank"
            hit.tell_ranks({"op": "reset", "inodes": sorted(inodes)})
            hit.wait(10, lambda: not left(), poll=0.005)
        if not (closed := len(chosen) - len(left())):
            raise Missed(f"its {len(chosen)} connections stayed open", gone=hit.closing.is_set())
    hit.landed(f"connections reset{how}, and seen closed: {closed} of {len(chosen)}", at=began)


def reset_own(inodes: Collection[int]) -> None:
    """Connecting to AF_UNSPEC aborts a connection, and leaves its descriptor for its owner to close."""
    libc = ctypes.CDLL(None)
    for descriptor, inode in _sockets_of(os.getpid()):
        if inode in inodes:
            libc.connect(descriptor, bytes(16), 16)


def _is_aimed_at(connection: _Connection, hit: Hit) -> bool:
    if connection.remote[0] not in hit.peers:
        return False
    # Where hosts share an address, only its port tells the lighthouse from a replica.
    side = "lighthouse" if connection.remote == hit.lighthouse else "peers"
    return hit.isolated or hit.settings["cut_from"] in ("all", side)


def _sockets_of(pid: int) -> Iterator[tuple[int, int]]:
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if (link := os.readlink(f"/proc/{pid}/fd/{name}")).startswith("socket:["):
                    yield int(name), int(link[8:-1])


def _established(link: netlink.Netlink) -> Iterator[_Connection]:
    for family in (socket.AF_INET, socket.AF_INET6):
        query = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ESTABLISHED)
        for body in link.ask((_LIST, netlink.DUMP, query + bytes(_ID_SIZE))):
            local_port, remote_port, local, remote = struct.unpack_from("!HH16s16s", body, 4)
            inode = struct.unpack_from("=I", body, 4 + _ID_SIZE + 16)[0]
            ends = (_address(family, local), local_port), (_address(family, remote), remote_port)
            yield _Connection(inode, *ends, query + body[4 : 4 + _ID_SIZE])


def _address(family: socket.AddressFamily, raw: bytes) -> str:
    return socket.inet_ntop(family, raw[:4] if family == socket.AF_INET else raw).removeprefix("::ffff:")
