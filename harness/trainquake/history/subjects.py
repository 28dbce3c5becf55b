"""What a history is about: ranks and their rounds, incarnations, and hits."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import msgspec

from trainquake.history import events as ev
from trainquake.scenario.faults import Fault
from trainquake.wire import LIGHTHOUSE

if TYPE_CHECKING:
    from trainquake.history.lineage import Commit
    from trainquake.scenario.plan import Plan

#: Names a round across replicas. Steps and quorum ids repeat, but never with the same members and a commit.
RoundKey = tuple[int, tuple[str, ...], int]


class Round(msgspec.Struct, eq=False):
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
    #: It may be that of another replica, if they are equal.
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
    #: The rounds that it entered with fewer steps than a peer.
    behind: list[Round] = field(default_factory=list)
    stray_updates: list[tuple[float, int]] = field(default_factory=list)
    saves: list[ev.Saved] = field(default_factory=list)
    resumed: ev.Resumed | None = None
    awaiting: ev.AwaitingQuorum | None = None
    crashed: ev.Crashed | None = None
    ended: ev.RankEnded | None = None

    @property
    def replica(self) -> int:
        return self.joined.replica

    @property
    def label(self) -> str:
        return f"replica {self.replica}" + (f" rank {self.joined.rank}" if self.joined.ranks > 1 else "")

    def is_left_waiting(self, plan: Plan) -> bool:
        """Whether it has waited for a quorum for longer than the lighthouse waits for the absent."""
        waiting = self.awaiting
        if waiting is None or (self.rounds and self.rounds[-1].quorum.t > waiting.t - waiting.seconds):
            return False
        return waiting.seconds > plan.timeout("heartbeat") + plan.timeout("join") + 1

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
