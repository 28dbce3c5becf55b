"""Tells deaths that a fault explains from those of a job that cannot run."""

from __future__ import annotations

from collections import Counter

from trainquake.history.events import Event, Vote
from trainquake.history.records import Records

#: Deaths of one replica that no fault explains, after which it stays down.
MAX_UNEXPLAINED = 3


class CrashLoops:
    def __init__(self, records: Records, most: int = MAX_UNEXPLAINED) -> None:
        self._records = records
        self._most = most
        self._unexplained: Counter[int] = Counter()
        self._training = False

    def observe(self, event: Event) -> None:
        if isinstance(event, Vote):
            self._training |= event.committed

    def died(self, replica: int, incarnation: int, t: float) -> None:
        spawned = self._records.incarnation(replica, incarnation).spawned
        born = min((each.t for each in spawned), default=t)
        aimed = (hit.aims_at(replica, incarnation, born) for hit in self._records.hits.values())
        self._unexplained[replica] += not any(aimed)

    def is_hopeless(self, replica: int) -> bool:
        return self._unexplained[replica] >= (self._most if self._training or self._records.hits else 1)
