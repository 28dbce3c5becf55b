"""Sorts events, as they arrive, into ranks, rounds and hits.

Events from one process arrive in order; those of different hosts need not.
The runner steers by these records, and the checks judge by the same ones.
"""

from __future__ import annotations

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec

from trainquake.history import events as ev
from trainquake.scenario.faults import Fault
from trainquake.scenario.plan import Plan
from trainquake.wire import LIGHTHOUSE

if TYPE_CHECKING:
    from trainquake.history.lineage import Commit

#: Names a round across replicas. Steps and quorum ids repeat, but never with the same members and a commit.
RoundKey = tuple[int, tuple[str, ...], int]


#: After anything of note, a rank's next rounds are kept whole: the checks follow what came of it.
_KEPT_AFTER_NEWS = 7


@dataclass(eq=False, slots=True)
class Round:
    """One rank's attempt at one step."""

    rank: Rank
    #: When its work began: at the rank's previous vote.
    began: float
    quorum: ev.Quorum
    members: tuple[str, ...]
    sent: ev.Sent | None = None
    healed: ev.Healed | None = None
    contribution: ev.Contribution | None = None
    vote: ev.Vote | None = None
    digest: ev.Digest | None = None
    held_out: ev.HeldOut | None = None
    committed: bool = False
    #: What its quorum committed, whatever this rank voted. The lineage fills it in.
    commit: Commit | None = None

    @property
    def step(self) -> int:
        return self.vote.step if self.vote and self.committed else self.quorum.max_step + 1

    @property
    def key(self) -> RoundKey:
        return self.quorum.quorum_id, self.members, self.step

    @property
    def own_gradient(self) -> bool:
        """A healer sends zeros, or else its donor's update."""
        return self.contribution is not None and self.contribution.counts and self.quorum.donor is None


@dataclass(eq=False, slots=True)
class Rank:
    """One rank from the making of its Manager to its end."""

    joined: ev.Joined
    ready: ev.Ready | None = None
    rounds: list[Round] = field(default_factory=list)
    stray_updates: list[tuple[float, int]] = field(default_factory=list)
    crashed: ev.Crashed | None = None
    ended: ev.RankEnded | None = None
    #: How many rounds in a row it has committed, neither giving nor taking state.
    calm: int = 0

    @property
    def replica(self) -> int:
        return self.joined.replica

    @property
    def running(self) -> bool:
        return self.ended is None and self.crashed is None

    @property
    def in_step_at(self) -> float:
        """When it last committed a step for which it did not have to heal; or else when it joined."""
        kept_up = (each for each in reversed(self.rounds) if each.committed and each.quorum.donor is None)
        return next((each.vote.t for each in kept_up if each.vote), self.joined.t)

    @property
    def step(self) -> int:
        """The step that it is working on."""
        return self.rounds[-1].step + self.rounds[-1].committed if self.rounds else 1


@dataclass(eq=False)
class Incarnation:
    replica: int
    number: int
    spawned: list[ev.Spawned] = field(default_factory=list)
    exits: list[ev.Exited] = field(default_factory=list)
    listening: float | None = None
    #: The report on which Monarch acted.
    noticed: ev.Noticed | None = None
    #: The latest of each rank. A launcher such as torchrun may restart them by itself.
    ranks: dict[int, Rank] = field(default_factory=dict)

    @property
    def up(self) -> bool:
        if self.noticed:
            return False
        if self.exits or self.replica == LIGHTHOUSE:
            return not self.exits and self.listening is not None
        size = max((rank.joined.ranks for rank in self.ranks.values()), default=1)
        return sum(rank.running and rank.ready is not None for rank in self.ranks.values()) >= size


@dataclass(eq=False)
class Hit:
    """One occurrence of a fault on one victim."""

    fault: Fault
    fired: ev.FaultFired
    landed: ev.FaultLanded | None = None
    ended: ev.FaultEnded | None = None
    missed: ev.FaultMissed | None = None

    @property
    def replica(self) -> int:
        return self.fired.replica

    @property
    def start(self) -> float:
        return (self.landed or self.fired).t

    @property
    def end(self) -> float:
        return self.ended.t if self.ended else math.inf

    def aims_at(self, replica: int, incarnation: int, born: float) -> bool:
        """Whether processes of that incarnation, started at that time, are its victims."""
        if replica != self.replica or (self.missed is not None and self.missed.gone):
            return False
        if self.fault.on_host and not self.fault.fatal and self.missed is None:
            return incarnation >= self.fired.incarnation and born <= self.end
        return incarnation == self.fired.incarnation and born <= self.fired.t

    @property
    def victim(self) -> str:
        if self.replica == LIGHTHOUSE:
            return "lighthouse"
        return f"replica:{self.replica}" + ("" if self.fired.rank is None else f"/rank:{self.fired.rank}")

    @property
    def label(self) -> str:
        return self.fault.label(self.victim)


class Uneventful:
    """What is kept of a step's uneventful rounds on ranks other than 0: most of a large history."""

    __slots__ = ("counts", "losses", "states")

    def __init__(self, replicas: int) -> None:
        #: For each rank, the state of the one round that is kept whole. The rounds that are not all had it.
        self.states: dict[int, ev.State | None] = {}
        #: For each replica, the sum of those rounds' losses, and their number.
        self.losses = array("d", bytes(8 * replicas))
        self.counts = array("H", bytes(2 * replicas))


class Records:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.uneventful: dict[tuple[int, int, int], Uneventful] = {}
        self._live: dict[tuple[int, int, int], Rank] = {}
        #: One tuple for each list of members, so that its identity can stand for it.
        self._members: dict[tuple[str, ...], tuple[str, ...]] = {}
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
        self.hits: dict[int, Hit] = {}
        self.due: dict[int, float] = {}
        self.clock: float | None = None
        self.fingerprints: dict[tuple[int, int], str] = {}
        self.warnings: list[str] = []
        self.gaps: list[str] = []
        self.ending: ev.Ending | None = None
        self.closed = False
        self.latest = 0.0

    def incarnation(self, replica: int, number: int) -> Incarnation:
        known = self.incarnations[replica]
        if number not in known:
            known[number] = Incarnation(replica, number)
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
        live, latest = self._live, self.latest
        quorum, contribution, vote, digest = ev.Quorum, ev.Contribution, ev.Vote, ev.Digest
        for event in events:
            kind = type(event)
            try:
                if kind is contribution:
                    live[event.replica, event.incarnation, event.rank].rounds[-1].contribution = event
                    continue
                if kind is vote:
                    attempt = live[event.replica, event.incarnation, event.rank].rounds[-1]
                    attempt.vote, attempt.committed = event, event.committed
                elif kind is digest and event.step is None:
                    live[event.replica, event.incarnation, event.rank].rounds[-1].digest = event
                    continue
                elif kind is quorum:
                    self._begin_round(live[event.replica, event.incarnation, event.rank], event)
                elif isinstance(event, ev.RankEvent):
                    self._add_to_rank(event)
                elif isinstance(event, ev.ProcessEvent):
                    self._add_to_incarnation(event)
                else:
                    self._add_to_run(event)
            except LookupError:
                self._note(self.gaps, f"a {event.__struct_config__.tag} event lacks the events before it")
            if event.t > latest:
                latest = event.t
        self.latest = latest

    def _begin_round(self, rank: Rank, quorum: ev.Quorum) -> None:
        rounds = rank.rounds
        if quorum.members is None:
            members = rounds[-1].members
        else:
            members = self._members.setdefault(tuple(quorum.members), tuple(quorum.members))
            # Each rank's own copy of the names would take more room than all else.
            quorum = msgspec.structs.replace(quorum, members=None)
        if not rounds:
            rounds.append(Round(rank, rank.joined.t, quorum, members))
            return
        last = rounds[-1]
        rounds.append(Round(rank, (last.vote or last.quorum).t, quorum, members))
        if not quorum.rank:
            return
        if not last.committed or last.sent or quorum.donor:
            rank.calm = 0
        elif (calm := rank.calm) < _KEPT_AFTER_NEWS:
            rank.calm = calm + 1
        # The one before last, since a digest from a device comes a round late.
        elif self._sums_up(rounds[-3]):
            del rounds[-3]

    def _sums_up(self, attempt: Round) -> bool:
        """Enter the round among the uneventful, if nothing that a check could ask for is lost by that."""
        vote, sent, digest = attempt.vote, attempt.contribution, attempt.digest
        if (
            not (vote and sent and digest)
            or sent.samples
            or vote.loss is None
            or not sent.counts
            or attempt.held_out
        ):
            return False
        key = attempt.quorum.quorum_id, id(attempt.members), vote.step
        if (step := self.uneventful.get(key)) is None:
            step = self.uneventful[key] = Uneventful(self.plan.job.replicas)
        if vote.rank not in step.states:
            step.states[vote.rank] = digest.state
            return False
        if step.states[vote.rank] != digest.state or not (digest.state or digest.sampled_out):
            return False
        step.losses[vote.replica] += vote.loss
        step.counts[vote.replica] += 1
        return True

    def _add_to_rank(self, event: ev.RankEvent) -> None:
        ranks = self.incarnation(event.replica, event.incarnation).ranks
        if isinstance(event, ev.Joined):
            rank = ranks[event.rank] = self._live[event.replica, event.incarnation, event.rank] = Rank(event)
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
            case ev.Digest():
                recent = (
                    each for each in reversed(rank.rounds) if each.committed and each.step == event.step
                )
                next(recent, rank.rounds[-1]).digest = event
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
            case ev.Ending():
                self.ending = event
            case ev.RunEnded():
                self.closed = True

    @staticmethod
    def _note(notes: list[str], text: str) -> None:
        if text not in notes and len(notes) < 50:
            notes.append(text)
