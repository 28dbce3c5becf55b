"""Fires each occurrence of the plan: at its time, or when a probe reaches its phase."""

from __future__ import annotations

import collections
import itertools
import math
from dataclasses import dataclass, field

from trainquake.controller.faults.delivery import Delivery
from trainquake.controller.faults.host_loss import HostLosses
from trainquake.controller.faults.sequence import Sequence
from trainquake.controller.hosts.cluster import Cluster
from trainquake.controller.job_state import JobState
from trainquake.history.events import Event, FaultDue, FaultFired, FaultMissed
from trainquake.host.protocol import Component
from trainquake.host.protocol.messages import Arm, AtBreakpoint, Continue, Disarm
from trainquake.host.protocol.terms import FILE_PHASES, LOADING
from trainquake.scenario.targets import ROLES

#: Timed faults are sent this far ahead, and the agent keeps the time. A busy controller would be late.
_LEAD = 0.1


@dataclass
class _PausedRank:
    """A rank that waits at a phase until these injections have been applied."""

    replica: Component
    token: str
    injections: set[int] = field(default_factory=set)


class FaultScheduler:
    def __init__(
        self, state: JobState, cluster: Cluster, delivery: Delivery, host_losses: HostLosses
    ) -> None:
        self._delivery = delivery
        self._state = state
        self._cluster = cluster
        self._host_losses = host_losses
        self._plan = plan = state.plan
        self._records = state.records
        timed = [(each.at, index) for index, each in enumerate(plan.occurrences) if each.at is not None]
        self._ahead = collections.deque(sorted(timed))
        #: Occurrences that wait for a probe, and those that are due and wait for a victim.
        self.armed: set[int] = set()
        self.unfired: list[int] = []
        self._held: list[_PausedRank] = []
        self.sequence = Sequence(state)
        self._is_sequenced = bool(self.sequence.held)
        self._injection_numbers = itertools.count()
        #: For a group of victims, the replicas that an occurrence has still to hit.
        self._remaining: dict[int, set[Component]] = {}

    def start(self) -> None:
        fired = {each.fired.occurrence for each in self._records.injections.values()}
        for index, occurrence in enumerate(self._plan.occurrences):
            if occurrence.at is None and index not in self.sequence.held and index not in fired:
                self._arm(index)

    @property
    def next_due(self) -> float:
        """When the next timed fault has to be sent."""
        if not self._ahead or self._records.clock is None:
            return math.inf
        at, index = self._ahead[0]
        by_an_agent = not self._needs_a_probe(index) and self._plan.fault_of(index).kind != "host-loss"
        return self._records.clock + at - _LEAD * by_an_agent

    def tick(self, now: float) -> None:
        while self.next_due <= now and self._records.clock is not None:
            at, index = self._ahead.popleft()
            self._state.journal.note(FaultDue, t=self._records.clock + at, occurrence=index)
            self._aim(index)
        if self._is_sequenced:
            for index in [
                index
                for index in self.armed
                if index not in self._records.due and self.sequence.too_late(now, index)
            ]:
                self._disarm(index)
            if (turn := self.sequence.next_turn(now, {*self.armed, *self.unfired})) is not None:
                self._arm(turn)
        for index in list(self.unfired):
            if victims := self._victims(index, None):
                self.unfired.remove(index)
                self._fire(index, victims, self._state.step + 1)

    def wind_down(self, length: float) -> None:
        """The job has run its length, so nothing later falls due."""
        self._ahead = collections.deque(item for item in self._ahead if item[0] < length)
        for index in list(self.armed):
            at_step = self._plan.fault_of(index).at_step
            if (
                at_step is not None
                and not self._plan.fault_of(index).when
                and at_step > max(self._state.step + 1, self._plan.job.steps or 0)
            ):
                self._disarm(index)

    def observe(self, event: Event) -> None:
        if isinstance(event, FaultMissed) and event.code == "gone" and self._records.ending is None:
            fired = self._records.injections[event.injection].fired
            if fired.occurrence in self._remaining:
                self._remaining[fired.occurrence].add(fired.component)
            self._aim(fired.occurrence)

    def at_breakpoint(self, replica: Component, message: AtBreakpoint) -> None:
        index, held = message.occurrence, _PausedRank(replica, message.token)
        fault, step = self._plan.fault_of(index), message.step
        if fault.phase == LOADING:
            # The rank does not know its step yet, and the job's first start comes before any.
            step = self._state.furthest_step if self._state.advanced is not None else -1
        is_due = fault.phase != LOADING or step + 1 >= max(1, fault.at_step or 0)
        if fault.aim.stage is not None:
            is_due &= message.rank == self._state.first_rank_of(replica, fault.aim.stage)
        if index in self.armed and is_due and (victims := self._victims(index, held.replica)):
            self._disarm(index)
            held.injections = self._fire(index, victims, step, message.rank)
        self._held.append(held)
        self.applied(None)

    def applied(self, injection: int | None) -> None:
        for held in list(self._held):
            held.injections.discard(injection)
            if not held.injections:
                self._held.remove(held)
                self._cluster.send(held.replica, Continue(held.token))

    def _needs_a_probe(self, index: int) -> bool:
        fault = self._plan.fault_of(index)
        return bool(fault.at_step or fault.firing_phase or fault.aim.selector in ROLES)

    def _aim(self, index: int) -> None:
        if self._needs_a_probe(index) and index not in self._remaining:
            self._arm(index)
        elif index not in self.unfired:
            self.unfired.append(index)

    def _arm(self, index: int) -> None:
        fault = self._plan.fault_of(index)
        aim = fault.aim
        self.armed.add(index)
        breakpoint_ = Arm(
            occurrence=index,
            step=fault.at_step or 0,
            phase=fault.firing_phase,
            moment=self._plan.occurrences[index].moment,
            rank=aim.rank or 0,
            role=aim.selector if aim.selector in ROLES else None,
            stage=aim.stage,
            is_global=aim.is_global_rank,
            file_operation=fault.file_operation,
        )
        self._tell_candidates(index, breakpoint_)

    def _disarm(self, index: int) -> None:
        self.armed.remove(index)
        self._tell_candidates(index, Disarm(index))

    def _tell_candidates(self, index: int, message: Arm | Disarm) -> None:
        fault = self._plan.fault_of(index)
        for replica in fault.aim.replicas or range(self._plan.job.replicas):
            self._cluster.send(replica, message)

    def _victims(self, index: int, at_phase: Component | None) -> list[Component]:
        """Whom to hit now, given the replica that waits at the fault's phase. Nobody means not yet."""
        is_loading = at_phase is not None and self._plan.fault_of(index).phase == LOADING
        victims = [
            each
            for each in self._candidates(index, at_phase)
            if (self._state.is_up(each) or is_loading) and self._cluster.has_host(each)
        ]
        if (stage := self._plan.fault_of(index).aim.stage) is not None:
            victims = [victim for victim in victims if self._state.first_rank_of(victim, stage) is not None]
        # What a host has not yet been able to report would go with it.
        if self._plan.fault_of(index).kind == "host-loss" and not self._cluster.all_are_heard:
            return []
        down = self._state.disrupted()
        if (cap := self._plan.schedule.max_down) is not None and len(
            (down | {*victims}) - {*self._plan.services}
        ) > cap:
            return []
        return victims

    def _candidates(self, index: int, at_phase: Component | None) -> list[Component]:
        aim, replicas = self._plan.fault_of(index).aim, self._plan.job.replicas
        if group := aim.group(replicas):
            return sorted(self._remaining.get(index, group))
        if aim.service:
            return [aim.service]
        if aim.is_global_rank and at_phase is None:
            return [rank.replica for rank in self._state.ranks_numbered(aim.rank)]
        if aim.selector == "random" and self._plan.fault_of(index).phase not in FILE_PHASES:
            healthy = self._state.healthy()
            if self._plan.fault_of(index).hits_writers:
                writers = {
                    each.replica for each in self._records.file_operations if each.kind in ("write", "rename")
                }
                healthy &= writers or {0}
            order = self._plan.occurrences[index].preference(replicas)
            chosen: list[Component] = [replica for replica in order if replica in healthy]
            return chosen[:1] if at_phase is None or chosen[:1] == [at_phase] else []
        return list(aim.replicas) if at_phase is None else [at_phase]

    def _fire(self, index: int, victims: list[Component], step: int, at_phase: int | None = None) -> set[int]:
        """`at_phase` is the rank that waits at the fault's phase, by its number in its replica."""
        fault, injections, journal = self._plan.fault_of(index), set(), self._state.journal
        when = max(journal.now(), self._records.due.get(index, 0))
        rank = fault.aim.rank
        if fault.aim.is_global_rank:
            rank = self._state.ranks_numbered(rank)[0].joined.rank if at_phase is None else at_phase
        for victim in victims:
            if fault.aim.stage is not None:
                rank = self._state.first_rank_of(victim, fault.aim.stage)
            injections.add(injection := next(self._injection_numbers))
            aim = {
                "component": victim,
                "attempt": self._records.current(victim).number,
                "rank": rank,
            }
            journal.note(FaultFired, t=when, injection=injection, occurrence=index, step=step, **aim)
            if fault.kind == "host-loss":
                self._host_losses.begin(victim, self._records.injections[injection])
            else:
                self._delivery.inject(self._records.injections[injection], when - journal.now())
        if group := fault.aim.group(self._plan.job.replicas):
            self._remaining.setdefault(index, {*group}).difference_update(victims)
            if self._remaining[index]:
                self._aim(index)
        return injections
