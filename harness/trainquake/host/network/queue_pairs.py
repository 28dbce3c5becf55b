"""The RDMA queue pairs of this host's processes, and which of them cross a cut."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from trainquake.host.network.processes import InterposedProcess, Kind, NoAnswer, Packet
from trainquake.host.network.sides import Ends, is_listed
from trainquake.host.protocol.messages import FarSide
from trainquake.host.system import addresses

#: From `enum ibv_qp_state`, and `verbs.c`.
_READY_TO_SEND, _ERROR, _DESTROYED = 3, 6, -1


class CannotTell(Exception):
    """A queue pair leads to a device that both sides of a cut use."""


@dataclass
class QueuePair:
    owner: InterposedProcess
    handle: int
    device: str
    number: int
    state: int = 0
    #: Where it leads, once it is connected: a GID or a LID, and the queue pair's number there.
    address: str = ""
    destination: int = -1

    @property
    def name(self) -> str:
        return _name(self.device, self.number)


@dataclass(eq=False)
class Breaker:
    """A fault's hold on the queue pairs that it chooses, new ones included."""

    chooses: Callable[[QueuePair], bool]
    #: Is told why the fault cannot be applied faithfully.
    refuse: Callable[[str], None]
    #: Set for a fault that has no meaning on RDMA. It is refused, for this reason, if there are any.
    objection: str = ""
    hit: list[str] = field(default_factory=list)
    problem: str = ""


class QueuePairs:
    def __init__(self, ends: Ends) -> None:
        self.breakers: list[Breaker] = []
        self._ends = ends
        self._pairs: dict[tuple[InterposedProcess, int], QueuePair] = {}
        self._devices = addresses.rdma_addresses()

    def note(self, owner: InterposedProcess, packet: Packet) -> None:
        handle, number, state, destination, lid = packet.values
        pair = self._pairs.setdefault((owner, handle), QueuePair(owner, handle, packet.device, number))
        pair.state = state
        self._ends.add(pair.name)
        if destination >= 0:
            gid = packet.address[:16]
            pair.address, pair.destination = (
                addresses.from_bytes(gid) if any(gid) else addresses.lid(lid),
                destination,
            )
        if state == _DESTROYED:
            self._remove(pair)
        else:
            self._apply(pair)

    def forget(self, owner: InterposedProcess) -> None:
        for pair in [pair for pair in self._pairs.values() if pair.owner is owner]:
            self._remove(pair)

    def update(self) -> None:
        for pair in self._pairs.values():
            self._apply(pair)

    def crosses(self, pair: QueuePair, far_side: FarSide) -> bool:
        if device := self._devices.get(pair.address):
            other_end = _name(device, pair.destination)
            if any(each.name == other_end for each in self._pairs.values()):
                return False
            if far_side.folders:
                return is_listed(other_end, far_side)
        if pair.address in far_side.aliases and pair.address in far_side.spared:
            raise CannotTell(
                f"cannot tell the two sides apart, since both use the RDMA device at {pair.address}"
            )
        return pair.address in far_side.aliases

    def _remove(self, pair: QueuePair) -> None:
        del self._pairs[pair.owner, pair.handle]
        self._ends.remove(pair.name)

    def _apply(self, pair: QueuePair) -> None:
        # Not sooner: a dead link does not keep a queue pair from being set up.
        for breaker in self.breakers if pair.state == _READY_TO_SEND else ():
            try:
                if not breaker.chooses(pair):
                    continue
                if breaker.objection:
                    breaker.refuse(breaker.objection)
                elif _break(pair):
                    breaker.hit.append(f"{pair.device} {pair.number:#x}")
                    return
            except CannotTell as error:
                breaker.refuse(str(error))
            except OSError as error:
                breaker.problem = str(error)


def _break(pair: QueuePair) -> bool:
    try:
        error = pair.owner.ask(Kind.BREAK, pair.handle).values[0]
    except NoAnswer:
        return False
    if error not in (0, errno.ENOENT):
        raise OSError(
            f"queue pair {pair.number:#x} of {pair.device} could not be broken: {os.strerror(error)}"
        )
    pair.state = _ERROR
    return not error


def _name(device: str, number: int) -> str:
    return f"{device}.{number}"
