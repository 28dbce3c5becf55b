"""How the job stands right now. It steers the run; the checks never rely on it."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Iterator

from trainquake.controller.journal import Journal
from trainquake.history.events import (
    ClockStarted,
    Event,
    FaultFired,
    Healed,
    Ready,
    RestartedWhenFinished,
    StepEnded,
)
from trainquake.history.model import InjectionRecord, Rank, RoundKey
from trainquake.history.recoveries import first_round_back, is_expected
from trainquake.host.protocol import Component
from trainquake.scenario.faults.network import NetworkFault
from trainquake.stacks import stack_of

#: In seconds, what a recovery may take beyond a start and the timeouts, whatever its budget.
_A_HEAL = 3.0


class JobState:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.records = journal.records
        self.plan = journal.records.plan
        self.steps_after_recovery = stack_of(self.plan).steps_after_recovery
        #: The latest commit's step and time, and how many steps there have been, redone ones included.
        self.step = self.furthest_step = 0
        self.advanced: float | None = None
        self.advances = 0
        self.first_commit = math.inf
        #: When the last of the first hosts was there. Timeouts count from here, and not from the queue.
        self.began = 0.0
        #: When something last happened that may hold the job up for good reason.
        self.disturbed = 0.0
        #: Replicas that have had to heal.
        self.fell_behind: set[Component] = set()
        self._settled_at = 0
        self._intervals: collections.deque[float] = collections.deque(maxlen=21)
        self._recent: collections.deque[RoundKey] = collections.deque(maxlen=8)
        self._together: dict[RoundKey, set[int]] = collections.defaultdict(set)
        #: Injections whose victims are not back, with the job's step when each was fired.
        self._open: dict[InjectionRecord, int] = {}
        self._given_up: set[InjectionRecord] = set()
        self._ranks_of_stages: dict[tuple[Component, int], set[int]] = collections.defaultdict(set)

    def observe(self, event: Event) -> None:
        if isinstance(event, StepEnded):
            if event.committed and event.rank == 0:
                self._committed(event)
        elif isinstance(event, FaultFired):
            self._open[self.records.injections[event.injection]] = self.step
            self._disturb(event.t)
        elif isinstance(event, RestartedWhenFinished):
            self.disturbed = event.t
        elif isinstance(event, Ready):
            for stage in event.stages:
                self._ranks_of_stages[event.replica, stage].add(event.rank)
        elif isinstance(event, Healed):
            rounds = self.records.attempt(event.replica, event.attempt).ranks[event.rank].rounds
            if rounds[-1].started.max_step > 0:
                self.fell_behind.add(event.replica)
            # One that heals at every step must not keep the run going.
            if not any(round_.healed for round_ in rounds[-2:-1]):
                self._settled_at = self.advances + self.steps_after_recovery

    def tick(self, now: float) -> None:
        for injection in list(self._open):
            back = first_round_back(self.records, injection, lambda round_: round_.committed)
            if injection.missed or back or self._has_landed_elsewhere(injection):
                del self._open[injection]
                self._given_up.discard(injection)
                self._disturb(now)
            elif injection not in self._given_up and self._beyond_waiting_for(injection, now):
                self._given_up.add(injection)
                self._disturb(now)

    def held_up(self, seconds: float) -> None:
        """The time that the job has waited for an agent does not count towards a hang."""
        self.disturbed = min(self.journal.now(), max(self.disturbed, self.advanced or 0.0) + seconds)

    def awaited(self) -> Iterator[InjectionRecord]:
        """Injections that are still in force, or whose recovery is not decided."""
        return (injection for injection in self._open if injection not in self._given_up)

    def is_owed_a_proof(self) -> bool:
        """Whether a fault is being applied that will land or miss with no further help from the job."""
        return any(
            not (each.landed or each.missed or each.fault.in_rank or each.fault.hits_writers)
            and not isinstance(each.fault, NetworkFault)
            for each in self.awaited()
        )

    def unresolved_faults(self) -> Iterator[InjectionRecord]:
        """Faults that never end, whose victims have started a step since. A few good steps prove little."""
        for injection in self._given_up:
            if (
                injection.landed
                and injection.fault.blocks
                and injection.fault.on_host
                and not injection.fault.fatal
                and math.isinf(injection.fault.lasts)
            ):
                ranks_so_far = self.records.first_ranks[injection.component][-1:]
                if any(
                    each.started.t > injection.start + self.plan.timeout("heartbeat")
                    for rank in ranks_so_far
                    for each in rank.rounds[-1:]
                ):
                    yield injection

    def is_up(self, component: Component) -> bool:
        attempt = self.records.current(component)
        dying = (
            injection
            for injection in self._open
            if injection.component == component and injection.fault.fatal and not injection.missed
        )
        born = max((rank.joined.t for rank in attempt.ranks.values()), default=-math.inf)
        return attempt.up and not any(
            injection.fired.attempt == attempt.number and born < injection.fired.t for injection in dying
        )

    def ranks_numbered(self, global_rank: int | None) -> list[Rank]:
        """The running rank that has this number in the whole job, if there is one."""
        ranks = (
            rank
            for each in range(self.plan.job.replicas)
            for rank in self.records.current(each).ranks.values()
        )
        return [rank for rank in ranks if rank.joined.global_rank == global_rank and rank.running]

    def first_rank_of(self, replica: Component, stage: int) -> int | None:
        """None if no rank of that replica has said that it holds that stage of a pipeline."""
        return min(self._ranks_of_stages[replica, stage], default=None)

    def disrupted(self) -> set[Component]:
        """Those under a fault, or recovering from one."""
        return {injection.component for injection in self._open if not injection.missed}

    def healthy(self) -> set[int]:
        disrupted = self.disrupted()
        replicas = range(self.plan.job.replicas)
        return {replica for replica in replicas if replica not in disrupted and self.is_up(replica)}

    def lagging(self) -> bool:
        """Whether the others are going on without a healthy replica, which has still time to catch up."""
        for replica in self.healthy():
            rank = self.records.current(replica).ranks[0]
            behind = rank.step < self.step or any(
                round_.started.peer for round_ in rank.rounds[-self.steps_after_recovery :]
            )
            if behind and (self.advanced or 0) - rank.in_step_at <= self.plan.expect.max_recovery + 1:
                return True
        return False

    def finishing(self, step: int) -> bool:
        """Whether a healthy rank that keeps up has still to report its state after that step."""
        # Metrics may be recorded after the digest, until the next step starts.
        is_enough = not self.records.metric_names
        return any(
            rank.step >= max(step, self.step)
            and not any(
                each.step > step or (each.step == step and each.digest and is_enough)
                for each in rank.rounds[-2:]
            )
            for replica in self.healthy()
            for rank in self.records.current(replica).ranks.values()
        )

    @property
    def settled(self) -> bool:
        return self.advances >= self._settled_at

    @property
    def usual_interval(self) -> float | None:
        return statistics.median(self._intervals) if self._intervals else None

    def _has_landed_elsewhere(self, injection: InjectionRecord) -> bool:
        if injection.landed or not injection.fault.hits_writers:
            return False
        others = self.records.injections.values()
        return any(each.landed and each.fired.occurrence == injection.fired.occurrence for each in others)

    def _beyond_waiting_for(self, injection: InjectionRecord, now: float) -> bool:
        budget = self.patience
        if injection.landed is None:
            # Proof can be slow: SIGTERM has its grace, and a collective fault waits for a collective.
            lasts = (
                injection.fault.lasts
                if injection.fault.on_host and math.isfinite(injection.fault.lasts)
                else 0.0
            )
            waited = now - injection.fired.t > budget + injection.fault.settings().get("grace", 0.0) + lasts
            return waited and (self.step > self._open[injection] + 1 or now - (self.advanced or 0) > budget)
        if not is_expected(self.records, injection):
            return True
        return (
            now > injection.end + self.records.queued(injection.component, injection.end, now) + self.patience
        )

    @property
    def patience(self) -> float:
        """How long a recovery is waited for. One that misses a short budget is still measured."""
        first_start = self.first_commit - self.began if self.advanced else 0.0
        # A quorum's own timeout ends the job, so no recovery waits for it.
        names = (name for name in self.plan.job.terms.membership_timeouts if name != "quorum")
        timeouts = sum(getattr(self.plan.job.timeouts, name) or 0 for name in names)
        return max(
            self.plan.expect.max_recovery, 3 * first_start + timeouts + self.plan.job.restart_delay + _A_HEAL
        )

    def _disturb(self, now: float) -> None:
        self.disturbed = max(self.disturbed, now)
        self._settled_at = self.advances + self.steps_after_recovery

    def _committed(self, ended: StepEnded) -> None:
        rank = self.records.attempt(ended.replica, ended.attempt).ranks.get(0)
        if rank is None or not rank.rounds:
            return
        key = rank.rounds[-1].key
        if key not in self._recent and ended.t > (self.advanced or 0):
            self._recent.append(key)
            self.first_commit = min(self.first_commit, ended.t)
            if self.advanced is not None and not self._open:
                self._intervals.append(ended.t - self.advanced)
            self.step, self.advanced, self.advances = ended.step, ended.t, self.advances + 1
            self.furthest_step = max(self.furthest_step, self.step)
        if self.records.clock is None and len(key[1]) >= self.plan.job.replicas:
            self._together[key].add(ended.replica)
            if len(self._together[key]) == self.plan.job.replicas:
                self.journal.note(ClockStarted)
