"""`connection-reset`: by the kernel where the host allows it, and otherwise from inside the job."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection

from trainquake.host.injectors.victims import HostInjection
from trainquake.host.plugins.injection import Missed
from trainquake.host.plugins.keys import Side
from trainquake.host.plugins.registry import fault
from trainquake.host.protocol import Mechanism
from trainquake.host.protocol.messages import ResetConnections
from trainquake.host.system import tcp

_HOW = {"kernel": "by the kernel", "interposer": "at the job's own sockets", "probe": "from inside the rank"}


@fault("connection-reset", manual=True, network=True)
def connection_reset(injection: HostInjection, cut_from: Side = "all") -> None:
    """Open TCP connections are aborted, at both ends."""
    began = injection.on_time()
    mechanism: Mechanism
    if (watcher := injection.interposer) and not watcher.unseen_rank():
        mechanism, closed = "interposer", watcher.reset(injection.far_side, injection.processes())
    else:
        mechanism, closed = _from_outside(injection, cut_from)
    if not closed:
        raise Missed("the victim had no such connection", "no-traffic")
    if not any(closed):
        raise Missed(
            f"its {len(closed)} connections stayed open", "gone" if injection.closing.is_set() else "failed"
        )
    proof = f"connections reset {_HOW[mechanism]}, and seen closed: {sum(closed)} of {len(closed)}"
    injection.landed_by(mechanism, proof, began)


def _from_outside(injection: HostInjection, cut_from: str) -> tuple[Mechanism, list[bool]]:
    """For each connection that it aimed at, whether that was seen closed."""
    owners = {inode for process in injection.processes() for _, inode in tcp.open_in(process.pid)}
    replica = {inode for process in injection.victim.all_processes() for _, inode in tcp.open_in(process.pid)}
    everything = tcp.sockets([tcp.ESTABLISHED])
    own_ends = {(each.local, each.remote) for each in everything if each.inode in replica}
    chosen = [
        each
        for each in everything
        if each.inode in owners
        and (each.remote, each.local) not in own_ends
        and _is_aimed_at(each, injection, cut_from)
    ]
    for each in chosen if injection.victim.isolated else ():
        # Without the right, or without CONFIG_INET_DIAG_DESTROY, it stays and the rank is asked.
        with contextlib.suppress(OSError):
            tcp.destroy(each)

    def left() -> set[int]:
        return {each.inode for each in chosen} & {each.inode for each in tcp.sockets([tcp.ESTABLISHED])}

    if inodes := left():
        injection.victim.tell_ranks(ResetConnections(sorted(inodes)))
        injection.wait(10, lambda: not left(), poll=0.005)
    still_open = left()
    return "probe" if inodes else "kernel", [each.inode not in still_open for each in chosen]


def reset_own(inodes: Collection[int]) -> None:
    for descriptor, inode in tcp.open_in(os.getpid()):
        if inode in inodes:
            tcp.abort(descriptor)


def _is_aimed_at(connection: tcp.TcpSocket, injection: HostInjection, cut_from: str) -> bool:
    if connection.remote[0] not in injection.far_side.addresses:
        return False
    # Where hosts share an address, only its port tells a service from a replica.
    services = {(each.address, each.port): each.name for each in injection.far_side.services}
    side = services.get(connection.remote, "peers")
    return injection.victim.isolated or cut_from in ("all", side)
