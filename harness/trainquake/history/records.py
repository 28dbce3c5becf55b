"""Sorts events, as they arrive, into ranks, rounds and hits.

Events from one process arrive in order; those of different hosts need not.
The runner steers by these records, and the checks judge by the same ones.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec

from trainquake.history import events as ev
from trainquake.history.layouts import Layout
from trainquake.history.subjects import Hit, Incarnation, Rank, Round
from trainquake.scenario.plan import Plan

#: All of a digest but who sent it, and when.
_content = operator.attrgetter(*set(ev.Digest.__struct_fields__) - set(ev.RankEvent.__struct_fields__))


def _committed(rounds: list[Round], step: int) -> Round:
    """The latest that committed that step, or else the last."""
    for attempt in reversed(rounds):
        if attempt.committed and attempt.step == step:
            return attempt
    return rounds[-1]


class Records:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        #: By replica, incarnation and rank. Three lookups are quicker than making one key.
        self._live: dict[int, dict[int, dict[int, Rank]]] = {}
        #: One tuple for each list of members, so that its identity can stand for it.
        self._members: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._last_members: tuple[str, ...] = ()
        #: The latest digest of each rank number. Replicas that agree share that one event.
        self._digests: dict[int, ev.Digest] = {}
        self._numbers: dict[int, int] = {}
        self.started: ev.RunStarted | None = None
        self.hosts: list[ev.HostReady] = []
        #: For each replica, from when until when it was waiting for the backend to give it a host.
        self.host_waits: dict[int, list[tuple[float, float]]] = defaultdict(list)
        self.reattached: list[ev.Reattached] = []
        self.escalations: list[ev.Escalated] = []
        self.disk_reads: list[ev.DiskRead] = []
        self.checkpoints: list[ev.CheckpointWritten] = []
        self.incarnations: dict[int, dict[int, Incarnation]] = defaultdict(dict)
        self.ranks: list[Rank] = []
        #: Rank 0 of each replica, through all its lives. It stands for the replica.
        self.leaders: dict[int, list[Rank]] = defaultdict(list)
        self.layouts: dict[int, Layout] = {}
        self.hits: dict[int, Hit] = {}
        self.due: dict[int, float] = {}
        self.clock: float | None = None
        self.fingerprints: dict[tuple[int, int], str] = {}
        self.warnings: list[str] = []
        self.gaps: list[str] = []
        #: The first sign that lines of the history are garbled or gone.
        self.damage = ""
        self.ending: ev.Ending | None = None
        self.closed = False
        self._latest = 0.0

    @property
    def latest(self) -> float:
        """The time of the latest event. Of a round, only its quorum and its vote count."""
        rounds = (each for rank in self.ranks for each in rank.rounds[-2:])
        return max([self._latest, *((each.vote or each.quorum).t for each in rounds)])

    def incarnation(self, replica: int, number: int) -> Incarnation:
        known = self.incarnations[replica]
        if number not in known:
            known[number] = Incarnation(replica, number)
            self._live.setdefault(replica, {})[number] = known[number].ranks
        return known[number]

    def current(self, replica: int) -> Incarnation:
        return self.incarnation(replica, max(self.incarnations[replica], default=0))

    def queued(self, replica: int, start: float, end: float) -> float:
        """How much of that time the replica was waiting for a host."""
        return sum(max(0.0, min(end, until) - max(start, since)) for since, until in self.host_waits[replica])

    def add(self, event: ev.Event) -> None:
        self.add_all((event,))

    def add_all(self, events: Iterable[Any]) -> None:
        """The four events of an ordinary round are handled in line: a large run has millions."""
        live, digests, shared, rates = self._live, self._digests, self._numbers.setdefault, None
        quorum, contribution, vote, digest = ev.Quorum, ev.Contribution, ev.Vote, ev.Digest
        for event in events:
            kind = type(event)
            try:
                if kind is contribution:
                    live[event.replica][event.incarnation][event.rank].rounds[-1].contribution = event
                elif kind is vote:
                    attempt = live[event.replica][event.incarnation][event.rank].rounds[-1]
                    attempt.vote, attempt.committed = event, event.committed
                    # Equal values share one copy, here and below, to save memory.
                    event.rates = rates = rates if event.rates == rates else event.rates
                    event.step = shared(event.step, event.step)
                elif kind is quorum:
                    event.quorum_id = shared(event.quorum_id, event.quorum_id)
                    event.step = shared(event.step, event.step)
                    event.max_step = shared(event.max_step, event.max_step)
                    self._begin_round(live[event.replica][event.incarnation][event.rank], event)
                elif kind is digest:
                    rounds = live[event.replica][event.incarnation][event.rank].rounds
                    if (known := digests.get(event.rank)) and _content(known) == _content(event):
                        event = known
                    digests[event.rank] = event
                    (rounds[-1] if event.step is None else _committed(rounds, event.step)).digest = event
                else:
                    self._add_other(event)
            except LookupError:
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
            self._add_to_incarnation(event)
        else:
            self._add_to_run(event)

    def _begin_round(self, rank: Rank, quorum: ev.Quorum) -> None:
        if quorum.members is None:
            members = rank.rounds[-1].members
        else:
            # Every rank reports the same change, and comparing is quicker than hashing.
            if (members := tuple(quorum.members)) != self._last_members:
                self._last_members = self._members.setdefault(members, members)
            members = self._last_members
            # Each rank's own copy of the names would take more room than all else.
            quorum = msgspec.structs.replace(quorum, members=None)
        last = rank.rounds[-1] if rank.rounds else None
        began = rank.joined.t if last is None else (last.vote or last.quorum).t
        rank.rounds.append(attempt := Round(rank, began, quorum, members))
        if quorum.step < quorum.max_step:
            rank.behind.append(attempt)

    def _add_to_rank(self, event: ev.RankEvent) -> None:
        ranks = self.incarnation(event.replica, event.incarnation).ranks
        if isinstance(event, ev.Joined):
            rank = ranks[event.rank] = Rank(event)
            self.ranks.append(rank)
            if event.rank == 0:
                self.leaders[event.replica].append(rank)
            return
        if isinstance(event, ev.DiskRead):
            # It may come before the rank has a Manager.
            self.disk_reads.append(event)
            return
        rank = ranks[event.rank]
        match event:
            case ev.Layout():
                if event.id not in self.layouts:
                    self.layouts[event.id] = Layout(event.parts)
            case ev.Saved():
                rank.saves.append(event)
            case ev.Resumed():
                rank.resumed = event
            case ev.AwaitingQuorum():
                rank.awaiting = event
            case ev.Sent():
                rank.rounds[-1].sent = event
            case ev.Healed():
                rank.rounds[-1].healed = event
            case ev.HeldOut():
                if last := next((each for each in reversed(rank.rounds) if each.committed), None):
                    last.held_out = event
            case ev.CheckpointWritten():
                self.checkpoints.append(event)
            case ev.StrayUpdate():
                rank.stray_updates.append((event.t, rank.step))
            case ev.Ready():
                rank.ready = event
            case ev.Inputs():
                self.fingerprints[event.replica, event.rank] = event.fingerprint
            case ev.Crashed():
                rank.crashed = rank.crashed or event
            case ev.RankEnded():
                rank.ended = event

    def _add_to_incarnation(self, event: ev.ProcessEvent) -> None:
        incarnation = self.incarnation(event.replica, event.incarnation)
        match event:
            case ev.Spawned():
                incarnation.spawned.append(event)
            case ev.Listening():
                incarnation.listening = event.t
            case ev.Exited():
                incarnation.exits.append(event)

    def _add_to_run(self, event: ev.Event) -> None:
        match event:
            case ev.RunStarted():
                self.started = event
            case ev.HostReady():
                self.hosts.append(event)
            case ev.HostWanted():
                self.host_waits[event.replica].append((event.t, math.inf))
            case ev.HostGranted():
                waits = self.host_waits[event.replica]
                waits[-1] = waits[-1][0], event.t
            case ev.Noticed() if event.acted:
                self.incarnation(event.replica, event.incarnation).noticed = event
            case ev.Escalated():
                self.escalations.append(event)
            case ev.Reattached():
                self.reattached.append(event)
            case ev.ClockStarted():
                self.clock = event.t
            case ev.FaultDue():
                self.due.setdefault(event.occurrence, event.t)
            case ev.FaultFired():
                self.hits[event.hit] = Hit(self.plan.fault_of(event.occurrence), event)
            case ev.FaultLanded():
                self.hits[event.hit].landed = event
            case ev.FaultEnded():
                # The run's end undoes every fault, which gives the victim no chance to recover.
                if self.ending is None or event.t <= self.ending.t:
                    self.hits[event.hit].ended = event
            case ev.FaultMissed():
                self.hits[event.hit].missed = event
            case ev.Warned():
                self._note(self.warnings, event.text)
            case ev.Gap():
                self._note(self.gaps, event.reason)
                self.damage = self.damage or event.reason * event.damage
            case ev.Ending():
                self.ending = event
            case ev.RunEnded():
                self.closed = True

    @staticmethod
    def _note(notes: list[str], text: str) -> None:
        if text not in notes and len(notes) < 50:
            notes.append(text)
