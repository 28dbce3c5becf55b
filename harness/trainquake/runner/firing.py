"""Fires each occurrence of the plan: at its time, or when a probe reaches its phase."""

from __future__ import annotations

import collections
import itertools
import math
from dataclasses import dataclass, field

from trainquake.history.events import Event, FaultDue, FaultFired, FaultMissed
from trainquake.runner.cluster import Cluster
from trainquake.runner.delivery import Delivery
from trainquake.runner.host_loss import HostLosses
from trainquake.runner.sequence import Sequence
from trainquake.runner.watch import Watch
from trainquake.scenario.targets import ROLES
from trainquake.wire import LIGHTHOUSE, Message

#: Timed faults are sent this far ahead, and the agent keeps the time. A busy controller would be late.
_LEAD = 0.1


@dataclass
class _Held:
    """A rank that waits at a phase until these hits have been applied."""

    replica: int
    token: str
    hits: set[int] = field(default_factory=set)


class Firing:
    def __init__(self, watch: Watch, cluster: Cluster, delivery: Delivery, host_losses: HostLosses) -> None:
        self._delivery = delivery
        self._watch = watch
        self._cluster = cluster
        self._host_losses = host_losses
        self._plan = plan = watch.plan
        self._records = watch.records
        timed = [(each.at, index) for index, each in enumerate(plan.occurrences) if each.at is not None]
        self._ahead = collections.deque(sorted(timed))
        #: Occurrences that wait for a probe, and those that are due and wait for a victim.
        self.armed: set[int] = set()
        self.unfired: list[int] = []
        self._held: list[_Held] = []
        self.sequence = Sequence(watch)
        self._is_sequenced = bool(self.sequence.held)
        self._hit_numbers = itertools.count()
        #: For a group of victims, the replicas that an occurrence has still to hit.
        self._remaining: dict[int, set[int]] = {}

    def start(self) -> None:
        for index, occurrence in enumerate(self._plan.occurrences):
            if occurrence.at is None and index not in self.sequence.held:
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
            self._watch.journal.note(FaultDue, t=self._records.clock + at, occurrence=index)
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
                self._fire(index, victims, self._watch.step + 1)

    def wind_down(self, length: float) -> None:
        """The job has run its length, so nothing later falls due."""
        self._ahead = collections.deque(item for item in self._ahead if item[0] < length)
        for index in list(self.armed):
            at_step = self._plan.fault_of(index).at_step
            if (
                at_step is not None
                and not self._plan.fault_of(index).when
                and at_step > max(self._watch.step + 1, self._plan.job.steps or 0)
            ):
                self._disarm(index)

    def observe(self, event: Event) -> None:
        if isinstance(event, FaultMissed) and event.gone and self._records.ending is None:
            fired = self._records.hits[event.hit].fired
            if fired.occurrence in self._remaining:
                self._remaining[fired.occurrence].add(fired.replica)
            self._aim(fired.occurrence)

    def reached(self, message: Message) -> None:
        index, held = message["id"], _Held(message["replica"], message["token"])
        if index in self.armed and (victims := self._victims(index, held.replica)):
            self._disarm(index)
            held.hits = self._fire(index, victims, message["step"])
        self._held.append(held)
        self.applied(None)

    def applied(self, hit: int | None) -> None:
        for held in list(self._held):
            held.hits.discard(hit)
            if not held.hits:
                self._held.remove(held)
                self._cluster.send(held.replica, {"op": "resume", "token": held.token})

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
        self._tell_candidates(
            index,
            {
                "op": "arm",
                "step": fault.at_step or 0,
                "phase": fault.firing_phase,
                "moment": self._plan.occurrences[index].moment,
                "rank": aim.rank or 0,
                "role": aim.selector if aim.selector in ROLES else None,
            },
        )

    def _disarm(self, index: int) -> None:
        self.armed.remove(index)
        self._tell_candidates(index, {"op": "disarm"})

    def _tell_candidates(self, index: int, message: Message) -> None:
        fault = self._plan.fault_of(index)
        for replica in fault.aim.replicas or range(self._plan.job.replicas):
            self._cluster.send(replica, {**message, "id": index})

    def _victims(self, index: int, at_phase: int | None) -> list[int]:
        """Whom to hit now, given the replica that waits at the fault's phase. Nobody means not yet."""
        victims = [
            each
            for each in self._candidates(index, at_phase)
            if self._watch.is_up(each) and self._cluster.has_host(each)
        ]
        # What a host has not yet been able to report would go with it.
        if self._plan.fault_of(index).kind == "host-loss" and not self._cluster.all_are_heard:
            return []
        down = self._watch.troubled()
        if (cap := self._plan.schedule.max_down) is not None and len(
            (down | {*victims}) - {LIGHTHOUSE}
        ) > cap:
            return []
        return victims

    def _candidates(self, index: int, at_phase: int | None) -> list[int]:
        aim, replicas = self._plan.fault_of(index).aim, self._plan.job.replicas
        if group := aim.group(replicas):
            return sorted(self._remaining.get(index, group))
        if aim.selector == "lighthouse":
            return [LIGHTHOUSE]
        if aim.selector == "random":
            healthy = self._watch.healthy()
            order = self._plan.occurrences[index].preference(replicas)
            chosen = [replica for replica in order if replica in healthy][:1]
            return chosen if at_phase is None or chosen == [at_phase] else []
        return list(aim.replicas) if at_phase is None else [at_phase]

    def _fire(self, index: int, victims: list[int], step: int) -> set[int]:
        fault, hits, journal = self._plan.fault_of(index), set(), self._watch.journal
        when = max(journal.now(), self._records.due.get(index, 0))
        for victim in victims:
            hits.add(hit := next(self._hit_numbers))
            aim = {
                "replica": victim,
                "incarnation": self._records.current(victim).number,
                "rank": fault.aim.rank,
            }
            journal.note(FaultFired, t=when, hit=hit, occurrence=index, step=step, **aim)
            if fault.kind == "host-loss":
                self._host_losses.begin(victim, self._records.hits[hit])
            else:
                self._delivery.inject(self._records.hits[hit], when - journal.now())
        if group := fault.aim.group(self._plan.job.replicas):
            self._remaining.setdefault(index, group).difference_update(victims)
            if self._remaining[index]:
                self._aim(index)
        return hits
