"""The usual way: on any failure the whole job stops, and starts again from its last checkpoint."""

from __future__ import annotations

from trainquake.controller.journal import Journal
from trainquake.controller.orchestrators.restart import Restart
from trainquake.controller.orchestrators.spawner import Spawner
from trainquake.history.events import Event, Exited, RestartedWhenFinished, SignalSent, StepEnded
from trainquake.host.protocol import Component, is_service


class CheckpointRestart(Restart):
    def __init__(self, journal: Journal, spawner: Spawner) -> None:
        super().__init__(journal.records, spawner)
        self._journal = journal
        #: While the job handles a scheduler's signal: when all that is left of it is killed.
        self._grace_ends: float | None = None

    def observe(self, event: Event) -> None:
        super().observe(event)
        policy = self._job.restart_policy
        gives_grace = policy.spreads_crashes and not policy.is_the_jobs_own
        if isinstance(event, SignalSent) and event.is_handled and gives_grace:
            self._grace_ends = self._grace_ends or self._records.injections[event.injection].grace_ends
        is_due = (
            isinstance(event, Exited) and event.component in self._due and not is_service(event.component)
        )
        if is_due and isinstance(event, Exited) and self._records.plan.services:
            # Until then the dead would still be counted as members, and the job would fail again.
            forgotten = event.t + self._records.plan.timeout("heartbeat")
            self._due[event.component] = max(self._due[event.component], forgotten)
        # A job without fault tolerance would die of the collective that failed.
        if (
            isinstance(event, StepEnded)
            and not event.committed
            and event.attempt == self._attempt[event.replica]
        ):
            self._take_all_down()

    def tick(self, now: float) -> None:
        if self._grace_ends is not None and (now > self._grace_ends or not self._running.total()):
            self._grace_ends = None
            self._take_all_down()
        if self._job.restart_when_finished and self._has_just_finished():
            steps = (rank.step - 1 for rank in self._records.current(0).ranks.values())
            self._journal.note(RestartedWhenFinished, step=max(steps))
            self._due = dict.fromkeys(range(self._job.replicas), now + self._job.restart_delay)
        # They start together, after the last one's delay.
        waiting = [each for each in self._due if not is_service(each)]
        self._due |= dict.fromkeys(waiting, max((self._due[each] for each in waiting), default=now))
        super().tick(now)

    def will_run(self, component: Component) -> bool:
        return super().will_run(component) and not self._is_stuck()

    def _has_just_finished(self) -> bool:
        if self._records.restarted_when_finished or self._due or self._running.total():
            return False
        attempts = [self._records.current(replica) for replica in range(self._job.replicas)]
        has_trained = any(rank.rounds for rank in attempts[0].ranks.values())
        return has_trained and not any(ended.code for attempt in attempts for ended in attempt.exits)

    def _is_stuck(self) -> bool:
        return any(map(self._crash_loops.is_crash_looping, range(self._job.replicas)))

    def _may_start(self, component: Component) -> bool:
        if is_service(component):
            return super()._may_start(component)
        replicas = range(self._job.replicas)
        return all(self._spawner.has_host(each) and not self._running[each] for each in replicas)

    def _take_down(self, component: Component) -> None:
        super()._take_down(component)
        if not is_service(component) and self._grace_ends is None:
            self._take_all_down()

    def _take_all_down(self) -> None:
        for component in range(self._job.replicas):
            if self._running[component] and component not in self._failed:
                super()._take_down(component)
