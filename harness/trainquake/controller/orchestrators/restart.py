"""Restarts whatever dies, in place. With restarts off, this is the orchestrator `none`."""

from __future__ import annotations

from collections import Counter

from trainquake.controller.orchestrators.base import Orchestrator
from trainquake.controller.orchestrators.crash_loops import CrashLoops
from trainquake.controller.orchestrators.spawner import Spawner
from trainquake.history.events import Event, Exited, Listening
from trainquake.history.records import Records
from trainquake.host.protocol import Component
from trainquake.stacks import stack_of


class Restart(Orchestrator):
    def __init__(self, records: Records, spawner: Spawner) -> None:
        self._records = records
        self._spawner = spawner
        self._job = records.plan.job
        self._crash_loops = CrashLoops(records)
        self._due: dict[Component, float] = dict.fromkeys(
            records.plan.services or records.plan.components, 0.0
        )
        #: A history may begin with an earlier run's.
        self._first = {each: len(known) for each, known in records.attempts.items()}
        self._attempt: dict[Component, int] = {}
        self._running: Counter[Component] = Counter()
        self._failed: set[Component] = set()

    def observe(self, event: Event) -> None:
        self._crash_loops.observe(event)
        if isinstance(event, Listening) and event.attempt == 0 and self._records.services_have_started:
            self._due |= dict.fromkeys(range(self._job.replicas), event.t)
        elif isinstance(event, Exited):
            self._exited(event)

    def tick(self, now: float) -> None:
        for component in [
            component for component, due in self._due.items() if due <= now and self._may_start(component)
        ]:
            del self._due[component]
            self._attempt[component] = self._attempt.get(component, self._first.get(component, 0) - 1) + 1
            self._running[component] = self._spawner.spawn(component, self._attempt[component])

    def will_run(self, component: Component) -> bool:
        return component not in self._attempt or self._running[component] > 0 or component in self._due

    def _may_start(self, component: Component) -> bool:
        return self._spawner.has_host(component)

    def _exited(self, event: Exited) -> None:
        component = event.component
        self._running[component] -= 1
        # A trainer that handles SIGTERM exits with 0, and has still been preempted.
        has_died = event.code != 0 or stack_of(self._records.plan).endings.was_killed(self._records, event)
        if has_died and component not in self._failed:
            self._crash_loops.died(component, event.attempt, event.t)
            self._take_down(component)
        if component in self._failed and not self._running[component]:
            self._failed.remove(component)
            policy = self._job.restart_policy
            if policy.restarts and not (
                policy.is_the_jobs_own or self._crash_loops.is_crash_looping(component)
            ):
                self._due[component] = event.t + self._job.restart_delay

    def _take_down(self, component: Component) -> None:
        self._failed.add(component)
        if self._running[component]:
            self._spawner.stop(component, self._attempt[component])
