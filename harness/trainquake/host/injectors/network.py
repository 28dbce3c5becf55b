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
from collections.abc import Callable, Iterator
from typing import Any

from trainquake.host.injectors import rdma
from trainquake.host.injectors.socket_rules import Direction, SocketRules
from trainquake.host.injectors.victims import HostInjection
from trainquake.host.plugins.injection import Missed
from trainquake.host.plugins.keys import BadKey, BitsPerSecond, PositiveSeconds, Seconds, Share, Side
from trainquake.host.plugins.registry import DEFAULT_DURATION, fault
from trainquake.host.system import netlink, nftables
from trainquake.host.system.packet_queue import Departure, PacketQueue

#: A capped link drops what would wait longer than this, as a switch with a full buffer does.
_LONGEST_BACKLOG = 0.25
_SIOCGIFFLAGS, _SIOCSIFFLAGS, _IFF_UP = 0x8913, 0x8914, 1
_NEW_ROUTE, _GET_ROUTE, _OUTPUT_INTERFACE = 24, 26, 4
_DEFAULT_DELAY = 0.05

_downs: collections.Counter[str] = collections.Counter()
_routes: dict[str, list[bytes]] = {}
_downs_lock = threading.Lock()


@fault("partition", manual=True, duration=DEFAULT_DURATION, network=True, needs="filter")
def partition(
    injection: HostInjection,
    cut_from: Side = "all",
    direction: Direction = "both",
    flap: PositiveSeconds | None = None,
) -> None:
    """Every packet is dropped. With `flap`, the cut comes and goes at that interval."""
    _drop(injection, direction, 1.0, flap)


@fault("packet-loss", manual=True, duration=DEFAULT_DURATION, network=True, needs="filter", blocks=False)
def packet_loss(
    injection: HostInjection, cut_from: Side = "all", direction: Direction = "both", loss: Share = 0.1
) -> None:
    """A share of the packets is dropped, at random."""
    _drop(injection, direction, loss, None)


class _Firewall:
    """The kernel's rules, with the methods of `SocketRules`."""

    def __init__(self, table: nftables.RuleTable, share: float) -> None:
        self.cut = lambda: table.apply(nftables.drop(share))
        self.lift, self.hits = table.lift, table.dropped


def _drop(injection: HostInjection, direction: Direction, share: float, flap: float | None) -> None:
    parts = {"a flap": flap, "a one-way cut": direction != "both", "partial loss": share < 1}
    with contextlib.ExitStack() as stack:
        rules: SocketRules | _Firewall
        if watcher := injection.interposer:
            rules = stack.enter_context(SocketRules(injection, watcher, direction))
        else:
            rules = _Firewall(stack.enter_context(_table(injection, direction)), share)
        injection.on_time()
        rules.cut()
        broken = stack.enter_context(
            rdma.across(injection, next((each for each in parts if parts[each]), ""))
        )
        began = time.monotonic()
        injection.applied()

        def land() -> None:
            where = "at the job's own sockets" if watcher else "by the kernel's firewall"
            proof = f"packets dropped so far, {where}: {rules.hits()}" + f"; {rdma.proof(broken)}" * bool(
                broken
            )
            injection.landed_by("interposer" if watcher else "kernel", proof, began)

        end, cuts = began + injection.duration, 0
        while True:
            cuts += 1
            until = min(end, time.monotonic() + flap) if flap else end
            if not injection.has_landed and injection.wait(
                until - time.monotonic(), lambda: broken or rules.hits(), poll=0.01
            ):
                land()
            injection.sleep_until(until)
            rules.lift()
            if not flap or not injection.sleep_until(min(end, until + flap)) or time.monotonic() >= end:
                break
            rules.cut()
        dropped = rules.hits()
        if not injection.has_landed:
            if not (dropped or broken):
                raise _no_traffic(injection)
            land()
    more = f", over {cuts} cuts" if flap else f", and queue pairs: {len(broken)}" if broken else ""
    injection.ended(f"in all: {dropped}{more}")


def _check_jitter(keys: dict[str, Any]) -> dict[str, Any]:
    if keys.get("jitter", 0) > keys.get("delay", _DEFAULT_DELAY):
        raise BadKey("jitter", "is more than the delay, and no packet can be early; lower it")
    return {}


@fault(
    "latency",
    manual=True,
    duration=DEFAULT_DURATION,
    network=True,
    needs="queue",
    blocks=False,
    check_keys=_check_jitter,
)
def latency(
    injection: HostInjection,
    cut_from: Side = "all",
    direction: Direction = "both",
    delay: PositiveSeconds = _DEFAULT_DELAY,
    jitter: Seconds = 0.0,
) -> None:
    """Each packet is `delay` late, give or take `jitter`."""
    if watcher := injection.interposer:
        with SocketRules(injection, watcher, direction) as rules:
            _delay_sends(injection, rules, delay, jitter)
        return
    dice = random.Random(injection.seed)

    def departure(now: float, previous: float, size: int) -> float:
        # Packets keep their order: TCP would take reordering for loss.
        return float(max(previous, now + delay + dice.uniform(-jitter, jitter)))

    def proof(queue: PacketQueue, seconds: float) -> str:
        return f"{queue.packets} packets waited {queue.waited / queue.packets * 1000:.1f} ms on average"

    _shape(injection, direction, departure, proof, split_large_packets=False)


def _delay_sends(injection: HostInjection, rules: SocketRules, delay: float, jitter: float) -> None:
    def proof() -> str:
        return f"{rules.hits()} sends waited {rules.mean_wait() * 1000:.1f} ms on average"

    injection.on_time()
    with rdma.across(injection, "a slow link"):
        rules.delay(delay, jitter)
        began = time.monotonic()
        injection.applied()

        def land() -> None:
            injection.landed_by("interposer", f"at the job's own sockets, {proof()} so far", began)

        if injection.wait(injection.duration, rules.hits):
            land()
        injection.sleep_until(began + injection.duration)
        rules.lift()
    if not rules.hits():
        raise _no_traffic(injection)
    if not injection.has_landed:
        land()
    injection.ended(proof())


@fault("bandwidth", manual=True, duration=DEFAULT_DURATION, network=True, needs="queue", blocks=False)
def bandwidth(
    injection: HostInjection,
    cut_from: Side = "all",
    direction: Direction = "both",
    rate: BitsPerSecond = 10e6,
) -> None:
    """Each direction is capped at `rate`."""

    def departure(now: float, previous: float, size: int) -> float | None:
        return None if previous - now > _LONGEST_BACKLOG else max(now, previous) + 8 * size / rate

    def proof(queue: PacketQueue, seconds: float) -> str:
        return (
            f"{queue.bytes:,} bytes passed in {seconds:.2f} s, and waited {queue.waited:.2f} s between them"
        )

    _shape(injection, direction, departure, proof, split_large_packets=True)


def _shape(
    injection: HostInjection,
    direction: Direction,
    departure: Departure,
    proof: Callable[[PacketQueue, float], str],
    split_large_packets: bool,
) -> None:
    with contextlib.ExitStack() as stack:
        table = stack.enter_context(_table(injection, direction))
        queue = stack.enter_context(PacketQueue(departure, split_large_packets))
        injection.on_time()
        stack.enter_context(rdma.across(injection, "a slow link"))
        table.apply(nftables.enqueue(queue.number))
        began = time.monotonic()
        injection.applied()
        if not injection.wait(injection.duration, lambda: queue.packets):
            raise _no_traffic(injection)
        trip = _round_trip(
            injection.far_side.addresses[0],
            min(2.0, max(0.01, began + injection.duration - time.monotonic())),
        )
        measured = (
            f"a round trip took {trip * 1000:.1f} ms" if trip else proof(queue, time.monotonic() - began)
        )
        injection.landed_by("kernel", f"through the kernel's queue, {measured}", began)
        injection.sleep_until(began + injection.duration)
        table.lift()
        injection.ended(proof(queue, time.monotonic() - began))


@fault("link-down", manual=True, duration=DEFAULT_DURATION, network=True, needs="link")
def link_down(injection: HostInjection) -> None:
    """The host's network interface goes down."""
    if not injection.victim.isolated:
        raise Missed("the host's interface is not the run's own")
    interface, peer = injection.victim.interface, injection.far_side.addresses[0]
    injection.on_time()
    with _down(interface), rdma.across(injection) as broken:
        began = time.monotonic()
        injection.applied()
        with socket.socket(type=socket.SOCK_DGRAM) as sock:
            # This asks for a route, and sends nothing.
            answer = sock.connect_ex((peer, 9))
        if answer != errno.ENETUNREACH:
            raise Missed(f"{peer} can still be reached with {interface} down")
        proof = f"{interface} is down, and for {peer}: {os.strerror(answer)}"
        injection.landed_by("kernel", proof + f"; {rdma.proof(broken)}" * bool(broken), began)
        injection.sleep_until(began + injection.duration)
    injection.ended(f"down for {time.monotonic() - began:.2f} s")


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


def _no_traffic(injection: HostInjection) -> Missed:
    return Missed("none of the job's packets met it", "gone" if injection.closing.is_set() else "no-traffic")


def _table(injection: HostInjection, direction: Direction) -> nftables.RuleTable:
    table = nftables.RuleTable(
        nftables.HOOKS if direction == "both" else [direction], _far_side(injection), injection.victim.scope
    )
    injection.when_redirected = lambda: table.redirect(_far_side(injection))
    return table


def _far_side(injection: HostInjection) -> list[nftables.Peer]:
    if injection.victim.isolated:
        return [nftables.Peer(address) for address in injection.far_side.addresses]
    # A service may share its machine with a replica on either side.
    far = injection.far_side
    services = [nftables.Peer(each.address, each.port, spared=not each.is_cut) for each in far.services]
    return [*services, *map(nftables.Peer, far.replicas)]


def _round_trip(address: str, patience: float) -> float | None:
    """Nothing listens on port 9 of a host, so its refusal is the echo."""
    with socket.socket() as sock:
        sock.settimeout(patience)
        began = time.monotonic()
        return time.monotonic() - began if sock.connect_ex((address, 9)) == errno.ECONNREFUSED else None
