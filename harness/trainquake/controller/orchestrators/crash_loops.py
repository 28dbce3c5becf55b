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
        self._most = most
        self._unexplained: Counter[Component] = Counter()
        self._training = False

    def observe(self, event: Event) -> None:
        if isinstance(event, StepEnded):
            self._training |= event.committed

    def died(self, component: Component, attempt: int, t: float) -> None:
        spawned = self._records.attempt(component, attempt).spawned
        born = min((each.t for each in spawned), default=t)
        is_one_group = self._records.plan.job.terms.is_one_group
        aimed = (
            injection.aims_at(component, attempt, born) or (is_one_group and injection.meets(born))
            for injection in self._records.injections.values()
        )
        self._unexplained[component] += not any(aimed)

    def is_crash_looping(self, component: Component) -> bool:
        # A job that fails on its checkpoint would do so again.
        has_trained = any(rank.rounds for rank in self._records.current(component).ranks.values())
        if self._records.plan.job.terms.is_one_group and not has_trained:
            return self._unexplained[component] > 0
        return self._unexplained[component] >= (
            self._most if self._training or self._records.injections else 1
        )
