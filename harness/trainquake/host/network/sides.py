"""Whether the other end of a connection is on the far side of a fault."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path

from trainquake.host.protocol.messages import FarSide
from trainquake.host.system import addresses, tcp

_ENDS = "ends"
_ANY = ("0.0.0.0", "::")


class Ends:
    """This host's sockets and queue pairs, as empty files. Hosts on one machine are told apart by these."""

    def __init__(self, agent_folder: str) -> None:
        self._folder = Path(agent_folder, _ENDS)
        self._folder.mkdir(exist_ok=True)

    def add(self, name: object) -> None:
        (self._folder / str(name)).touch()

    def remove(self, name: object) -> None:
        with contextlib.suppress(FileNotFoundError):
            (self._folder / str(name)).unlink()


def is_listed(name: object, far_side: FarSide) -> bool:
    return any(os.path.exists(os.path.join(folder, _ENDS, str(name))) for folder in far_side.folders)


class Neighbourhood:
    """The machine's addresses and sockets at one moment. Each is read when it is first needed."""

    def __init__(self, isolated: bool) -> None:
        self._isolated = isolated

    @functools.cached_property
    def _own(self) -> set[str]:
        return set(addresses.ip_addresses())

    @functools.cached_property
    def _sockets(self) -> list[tcp.TcpSocket]:
        return tcp.sockets(tcp.ANY_STATE)

    def is_far(self, inode: int, remote: tcp.Endpoint, far_side: FarSide) -> bool:
        address = remote[0]
        for service in far_side.services:
            if remote == (service.address, service.port):
                return service.is_cut
        if not self._isolated and (address in self._own or addresses.is_loopback(address)):
            return bool(far_side.folders) and is_listed(self._other_end(inode, remote), far_side)
        if address in far_side.replicas:
            return True
        # Many machines have the same address on a bridge of their own, as Docker's is.
        return address in (*far_side.addresses, *far_side.aliases) and not (
            address in self._own or address in far_side.spared
        )

    def _other_end(self, inode: int, remote: tcp.Endpoint) -> int:
        """Its inode. Until it has been accepted it has none, and its listener stands for it."""
        ends = next(((each.remote, each.local) for each in self._sockets if each.inode == inode), None)
        listener = 0
        for each in self._sockets:
            if each.inode and (each.local, each.remote) == ends:
                return each.inode
            if each.is_listening and each.local[1] == remote[1] and each.local[0] in (remote[0], *_ANY):
                listener = each.inode
        return listener
