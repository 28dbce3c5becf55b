"""Faults on the packets between this host and the run's other hosts. The proof is a count of them."""

from __future__ import annotations

import collections
import contextlib
import errno
import fcntl
import os
import random
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from trainquake.agent import netlink
from trainquake.injectors import nftables
from trainquake.injectors.hit import Hit, Missed
from trainquake.injectors.packet_queue import Departure, PacketQueue

#: A capped link drops what would wait longer than this, as a switch with a full buffer does.
_LONGEST_BACKLOG = 0.25
_SIOCGIFFLAGS, _SIOCSIFFLAGS, _IFF_UP = 0x8913, 0x8914, 1
_NEW_ROUTE, _GET_ROUTE, _OUTPUT_INTERFACE = 24, 26, 4
NO_TRAFFIC = "none of the job's packets met it"

_downs: collections.Counter[str] = collections.Counter()
_routes: dict[str, list[bytes]] = {}
_downs_lock = threading.Lock()


def partition(hit: Hit) -> None:
    _drop(hit, 1.0, hit.settings["flap"])


def packet_loss(hit: Hit) -> None:
    _drop(hit, hit.settings["loss"], None)


def _drop(hit: Hit, share: float, flap: float | None) -> None:
    landed, cuts = False, 0
    with _table(hit) as table:
        hit.on_time()
        table.apply(nftables.drop(share))
        began = time.monotonic()
        hit.applied()
        end = began + hit.duration
        while True:
            cuts += 1
            until = min(end, time.monotonic() + flap) if flap else end
            if not landed and hit.wait(until - time.monotonic(), table.dropped, poll=0.01):
                landed = True
                hit.landed(f"packets dropped so far: {table.dropped()}", at=began)
            hit.sleep_until(until)
            table.lift()
            if not flap or not hit.sleep_until(min(end, until + flap)) or time.monotonic() >= end:
                break
            table.apply(nftables.drop(share))
        dropped = table.dropped()
        if not landed and not dropped:
            raise Missed(NO_TRAFFIC, gone=hit.closing.is_set())
        if not landed:
            hit.landed(f"packets dropped so far: {dropped}", at=began)
        hit.ended(f"in all: {dropped}" + (f", over {cuts} cuts" if flap else ""))


def latency(hit: Hit) -> None:
    delay, jitter = hit.settings["delay"], hit.settings["jitter"]
    dice = random.Random(hit.seed)

    def departure(now: float, previous: float, size: int) -> float:
        # Packets keep their order: TCP would take reordering for loss.
        return float(max(previous, now + delay + dice.uniform(-jitter, jitter)))

    def proof(queue: PacketQueue, seconds: float) -> str:
        return f"{queue.packets} packets waited {queue.waited / queue.packets * 1000:.1f} ms on average"

    _shape(hit, departure, proof, split_large_packets=False)


def bandwidth(hit: Hit) -> None:
    def departure(now: float, previous: float, size: int) -> float | None:
        return (
            None
            if previous - now > _LONGEST_BACKLOG
            else max(now, previous) + 8 * size / hit.settings["rate"]
        )

    def proof(queue: PacketQueue, seconds: float) -> str:
        return (
            f"{queue.bytes:,} bytes passed in {seconds:.2f} s, and waited {queue.waited:.2f} s between them"
        )

    _shape(hit, departure, proof, split_large_packets=True)


def _shape(
    hit: Hit, departure: Departure, proof: Callable[[PacketQueue, float], str], split_large_packets: bool
) -> None:
    with _table(hit) as table, PacketQueue(departure, split_large_packets) as queue:
        hit.on_time()
        table.apply(nftables.enqueue(queue.number))
        began = time.monotonic()
        hit.applied()
        if not hit.wait(hit.duration, lambda: queue.packets):
            raise Missed(NO_TRAFFIC, gone=hit.closing.is_set())
        trip = _round_trip(hit.peers[0], min(2.0, max(0.01, began + hit.duration - time.monotonic())))
        measured = (
            f"a round trip took {trip * 1000:.1f} ms" if trip else proof(queue, time.monotonic() - began)
        )
        hit.landed(measured, at=began)
        hit.sleep_until(began + hit.duration)
        table.lift()
        hit.ended(proof(queue, time.monotonic() - began))


def link_down(hit: Hit) -> None:
    if not hit.isolated:
        raise Missed("the host's interface is not the run's own")
    hit.on_time()
    with _down(hit.interface):
        began = time.monotonic()
        hit.applied()
        with socket.socket(type=socket.SOCK_DGRAM) as sock:
            # This asks for a route, and sends nothing.
            answer = sock.connect_ex((hit.peers[0], 9))
        if answer != errno.ENETUNREACH:
            raise Missed(f"{hit.peers[0]} can still be reached with {hit.interface} down")
        hit.landed(f"{hit.interface} is down, and for {hit.peers[0]}: {os.strerror(answer)}", at=began)
        hit.sleep_until(began + hit.duration)
    hit.ended(f"down for {time.monotonic() - began:.2f} s")


@contextlib.contextmanager
def _down(interface: str) -> Iterator[None]:
    """The link comes up again when the last of the faults that overlap on it ends."""
    try:
        with _downs_lock:
            _downs[interface] += 1
            if _downs[interface] == 1:
                _routes[interface] = _routes_through(interface)
            _set_link(interface, up=False)
        yield
    finally:
        with _downs_lock:
            _downs[interface] -= 1
            if not _downs[interface]:
                _set_link(interface, up=True)
                _restore(_routes.pop(interface, []))


def _routes_through(interface: str) -> list[bytes]:
    """The kernel forgets these when the link goes down, and a pod reaches other nodes by them."""
    index = struct.pack("=I", socket.if_nametoindex(interface))
    with contextlib.closing(netlink.Netlink(netlink.ROUTE)) as link:
        routes = link.ask((_GET_ROUTE, netlink.DUMP, bytes([socket.AF_INET]) + bytes(11)))
    return [route for route in routes if dict(netlink.attributes(route[12:])).get(_OUTPUT_INTERFACE) == index]


def _restore(routes: list[bytes]) -> None:
    with contextlib.closing(netlink.Netlink(netlink.ROUTE)) as link:
        # Narrowest scope first, so that each gateway can be reached by the time it is named.
        for route in sorted(routes, key=lambda route: -route[6]):
            with contextlib.suppress(FileExistsError):
                link.ask((_NEW_ROUTE, netlink.ACK | netlink.CREATE, route[:8] + bytes(4) + route[12:]))


def _set_link(interface: str, up: bool) -> None:
    request = struct.Struct("16sH22x")
    with socket.socket() as sock:
        flags = request.unpack(fcntl.ioctl(sock, _SIOCGIFFLAGS, request.pack(interface.encode(), 0)))[1]
        fcntl.ioctl(sock, _SIOCSIFFLAGS, request.pack(interface.encode(), flags & ~_IFF_UP | up))


def _table(hit: Hit) -> nftables.Table:
    direction = hit.settings["direction"]
    table = nftables.Table(nftables.HOOKS if direction == "both" else [direction], _far_side(hit), hit.scope)
    hit.when_redirected = lambda: table.redirect(_far_side(hit))
    return table


def _far_side(hit: Hit) -> list[nftables.Peer]:
    if hit.isolated:
        return [nftables.Peer(address) for address in hit.peers]
    # The lighthouse may share its machine with a replica on either side.
    lighthouse = nftables.Peer(*hit.lighthouse, spared=not hit.cuts_lighthouse)
    return [lighthouse, *map(nftables.Peer, hit.far_replicas)]


def _round_trip(address: str, patience: float) -> float | None:
    """Nothing listens on port 9 of a host, so its refusal is the echo."""
    with socket.socket() as sock:
        sock.settimeout(patience)
        began = time.monotonic()
        return time.monotonic() - began if sock.connect_ex((address, 9)) == errno.ECONNREFUSED else None


def lacking(scope: Iterable[bytes] = ()) -> dict[str, str]:
    """What this kernel cannot do for these faults, and what would allow it. Its rules match no packet."""
    found = {}
    for need, action, modules in (
        ("filter", nftables.drop(0.5), "nf_tables nft_numgen"),
        ("queue", nftables.enqueue(0), "nf_tables nft_compat xt_NFQUEUE nfnetlink_queue"),
    ):
        try:
            with nftables.Table(["inbound"], [nftables.Peer("255.255.255.254")], scope) as table:
                table.apply(action)
                if need == "queue":
                    with PacketQueue(lambda now, *_: now, False):
                        pass
        except OSError as error:
            found[need] = (
                f"the kernel refused its rules ({error.strerror}); as root, run: modprobe -a {modules}"
            )
    return found
