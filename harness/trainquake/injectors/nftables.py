"""One hit's packet rules. They have a table of their own, so faults compose and each undoes only itself."""

from __future__ import annotations

import contextlib
import socket
import struct
from collections.abc import Iterable

from trainquake.agent import netlink
from trainquake.agent.netlink import attribute, attributes

# From linux/netfilter/nf_tables.h.
_SUBSYSTEM = 10
_BATCH_BEGIN, _BATCH_END = 16, 17
_NEW_TABLE, _DELETE_TABLE, _NEW_CHAIN, _NEW_RULE, _GET_RULE, _DELETE_RULE = 0, 2, 3, 6, 7, 8
_OWNED_BY_THE_SOCKET = 2
#: Each direction's hook, and where the other host's address is in its IPv4 header.
HOOKS = {"inbound": (1, 12), "outbound": (3, 16)}
_RULES_IN_A_BATCH = 100
_MILLION = 1_000_000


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
    verdict = _expression("immediate", 0, [attribute(2, [attribute(1, 0)])])
    return [*(dice if share < 1 else []), _expression("counter"), verdict]


def enqueue(queue: int) -> list[bytes]:
    """Hand packets to a queue. They pass freely if nobody reads it."""
    return [_expression("target", "NFQUEUE", 3, struct.pack("=HHHxx", queue, 1, 1))]


class Table:
    def __init__(self, name: str, directions: Iterable[str], peers: Iterable[str]) -> None:
        self._name = attribute(1, name)
        self._directions = list(directions)
        self._peers = list(peers)
        self._counted = 0
        self._link = netlink.Netlink(netlink.NETFILTER)

    def __enter__(self) -> Table:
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
        with contextlib.closing(self._link):
            self._change((_DELETE_TABLE, b""))

    def apply(self, action: list[bytes]) -> None:
        """Do that to every packet exchanged with the peers."""
        rules = []
        for direction in self._directions:
            for peer in self._peers:
                load = _expression("payload", 1, 1, HOOKS[direction][1], 4)
                equals = _expression("cmp", 1, 0, [attribute(1, socket.inet_aton(peer))])
                rules.append((_NEW_RULE, attribute(2, direction) + attribute(4, [load, equals, *action])))
        for start in range(0, len(rules), _RULES_IN_A_BATCH):
            self._change(*rules[start : start + _RULES_IN_A_BATCH])

    def lift(self) -> None:
        self._counted = self.dropped()
        self._change((_DELETE_RULE, b""))

    def dropped(self) -> int:
        total = self._counted
        request = (
            _SUBSYSTEM << 8 | _GET_RULE,
            netlink.DUMP,
            netlink.netfilter_header(socket.AF_INET) + self._name,
        )
        for rule in self._link.ask(request):
            for _, element in attributes(dict(attributes(rule[4:]))[4]):
                expression = dict(attributes(element))
                if expression[1] == b"counter\0":
                    total += int.from_bytes(dict(attributes(expression[2]))[2], "big")
        return total

    def _change(self, *changes: tuple[int, bytes]) -> None:
        edge, header = netlink.netfilter_header(0, _SUBSYSTEM), netlink.netfilter_header(socket.AF_INET)
        requests = []
        for index, (kind, body) in enumerate(changes, 1):
            flags = netlink.CREATE | netlink.APPEND if kind in (_NEW_TABLE, _NEW_CHAIN, _NEW_RULE) else 0
            flags |= netlink.ACK if index == len(changes) else 0
            requests.append((_SUBSYSTEM << 8 | kind, flags, header + self._name + body))
        self._link.ask((_BATCH_BEGIN, 0, edge), *requests, (_BATCH_END, 0, edge))
