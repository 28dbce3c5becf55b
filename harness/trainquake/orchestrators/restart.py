"""Restarts whatever dies, in place. With restarts off, this is the orchestrator `none`."""

from __future__ import annotations

from collections import Counter

from trainquake.history.events import Event, Exited, Listening, Vote
from trainquake.history.records import Records
from trainquake.orchestrators import Launcher
from trainquake.wire import LIGHTHOUSE

#: Deaths of one replica that no fault explains, after which it stays down. This ends a crash loop.
MAX_UNEXPLAINED = 3


class Restart:
    def __init__(self, records: Records, launcher: Launcher) -> None:
        self._records = records
        self._launcher = launcher
        self._job = records.plan.job
        self._due: dict[int, float] = {LIGHTHOUSE: 0.0}
        self._incarnation: dict[int, int] = {}
        self._running: Counter[int] = Counter()
        self._failed: set[int] = set()
        self._unexplained: Counter[int] = Counter()
        self._training = False

    def observe(self, event: Event) -> None:
        if isinstance(event, Vote):
            self._training |= event.committed
        elif isinstance(event, Listening) and event.incarnation == 0:
            self._due |= dict.fromkeys(range(self._job.replicas), event.t)
        elif isinstance(event, Exited):
            self._exited(event)

    def tick(self, now: float) -> None:
        for replica in [replica for replica, due in self._due.items() if due <= now]:
            if not self._launcher.has_host(replica):
                continue
            del self._due[replica]
            self._incarnation[replica] = self._incarnation.get(replica, -1) + 1
            self._running[replica] = self._launcher.spawn(replica, self._incarnation[replica])

    def will_run(self, replica: int) -> bool:
        return replica not in self._incarnation or self._running[replica] > 0 or replica in self._due

    def _exited(self, event: Exited) -> None:
        replica = event.replica
        hits = [
            hit
            for hit in self._records.hits.values()
            if (hit.replica, hit.fired.incarnation) == (replica, event.incarnation)
        ]
        self._running[replica] -= 1
        # A trainer that handles SIGTERM exits with 0, and has still been preempted.
        if replica not in self._failed and (event.code != 0 or any(hit.fault.fatal for hit in hits)):
            self._failed.add(replica)
            spawned = self._records.incarnation(replica, event.incarnation).spawned
            born = min((each.t for each in spawned), default=event.t)
            aimed = (hit.aims_at(replica, event.incarnation, born) for hit in self._records.hits.values())
            self._unexplained[replica] += not any(aimed)
            if self._running[replica]:
                self._launcher.stop(replica, event.incarnation)
        if replica in self._failed and not self._running[replica]:
            self._failed.remove(replica)
            limit = MAX_UNEXPLAINED if self._training or self._records.hits else 1
            if self._job.orchestrator != "none" and self._unexplained[replica] < limit:
                self._due[replica] = event.t + self._job.restart_delay
