"""Takes each hit to the hosts of its victim, and makes one story of what they report."""

from __future__ import annotations

import time
from dataclasses import dataclass

from trainquake.history.records import Records
from trainquake.history.subjects import Hit
from trainquake.injectors import ON_HOST
from trainquake.injectors.network import NO_TRAFFIC
from trainquake.runner.cluster import Cluster
from trainquake.scenario.faults.network import NetworkFault
from trainquake.wire import LIGHTHOUSE, Message


@dataclass
class _Parts:
    """A hit on a replica of several hosts: it lands with its first part, and ends with its last."""

    unapplied: int
    unfinished: int
    landed: bool = False
    ended: Message | None = None


class Delivery:
    def __init__(self, records: Records, cluster: Cluster) -> None:
        self._records = records
        self._plan = records.plan
        self._cluster = cluster
        self._node_of_rank: dict[tuple[int, int], int] = {}
        self._parts: dict[int, _Parts] = {}

    def inject(self, hit: Hit, wait: float) -> None:
        fault, fired, channels = hit.fault, hit.fired, self._cluster.channels[hit.replica]
        request = {
            "op": "inject",
            "hit": fired.hit,
            "incarnation": fired.incarnation,
            "rank": fired.rank,
            "kind": fault.kind,
            "settings": fault.settings(),
            "seed": self._plan.occurrences[fired.occurrence].draw,
            "isolated": channels[0].host.isolated,
            **self._far_side(hit),
        }
        nodes = list(range(len(channels)))
        if fired.rank is not None or fault.kind not in ON_HOST:
            nodes = [self._node_of_rank.get((hit.replica, fired.rank or 0), 0)]
        if len(nodes) > 1:
            self._parts[fired.hit] = _Parts(len(nodes), len(nodes))
        due = time.monotonic() + wait
        for node in nodes:
            self._cluster.send(hit.replica, request | {"due": due + channels[node].offset}, node)

    def redirect(self) -> None:
        """A host has been replaced, so the faults in force have to know its new address."""
        for hit in self._records.hits.values():
            if isinstance(hit.fault, NetworkFault) and not (hit.ended or hit.missed):
                self._cluster.send(
                    hit.replica, {"op": "redirect", "hit": hit.fired.hit, **self._far_side(hit)}
                )

    def merge(self, node: int, message: Message) -> list[Message]:
        """What is to be recorded of one host's message."""
        kind = message.get("type") or message["op"]
        if kind == "joined":
            self._node_of_rank[message["replica"], message["rank"]] = node
        if not self._parts or (parts := self._parts.get(message.get("hit", -1))) is None:
            return [message]
        if kind == "applied":
            parts.unapplied -= 1
            return [] if parts.unapplied else [message]
        if kind == "fault-landed":
            first, parts.landed = not parts.landed, True
            return [message] * first
        parts.unfinished -= 1
        doubts = []
        if kind == "fault-ended":
            parts.ended = message
        elif (
            not message["gone"]
            and message["reason"] != NO_TRAFFIC
            and "no such connection" not in message["reason"]
        ):
            reason = f"a fault missed one of its victim's hosts: {message['reason']}"
            doubts.append({"type": "gap", "t": message["t"], "reason": reason})
        return doubts if parts.unfinished else [*doubts, parts.ended or message]

    def _far_side(self, hit: Hit) -> Message:
        fault = hit.fault
        others = fault.others(hit.replica, self._plan.job.replicas) if isinstance(fault, NetworkFault) else []
        hosts = (host for other in others if other != LIGHTHOUSE for host in self._cluster.hosts(other))
        return {
            # A replacement that has not said hello may have no address yet.
            "far_replicas": [host.address for host in hosts if host.address],
            "cuts_lighthouse": LIGHTHOUSE in others,
            "lighthouse": [self._cluster.hosts(LIGHTHOUSE)[0].address, self._cluster.ports[LIGHTHOUSE]],
        }
