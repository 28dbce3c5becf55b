"""`host-loss`: the one fault that belongs to the backend, since no agent survives it."""

from __future__ import annotations

from dataclasses import dataclass

from trainquake.history.events import FaultEnded, FaultLanded
from trainquake.history.records import Hit
from trainquake.runner.cluster import Cluster
from trainquake.runner.journal import Journal


@dataclass
class _Loss:
    hit: Hit
    since: float
    how: str


class HostLosses:
    def __init__(self, journal: Journal, cluster: Cluster) -> None:
        self._journal = journal
        self._cluster = cluster
        self._losses: dict[int, _Loss] = {}

    def begin(self, hit: Hit) -> None:
        how = self._cluster.lose(hit.replica)
        self._losses[hit.replica] = _Loss(hit, self._journal.now(), how)

    def closed(self, replica: int) -> Hit | None:
        """A channel has closed. If we caused that, it is the proof, and this returns the hit."""
        if (loss := self._losses.get(replica)) is None:
            return None
        ended = len(self._journal.records.incarnation(replica, loss.hit.fired.incarnation).exits)
        proof = f"{loss.how}; its agent is gone, and processes that ended with it: {ended}"
        self._journal.note(FaultLanded, t=loss.since, hit=loss.hit.fired.hit, proof=proof)
        return loss.hit

    def tick(self, now: float) -> None:
        for replica, loss in list(self._losses.items()):
            if loss.hit.landed and now >= (end := loss.since + loss.hit.fault.lasts):
                del self._losses[replica]
                self._cluster.connect(replica)
                proof = f"{self._cluster.channels[replica].host.name} took its place"
                self._journal.note(FaultEnded, t=end, hit=loss.hit.fired.hit, proof=proof)
