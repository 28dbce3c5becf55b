"""One injection's packet rules, in a table of their own, so that overlapping faults end one by one."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import sys
import threading
from collections.abc import Iterable
from typing import NamedTuple

from trainquake.host.system import netlink
from trainquake.host.system.netlink import attribute, attributes

# From linux/netfilter/nf_tables.h.
_SUBSYSTEM = 10
_BATCH_BEGIN, _BATCH_END = 16, 17
_NEW_TABLE, _DELETE_TABLE, _NEW_CHAIN, _NEW_RULE, _GET_RULE, _DELETE_RULE = 0, 2, 3, 6, 7, 8
_OWNED_BY_THE_SOCKET = 2
#: Each direction's hook, and where the other host's address and port are in the IPv4 and TCP headers.
HOOKS = {"inbound": (1, 12, 0), "outbound": (3, 16, 2)}
_RULES_IN_A_BATCH = 100
_MILLION = 1_000_000


class Peer(NamedTuple):
    address: str
    #: Only this port of it, which tells a lighthouse from a replica on the same machine.
    port: int | None = None
    #: Its packets pass, whatever a later peer's rule says.
    spared: bool = False


def _expression(name: str, *fields: bytes | str | int | list[bytes]) -> bytes:
    """The kernel numbers each expression's fields from 1, in this order."""
    return attribute(
        1, [attribute(1, name), attribute(2, [attribute(*each) for each in enumerate(fields, 1)])]
    )


def drop(share: float = 1.0) -> list[bytes]:
    """Count and drop that share of packets, at random."""
    dice = [
        _expression("numgen", 1, _MILLION, 1),
        _expression("byteorder", 1, 1, 1, 4, 4),
        _expression("cmp", 1, 2, [attribute(1, max(1, round(share * _MILLION)))]),
    ]
    return [*(dice if share < 1 else []), _expression("counter"), _verdict(accept=False)]


def _verdict(accept: bool) -> bytes:
    return _expression("immediate", 0, [attribute(2, [attribute(1, int(accept))])])


def _equals(value: bytes) -> bytes:
    return _expression("cmp", 1, 0, [attribute(1, value)])


def in_cgroup(inode: int, level: int) -> list[bytes]:
    """Only packets of sockets that were made in that cgroup, which is that far below the top."""
    return [_expression("socket", 3, 1, level), _equals(inode.to_bytes(8, sys.byteorder))]


def enqueue(queue: int) -> list[bytes]:
    """Hand packets to a queue. They pass freely if nobody reads it."""
    return [_expression("target", "NFQUEUE", 3, struct.pack("=HHHxx", queue, 1, 1))]


class RuleTable:
    def __init__(self, directions: Iterable[str], peers: Iterable[Peer], scope: Iterable[bytes] = ()) -> None:
        # Other runs may have tables on this machine.
        self._name = attribute(1, f"trainquake-{os.urandom(4).hex()}")
        self._directions = list(directions)
        self._peers = list(peers)
        self._scope = list(scope)
        self._action: list[bytes] | None = None
        self._counted = 0
        self._lock = threading.RLock()
        self._link = netlink.Netlink(netlink.NETFILTER)

    def __enter__(self) -> RuleTable:
        chains = [
            (_NEW_CHAIN, attribute(3, name) + attribute(4, [attribute(1, HOOKS[name][0]), attribute(2, 0)]))
            for name in self._directions
        ]
        try:
            try:
                # The kernel then removes the table even if this process is killed.
                self._change((_NEW_TABLE, attribute(2, _OWNED_BY_THE_SOCKET)), *chains)
            except OSError:
                # Linux before 5.12.
                self._change((_NEW_TABLE, b""), *chains)
        except OSError:
            self._link.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock, contextlib.closing(self._link):
            self._action = None
            self._change((_DELETE_TABLE, b""))

    def apply(self, action: list[bytes]) -> None:
        """Do that to every packet exchanged with the peers."""
        with self._lock:
            self._action = action
            self._in_batches(self._rules(action))

    def redirect(self, peers: Iterable[Peer]) -> None:
        with self._lock:
            self._peers = list(peers)
            if self._action is not None:
                self._counted = self.dropped()
                self._in_batches([(_DELETE_RULE, b""), *self._rules(self._action)])

    def lift(self) -> None:
        with self._lock:
            self._counted, self._action = self.dropped(), None
            self._change((_DELETE_RULE, b""))

    def dropped(self) -> int:
        header = netlink.netfilter_header(socket.AF_INET)
        with self._lock:
            total = self._counted
            rules = self._link.ask((_SUBSYSTEM << 8 | _GET_RULE, netlink.DUMP, header + self._name))
        for rule in rules:
            for _, element in attributes(dict(attributes(rule[4:]))[4]):
                expression = dict(attributes(element))
                if expression[1] == b"counter\0":
                    total += int.from_bytes(dict(attributes(expression[2]))[2], "big")
        return total

    def _rules(self, action: list[bytes]) -> list[tuple[int, bytes]]:
        rules = []
        for direction in self._directions:
            _, address_at, port_at = HOOKS[direction]
            for peer in self._peers:
                match = [_expression("payload", 1, 1, address_at, 4), _equals(socket.inet_aton(peer.address))]
                if peer.port is not None:
                    match += [_expression("payload", 1, 2, port_at, 2), _equals(peer.port.to_bytes(2, "big"))]
                then = [_verdict(accept=True)] if peer.spared else [*self._scope, *action]
                rules.append((_NEW_RULE, attribute(2, direction) + attribute(4, [*match, *then])))
        return rules

    def _in_batches(self, changes: list[tuple[int, bytes]]) -> None:
        for start in range(0, len(changes), _RULES_IN_A_BATCH):
            self._change(*changes[start : start + _RULES_IN_A_BATCH])

    def _change(self, *changes: tuple[int, bytes]) -> None:
        edge, header = netlink.netfilter_header(0, _SUBSYSTEM), netlink.netfilter_header(socket.AF_INET)
        requests = []
        for index, (kind, body) in enumerate(changes, 1):
            flags = netlink.CREATE | netlink.APPEND if kind in (_NEW_TABLE, _NEW_CHAIN, _NEW_RULE) else 0
            flags |= netlink.ACK if index == len(changes) else 0
            requests.append((_SUBSYSTEM << 8 | kind, flags, header + self._name + body))
        self._link.ask((_BATCH_BEGIN, 0, edge), *requests, (_BATCH_END, 0, edge))
