"""Restarts whatever dies, in place. With restarts off, this is the orchestrator `none`."""

from __future__ import annotations

from collections import Counter

from trainquake.history.events import Event, Exited, Listening
from trainquake.history.records import Records
from trainquake.orchestrators import Orchestrator
from trainquake.orchestrators.crash_loops import CrashLoops
from trainquake.runner.spawner import Spawner
from trainquake.wire import LIGHTHOUSE


class Restart(Orchestrator):
    def __init__(self, records: Records, spawner: Spawner) -> None:
        self._records = records
        self._spawner = spawner
        self._job = records.plan.job
        self._crash_loops = CrashLoops(records)
        self._due: dict[int, float] = {LIGHTHOUSE: 0.0}
        self._incarnation: dict[int, int] = {}
        self._running: Counter[int] = Counter()
        self._failed: set[int] = set()

    def observe(self, event: Event) -> None:
        self._crash_loops.observe(event)
        if isinstance(event, Listening) and event.incarnation == 0:
            self._due |= dict.fromkeys(range(self._job.replicas), event.t)
        elif isinstance(event, Exited):
            self._exited(event)

    def tick(self, now: float) -> None:
        for replica in [
            replica for replica, due in self._due.items() if due <= now and self._may_start(replica)
        ]:
            del self._due[replica]
            self._incarnation[replica] = self._incarnation.get(replica, -1) + 1
            self._running[replica] = self._spawner.spawn(replica, self._incarnation[replica])

    def will_run(self, replica: int) -> bool:
        return replica not in self._incarnation or self._running[replica] > 0 or replica in self._due

    def _may_start(self, replica: int) -> bool:
        return self._spawner.has_host(replica)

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
            self._crash_loops.died(replica, event.incarnation, event.t)
            self._take_down(replica)
        if replica in self._failed and not self._running[replica]:
            self._failed.remove(replica)
            if self._job.orchestrator != "none" and not self._crash_loops.is_hopeless(replica):
                self._due[replica] = event.t + self._job.restart_delay

    def _take_down(self, replica: int) -> None:
        self._failed.add(replica)
        if self._running[replica]:
            self._spawner.stop(replica, self._incarnation[replica])
