"""`host-loss`: the one fault that belongs to the backend, since no agent survives it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from trainquake.history.events import Exited, FaultEnded, FaultLanded, FaultMissed, RankEnded
from trainquake.history.subjects import Hit
from trainquake.runner.cluster import Cluster
from trainquake.runner.journal import Journal


@dataclass
class _Loss:
    #: None if the orchestrator has given the host up.
    hit: Hit | None
    since: float
    how: str
    released: bool = False


class HostLosses:
    def __init__(self, journal: Journal, cluster: Cluster) -> None:
        self._journal = journal
        self._cluster = cluster
        self._losses: dict[int, _Loss] = {}

    def __contains__(self, replica: int) -> bool:
        return replica in self._losses

    def since(self, replica: int) -> float:
        return self._losses[replica].since

    def begin(self, replica: int, hit: Hit | None = None) -> None:
        since = self._journal.now()
        self._losses[replica] = _Loss(hit, since, self._cluster.lose(replica))

    def closed(self, replica: int) -> Hit | None:
        """The last of the lost hosts' channels has closed."""
        self._close_the_books(replica)
        self._cluster.release(replica)
        return self._losses[replica].hit

    def released(self, replica: int) -> None:
        loss = self._losses[replica]
        loss.released = True
        if loss.hit is not None:
            ended = len(self._journal.records.incarnation(replica, loss.hit.fired.incarnation).exits)
            proof = f"{loss.how}; its agent is gone, and processes that ended with it: {ended}"
            self._journal.note(FaultLanded, t=loss.since, hit=loss.hit.fired.hit, proof=proof)

    def tick(self, now: float, wanted_since: Callable[[int], float | None]) -> None:
        for replica, loss in list(self._losses.items()):
            end = loss.since + (loss.hit.fault.lasts if loss.hit else 0)
            if not loss.released or now < end:
                continue
            if loss.hit is not None and loss.hit.ended is None:
                self._journal.note(FaultEnded, t=end, hit=loss.hit.fired.hit, proof="")
            if (since := wanted_since(replica)) is not None:
                del self._losses[replica]
                self._cluster.connect(replica, since=max(end, since))

    def _close_the_books(self, replica: int) -> None:
        """An agent that went with its host could not report what ended there."""
        journal, loss = self._journal, self._losses[replica]
        incarnation = journal.records.current(replica)
        who = {
            "t": max(loss.since, journal.records.latest),
            "replica": replica,
            "incarnation": incarnation.number,
        }
        for number, rank in incarnation.ranks.items():
            if rank.ended is None:
                journal.note(RankEnded, **who, rank=number, clean=False)
        unreported = [each.rank for each in incarnation.spawned]
        for end in incarnation.exits:
            if end.rank in unreported:
                unreported.remove(end.rank)
        for which in unreported:
            journal.note(Exited, **who, rank=which, code=-9, requested=True)
        for hit in journal.records.hits.values():
            if hit.replica == replica and hit is not loss.hit and not (hit.ended or hit.missed):
                if hit.landed:
                    journal.note(FaultEnded, t=loss.since, hit=hit.fired.hit, proof="its host was lost")
                else:
                    journal.note(FaultMissed, hit=hit.fired.hit, reason="its host was lost", gone=True)
