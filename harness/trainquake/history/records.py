"""Sorts events, as they arrive, into ranks, rounds and injections.

Events from one process arrive in order; those of different hosts need not.
The controller steers by these records, and the checks judge by the same ones.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec

from trainquake.history import events as ev
from trainquake.history.layouts import PartIndex
from trainquake.history.model import Attempt, InjectionRecord, Rank, Round
from trainquake.host.protocol import Component
from trainquake.scenario.plan import Plan

#: All of a digest but who sent it, and when.
_content = operator.attrgetter(*set(ev.Digest.__struct_fields__) - set(ev.RankEvent.__struct_fields__))


def _committed(rounds: list[Round], step: int) -> Round:
    """The latest that committed that step, or else the last."""
    for round_ in reversed(rounds):
        if round_.committed and round_.step == step:
            return round_
    return rounds[-1]


class Records:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        #: By replica, attempt and rank. Three lookups are quicker than making one key.
        self._live: dict[Component, dict[int, dict[int, Rank]]] = {}
        #: One tuple for each list of members, so that its identity can stand for it.
        self._members: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._last_members: tuple[str, ...] = ()
        #: The latest digest of each rank number. Replicas that agree share that one event.
        self._digests: dict[int, ev.Digest] = {}
        self._numbers: dict[int, int] = {}
        self.started: ev.RunStarted | None = None
        self.hosts: list[ev.HostReady] = []
        #: For each replica, from when until when it was waiting for the backend to give it a host.
        self.host_waits: dict[Component, list[tuple[float, float]]] = defaultdict(list)
        self.reattached: list[ev.Reattached] = []
        self.escalations: list[ev.Escalated] = []
        self.disk_reads: list[ev.DiskRead] = []
        self.file_operations: list[ev.FileOperation] = []
        self.files_left: ev.FilesLeft | None = None
        self.restarted_when_finished: ev.RestartedWhenFinished | None = None
        #: What it had left by then.
        self.files_when_finished: dict[str, str] = {}
        self.noise_lines: dict[str, bool] = {}
        self.choice_lines: set[str] = set()
        #: The signals that some rank has had a handler for.
        self.handles: set[str] = set()
        self.poisoned: list[tuple[str, ...]] = []
        self.checkpoints: list[ev.CheckpointWritten] = []
        self.attempts: dict[Component, dict[int, Attempt]] = defaultdict(dict)
        self.ranks: list[Rank] = []
        #: Rank 0 of each replica, through all its attempts. It stands for the replica.
        self.first_ranks: dict[Component, list[Rank]] = defaultdict(list)
        self.layouts: dict[int, PartIndex] = {}
        self.injections: dict[int, InjectionRecord] = {}
        #: The names of the metrics that the trainer has recorded.
        self.metric_names: dict[str, None] = {}
        self.due: dict[int, float] = {}
        self.clock: float | None = None
        self.fingerprints: dict[tuple[int, int], str] = {}
        #: Each request for stacks by its number, with what the ranks answered.
        self.stack_dumps: dict[int, tuple[ev.StacksWanted, dict[Rank, ev.Stacks]]] = {}
        self.service_settings: dict[str, float] = {}
        self.warnings: list[str] = []
        self.gaps: list[str] = []
        #: The first sign that lines of the history are garbled or gone.
        self.damage = ""
        self.ending: ev.Ending | None = None
        self.closed: ev.RunEnded | None = None
        self._latest = 0.0

    @property
    def latest(self) -> float:
        """The time of the latest event. Of a round, only its start and its end count."""
        rounds = (each for rank in self.ranks for each in rank.rounds[-2:])
        return max([self._latest, *((each.ended or each.started).t for each in rounds)])

    @property
    def services_have_started(self) -> bool:
        return all(self.attempt(name, 0).listening is not None for name in self.plan.services)

    @property
    def changes_ranks(self) -> bool:
        """Whether the job has trained on more than one number of ranks."""
        return len({rank.joined.world for rank in self.ranks}) > 1

    def attempt(self, component: Component, number: int) -> Attempt:
        known = self.attempts[component]
        if number not in known:
            known[number] = Attempt(component, number)
            self._live.setdefault(component, {})[number] = known[number].ranks
        return known[number]

    def current(self, component: Component) -> Attempt:
        return self.attempt(component, max(self.attempts[component], default=0))

    def queued(self, component: Component, start: float, end: float) -> float:
        """How much of that time the component was waiting for a host."""
        return sum(
            max(0.0, min(end, until) - max(start, since)) for since, until in self.host_waits[component]
        )

    def add(self, event: ev.Event) -> None:
        self.add_all((event,))

    def add_all(self, events: Iterable[Any]) -> None:
        """The events of an ordinary round are handled in line: a large run has millions."""
        live, digests, shared, learning_rates = self._live, self._digests, self._numbers.setdefault, None
        started, contribution, ended, digest = ev.StepStarted, ev.Contribution, ev.StepEnded, ev.Digest
        for event in events:
            kind = type(event)
            try:
                if kind is contribution:
                    live[event.replica][event.attempt][event.rank].rounds[-1].contribution = event
                elif kind is ended:
                    round_ = live[event.replica][event.attempt][event.rank].rounds[-1]
                    round_.ended, round_.committed = event, event.committed
                    # Equal values share one copy, here and below, to save memory.
                    event.learning_rates = learning_rates = (
                        learning_rates if event.learning_rates == learning_rates else event.learning_rates
                    )
                    event.step = shared(event.step, event.step)
                elif kind is started:
                    event.group_id = shared(event.group_id, event.group_id)
                    event.step = shared(event.step, event.step)
                    event.max_step = shared(event.max_step, event.max_step)
                    self._begin_round(live[event.replica][event.attempt][event.rank], event)
                elif kind is digest:
                    rounds = live[event.replica][event.attempt][event.rank].rounds
                    if (known := digests.get(event.rank)) and _content(known) == _content(event):
                        event = known
                    digests[event.rank] = event
                    (rounds[-1] if event.step is None else _committed(rounds, event.step)).digest = event
                elif kind is ev.Gradients:
                    rounds = live[event.replica][event.attempt][event.rank].rounds
                    (rounds[-1] if event.step is None else _committed(rounds, event.step)).gradients = event
                else:
                    self._add_other(event)
            except (LookupError, ValueError):
                # A rank that was refused at start-up ends without ever having joined.
                if self.ending is None or self.ending.reason != "start-failed":
                    reason = f"a {event.__struct_config__.tag} event lacks the events before it"
                    self._add_to_run(ev.Gap(t=event.t, reason=reason, damage=True))
                self._latest = max(self._latest, event.t)

    def _add_other(self, event: ev.Event) -> None:
        self._latest = max(self._latest, event.t)
        if isinstance(event, ev.RankEvent):
            self._add_to_rank(event)
        elif isinstance(event, ev.ProcessEvent):
            self._add_to_attempt(event)
        else:
            self._add_to_run(event)

    def _begin_round(self, rank: Rank, started: ev.StepStarted) -> None:
        if started.members is None:
            members = rank.rounds[-1].members
        else:
            # Every rank reports the same change, and comparing is quicker than hashing.
            if (members := tuple(started.members)) != self._last_members:
                self._last_members = self._members.setdefault(members, members)
            members = self._last_members
            # Each rank's own copy of the names would take more room than all else.
            started = msgspec.structs.replace(started, members=None)
        last = rank.rounds[-1] if rank.rounds else None
        began = rank.joined.t if last is None else (last.ended or last.started).t
        rank.rounds.append(round_ := Round(rank, began, started, members))
        if started.step < started.max_step:
            rank.behind.append(round_)

    def _add_to_rank(self, event: ev.RankEvent) -> None:
        ranks = self.attempt(event.replica, event.attempt).ranks
        if isinstance(event, ev.Joined):
            rank = ranks[event.rank] = Rank(event)
            self.ranks.append(rank)
            if event.rank == 0:
                self.first_ranks[event.replica].append(rank)
            return
        if isinstance(event, ev.DiskRead):
            # It may come before the rank has joined.
            self.disk_reads.append(event)
            return
        if isinstance(event, ev.FileOperation):
            self.file_operations.append(event)
            return
        if isinstance(event, ev.Stacks) and event.rank not in ranks:
            return
        rank = ranks[event.rank]
        match event:
            case ev.Layout():
                if event.id not in self.layouts:
                    self.layouts[event.id] = PartIndex(event.parts)
            case ev.Saved():
                rank.saves.append(event)
            case ev.SaveFinished():
                rank.finished_saves.append(event)
            case ev.Began() | ev.Resumed():
                if rank.start:
                    # Whatever it did before its load was a warm-up.
                    rank.rounds.clear()
                    rank.shards.clear()
                rank.began, rank.resumed = (event, None) if isinstance(event, ev.Began) else (None, event)
            case ev.Holding():
                rank.holdings.append((rank.rounds[-1] if rank.rounds else None, event))
            case ev.Shards():
                rank.shards.append(event)
            case ev.Poisoned():
                self.poisoned.append(event.names)
            case ev.NoiseLines():
                self.noise_lines |= {
                    line: self.noise_lines.get(line, False) or early for line, early in event.lines.items()
                }
                self.choice_lines.update(event.choices)
            case ev.WaitingForPeers():
                rank.awaiting = event
            case ev.Sent():
                rank.rounds[-1].sent = event
            case ev.Received():
                rank.received[rank.rounds[-1]] = event
            case ev.Stacks():
                self.stack_dumps[event.number][1][rank] = event
            case ev.Healed():
                rank.rounds[-1].healed = event
            case ev.Metrics():
                values = {name: float(value) for name, value in event.values.items()}
                rank.rounds[-1].metrics = (rank.rounds[-1].metrics or {}) | values
                self.metric_names |= dict.fromkeys(values)
            case ev.HeldOut():
                if last := next((each for each in reversed(rank.rounds) if each.committed), None):
                    last.held_out = event
            case ev.CheckpointWritten():
                self.checkpoints.append(event)
            case ev.StrayUpdate():
                rank.stray_updates.append((event.t, rank.step))
            case ev.OptimizerTouched():
                rank.optimizer_touches.append(event)
            case ev.Ready():
                rank.ready = event
                self.handles.update(event.handles)
            case ev.SignalsHandled():
                self.handles.update(event.handles)
            case ev.Inputs():
                self.fingerprints[event.replica, event.rank] = event.fingerprint
            case ev.Crashed():
                rank.crashed = rank.crashed or event
            case ev.RankEnded():
                rank.ended = event

    def _add_to_attempt(self, event: ev.ProcessEvent) -> None:
        attempt = self.attempt(event.component, event.attempt)
        match event:
            case ev.Spawned():
                attempt.spawned.append(event)
            case ev.Listening():
                attempt.listening = event.t
            case ev.Exited():
                attempt.exits.append(event)
            case ev.FilesLeft():
                self.files_left = event

    def _add_to_run(self, event: ev.Event) -> None:
        match event:
            case ev.RunStarted():
                self.started = event
            case ev.HostReady():
                self.hosts.append(event)
            case ev.HostWanted():
                self.host_waits[event.component].append((event.t, math.inf))
            case ev.HostGranted():
                waits = self.host_waits[event.component]
                waits[:] = [(since, min(until, event.t)) for since, until in waits]
            case ev.Noticed() if event.acted:
                self.attempt(event.component, event.attempt).noticed = event
            case ev.Escalated():
                self.escalations.append(event)
            case ev.Reattached():
                self.reattached.append(event)
            case ev.ClockStarted():
                self.clock = event.t
            case ev.FaultDue():
                self.due.setdefault(event.occurrence, event.t)
            case ev.FaultFired():
                self.injections[event.injection] = InjectionRecord(
                    self.plan.fault_of(event.occurrence), event, self.plan.job.terms.replica
                )
            case ev.RestartedWhenFinished():
                self.restarted_when_finished = event
                self.files_when_finished = self.files_left.files if self.files_left else {}
            case ev.SignalSent() if event.is_handled:
                injection = self.injections[event.injection]
                injection.signalled = injection.signalled or event
            case ev.FaultLanded():
                self.injections[event.injection].landed = event
            case ev.FaultEnded():
                # The run's end undoes every fault, which gives the victim no chance to recover.
                if self.ending is None or event.t <= self.ending.t:
                    self.injections[event.injection].ended = event
            case ev.FaultMissed():
                self.injections[event.injection].missed = event
            case ev.StacksWanted():
                self.stack_dumps[event.number] = event, {}
            case ev.ServiceFound():
                self.service_settings = event.settings
            case ev.Warned():
                self._note(self.warnings, event.text)
            case ev.Gap():
                self._note(self.gaps, event.reason)
                self.damage = self.damage or event.reason * event.damage
            case ev.Ending():
                self.ending = event
            case ev.RunEnded():
                self.closed = event

    @staticmethod
    def _note(notes: list[str], text: str) -> None:
        if text not in notes and len(notes) < 50:
            notes.append(text)
