"""Tells crashes that a fault explains from those of a job that cannot run."""

from __future__ import annotations

from collections import Counter

from trainquake.history.events import Event, StepEnded
from trainquake.history.records import Records
from trainquake.host.protocol import Component

#: Crashes of one replica that no fault explains, after which it stays down.
MAX_UNEXPLAINED = 3


class CrashLoops:
    def __init__(self, records: Records, most: int = MAX_UNEXPLAINED) -> None:
        self._records = records
        self._policy = records.plan.job.restart_policy
        self._most = most
        self._unexplained: Counter[Component] = Counter()
        self._training = False

    def observe(self, event: Event) -> None:
        if isinstance(event, StepEnded):
            self._training |= event.committed

    def died(self, component: Component, attempt: int, t: float) -> None:
        spawned = self._records.attempt(component, attempt).spawned
        born = min((each.t for each in spawned), default=t)
        spreads = self._policy.spreads_crashes
        aimed = (
            injection.aims_at(component, attempt, born) or (spreads and injection.meets(born))
            for injection in self._records.injections.values()
        )
        if not any(aimed):
            self._unexplained[component] += 1

    def is_crash_looping(self, component: Component) -> bool:
        has_trained = any(rank.rounds for rank in self._records.current(component).ranks.values())
        if not has_trained and not self._policy.retries_failed_starts:
            return self._unexplained[component] > 0
        return self._unexplained[component] >= (
            self._most if self._training or self._records.injections else 1
        )
