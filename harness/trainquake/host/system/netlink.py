"""Netlink, by hand: a user's image has neither nft, ip nor ss, and starting them would make faults late."""

from __future__ import annotations

import itertools
import os
import socket
import struct
from collections.abc import Iterator

ROUTE, SOCK_DIAG, NETFILTER = 0, 4, 12
REQUEST, ACK, DUMP, CREATE, APPEND = 0x1, 0x4, 0x300, 0x400, 0x800
_ERROR, _DONE = 2, 3
_NESTED = 0x8000
_HEADER = struct.Struct("=IHHII")

#: A message's type, flags and body.
Request = tuple[int, int, bytes]


def attribute(kind: int, value: bytes | str | int | list[bytes]) -> bytes:
    """Numbers are big-endian and 32 bits wide, as netfilter has them. A list is nested."""
    if isinstance(value, list):
        kind, value = kind | _NESTED, b"".join(value)
    elif isinstance(value, str):
        value = value.encode() + b"\0"
    elif isinstance(value, int):
        value = value.to_bytes(4, "big")
    return struct.pack("=HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset + 4 <= len(data):
        length, kind = struct.unpack_from("=HH", data, offset)
        yield kind & ~_NESTED, data[offset + 4 : offset + length]
        offset += length + -length % 4


def netfilter_header(family: int, resource: int = 0) -> bytes:
    return struct.pack("!BBH", family, 0, resource)


class Netlink:
    def __init__(self, protocol: int) -> None:
        self.socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
        self.socket.bind((0, 0))
        self.socket.settimeout(10)
        self._numbers = itertools.count(1)

    def send(self, *requests: Request) -> list[int]:
        numbers = [next(self._numbers) % 2**32 for _ in requests]
        framed = (
            _HEADER.pack(_HEADER.size + len(body), kind, REQUEST | flags, number, 0) + body
            for number, (kind, flags, body) in zip(numbers, requests, strict=True)
        )
        self.socket.send(b"".join(framed))
        return numbers

    def receive(self) -> Iterator[tuple[int, int, bytes]]:
        """The messages of one datagram: the type, sequence number and body of each."""
        data, offset = self.socket.recv(1 << 16), 0
        while offset < len(data):
            length, kind, _, number, _ = _HEADER.unpack_from(data, offset)
            yield kind, number, data[offset + _HEADER.size : offset + length]
            offset += length + -length % 4

    def ask(self, *requests: Request) -> list[bytes]:
        """Send, wait for the last request that wants an ACK or a dump, and return the replies' bodies."""
        numbers = self.send(*requests)
        last = max(n for n, (_, flags, _) in zip(numbers, requests, strict=True) if flags & (ACK | DUMP))
        bodies = []
        while True:
            for kind, number, body in self.receive():
                if number < numbers[0]:
                    continue
                if kind not in (_ERROR, _DONE):
                    bodies.append(body)
                elif code := -struct.unpack_from("=i", body)[0]:
                    raise OSError(code, os.strerror(code))
                elif number == last:
                    return bodies

    def close(self) -> None:
        self.socket.close()
