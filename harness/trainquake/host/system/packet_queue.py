"""Holds packets in the kernel and releases them late. Unlike netem, this is in nearly every kernel,
works in both directions, and can be stacked."""

from __future__ import annotations

import collections
import contextlib
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable

from trainquake.host.protocol.connection import in_background
from trainquake.host.system import netlink
from trainquake.host.system.netlink import attribute, attributes

# From linux/netfilter/nfnetlink_queue.h.
_PACKET, _VERDICT, _CONFIGURE = 0x300, 0x301, 0x302
_PACKET_HEADER, _PAYLOAD = 1, 10
_DROP, _ACCEPT = 0, 1
_KEEP_GSO = 4
_SOL_NETLINK, _NO_ENOBUFS = 270, 5

#: Given the time, when the packet ahead leaves, and a packet's size: when it leaves, or None to drop it.
Departure = Callable[[float, float, int], "float | None"]


class PacketQueue:
    def __init__(self, departure: Departure, split_large_packets: bool) -> None:
        self.packets = 0
        self.bytes = 0
        self.waited = 0.0
        self.failure: Exception | None = None
        self.number = 0
        self._departure = departure
        self._flags = 0 if split_large_packets else _KEEP_GSO
        #: For each direction, in order: when each packet leaves, when it came, its id and its size.
        self._lines: dict[int, collections.deque[tuple[float, float, int, int]]] = {}
        self._closing = threading.Event()

    def __enter__(self) -> PacketQueue:
        self._link = netlink.Netlink(netlink.NETFILTER)
        self._link.socket.setsockopt(_SOL_NETLINK, _NO_ENOBUFS, 1)
        self._link.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 << 20)
        bind, copy_the_length = struct.pack("!BxH", 1, 0), struct.pack("!IB", 4, 2)
        settings: tuple[bytes | int, ...] = (bind, copy_the_length, 1 << 16, _KEEP_GSO, self._flags)
        # On a shared host, some numbers are other people's.
        for tries_left in reversed(range(8)):
            self.number = int.from_bytes(os.urandom(2), "big") | 0x8000
            self._header = netlink.netfilter_header(0, self.number)
            body = self._header + b"".join(attribute(*each) for each in enumerate(settings, 1))
            try:
                self._link.ask((_CONFIGURE, netlink.ACK, body))
                break
            except OSError:
                if not tries_left:
                    self._link.close()
                    raise
        self._thread = in_background(self._serve)
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join()
        if self.failure is not None:
            raise self.failure

    def _serve(self) -> None:
        with contextlib.closing(self._link):
            try:
                while not self._closing.is_set():
                    first = min((line[0][0] for line in self._lines.values() if line), default=float("inf"))
                    self._take(min(0.02, max(0.0, first - time.monotonic())))
                    self._release(time.monotonic())
                # Closing the socket would drop what is still held.
                self._take(0)
                self._release(float("inf"))
            except Exception as error:
                self.failure = error

    def _take(self, wait: float) -> None:
        for _ in range(256):
            if not select.select([self._link.socket], [], [], wait)[0]:
                return
            wait = 0
            for kind, _, body in self._link.receive():
                if kind == _PACKET:
                    self._hold(dict(attributes(body[4:])))

    def _hold(self, fields: dict[int, bytes]) -> None:
        packet, _, hook = struct.unpack_from("!IHB", fields[_PACKET_HEADER])
        size, now = int.from_bytes(fields[_PAYLOAD][2:4], "big"), time.monotonic()
        line = self._lines.setdefault(hook, collections.deque())
        leaves = self._departure(now, line[-1][0] if line else now, size)
        if leaves is None:
            self._link.send(self._verdict(_DROP, packet))
        else:
            line.append((leaves, now, packet, size))

    def _release(self, until: float) -> None:
        for line in self._lines.values():
            while line and line[0][0] <= until:
                _, came, packet, size = line.popleft()
                self._link.send(self._verdict(_ACCEPT, packet))
                self.waited += time.monotonic() - came
                self.bytes += size
                self.packets += 1

    def _verdict(self, verdict: int, packet: int) -> netlink.Request:
        return _VERDICT, 0, self._header + attribute(2, struct.pack("!II", verdict, packet))
