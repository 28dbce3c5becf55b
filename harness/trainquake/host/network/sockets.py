"""Applies the rules that are in force to the TCP sockets of one process.

A socket is cut by its minimum TTL, which anyone may set. The kernel then drops all that arrives for it, in
silence, and TCP retransmits and backs off as it does behind a firewall. What it sends is dropped at its other
end in the same way, by the far side's agent.
"""

from __future__ import annotations

import contextlib
import select
import socket
import struct
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from trainquake.host.network.processes import InterposedProcess, Kind, inode_of
from trainquake.host.network.sides import Neighbourhood
from trainquake.host.protocol.messages import FarSide, SocketRule
from trainquake.host.system import tcp

_IP_MINTTL, _IPV6_MINHOPCOUNT, _SO_MEMINFO = 21, 73, 55
_MEMINFO = struct.Struct("=32xI")
_UNREACHABLE_TTL = 255
_SYN_SENT, _CLOSED = 2, 7


@dataclass
class RuleInForce:
    rule: SocketRule
    #: Packets dropped, or sends delayed, and the seconds that those waited in all.
    hits: int = 0
    waited: float = 0.0


@dataclass
class _Socket:
    remote: tcp.Endpoint
    #: The injections whose far side it is known to reach. That stays so when its other end has died.
    crosses: set[int] = field(default_factory=set)
    dropping: list[RuleInForce] = field(default_factory=list)
    delaying: list[RuleInForce] = field(default_factory=list)
    #: The kernel's count, when it was last read.
    dropped: int = 0


class ProcessSockets:
    def __init__(self, process: InterposedProcess) -> None:
        self._process = process
        self._connections: dict[int, _Socket] = {}

    @property
    def is_affected(self) -> bool:
        affected = any(each.dropping or each.delaying for each in self._connections.values())
        return affected or self._process.owes_an_answer

    def add(
        self, sock: socket.socket, remote: tcp.Endpoint, rules: Collection[RuleInForce], near: Neighbourhood
    ) -> None:
        # A program may call connect again, to see how far it has got.
        connection = self._connections.setdefault(inode := inode_of(sock), _Socket(remote))
        connection.remote = remote
        self._apply(inode, sock, connection, self._crossed(inode, rules, near))

    def update(self, rules: Collection[RuleInForce], near: Neighbourhood) -> None:
        """Bring every socket into line with the rules, and add what they have hit to their counts."""
        self._process.catch_up()
        descriptors = {inode: descriptor for descriptor, inode in tcp.open_in(self._process.process.pid)}
        for inode, connection in list(self._connections.items()):
            if inode not in descriptors:
                self._delay(inode, connection, [])
                del self._connections[inode]
            elif (crossed := self._crossed(inode, rules, near)) or connection.dropping or connection.delaying:
                with self._process.borrow(descriptors[inode], inode) as sock:
                    if sock:
                        self._apply(inode, sock, connection, crossed)

    def reset(self, far_side: FarSide, near: Neighbourhood) -> Iterator[bool]:
        """Abort each established connection to the far side. Yields whether it was then seen closed."""
        for descriptor, inode in list(tcp.open_in(self._process.process.pid)):
            if (each := self._connections.get(inode)) and near.is_far(inode, each.remote, far_side):
                with self._process.borrow(descriptor, inode) as sock:
                    if sock and _state(sock) == tcp.ESTABLISHED:
                        tcp.abort(sock.fileno())
                        yield _state(sock) == _CLOSED

    def _crossed(self, inode: int, rules: Collection[RuleInForce], near: Neighbourhood) -> list[RuleInForce]:
        connection = self._connections[inode]
        for each in rules:
            rule = each.rule
            if rule.injection not in connection.crosses and near.is_far(
                inode, connection.remote, rule.far_side
            ):
                connection.crosses.add(rule.injection)
        return [each for each in rules if each.rule.injection in connection.crosses]

    def _apply(self, inode: int, sock: socket.socket, connection: _Socket, rules: list[RuleInForce]) -> None:
        # A handshake needs both directions.
        is_connecting = _state(sock) in (_SYN_SENT, _CLOSED)
        dropping = [each for each in rules if each.rule.drops or (each.rule.is_cut and is_connecting)]
        if dropping or connection.dropping:
            before, connection.dropped = connection.dropped, _dropped(sock)
            for each in connection.dropping:
                each.hits += connection.dropped - before
            _drop_arrivals(sock, bool(dropping))
            connection.dropping = dropping
        self._delay(inode, connection, [each for each in rules if each.rule.delay])

    def _delay(self, inode: int, connection: _Socket, rules: list[RuleInForce]) -> None:
        if rules or connection.delaying:
            delay, jitter = (sum(each.rule.delay for each in rules), sum(each.rule.jitter for each in rules))
            # First, since a process that is stopped now will take the request when it goes on.
            earlier, connection.delaying = connection.delaying, rules or connection.delaying
            sends, waited, *_ = self._process.ask(
                Kind.DELAY, inode, round(delay * 1e9), round(jitter * 1e9)
            ).values
            for each in earlier:
                each.hits += sends
                each.waited += waited / 1e9
            connection.delaying = rules


def why_cuts_fail() -> str:
    """Tries one on loopback. Returns what went wrong, or nothing."""
    deadline = time.monotonic() + 10
    with contextlib.ExitStack() as stack:
        try:
            server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            sender = stack.enter_context(socket.create_connection(server.getsockname(), 10))
            receiver = stack.enter_context(server.accept()[0])
            _drop_arrivals(receiver, True)
            sender.send(b".")
            while not _dropped(receiver):
                if select.select([receiver], [], [], 0.01)[0] or time.monotonic() > deadline:
                    return "a socket's minimum TTL drops nothing there; is net.ipv4.ip_default_ttl 255?"
        except OSError as error:
            return f"its kernel has no minimum TTL for sockets ({error})"
    return ""


def _drop_arrivals(sock: socket.socket, drops: bool) -> None:
    # An IPv6 socket may carry IPv4.
    sock.setsockopt(socket.IPPROTO_IP, _IP_MINTTL, _UNREACHABLE_TTL * drops)
    if sock.family == socket.AF_INET6:
        sock.setsockopt(socket.IPPROTO_IPV6, _IPV6_MINHOPCOUNT, _UNREACHABLE_TTL * drops)


def _dropped(sock: socket.socket) -> int:
    return int(_MEMINFO.unpack(sock.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _MEMINFO.size))[0])


def _state(sock: socket.socket) -> int:
    return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0]
