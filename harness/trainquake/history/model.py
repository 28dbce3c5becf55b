"""What a history is about: ranks and their rounds, commits, attempts and injections."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import msgspec

from trainquake.history import events as ev
from trainquake.host.protocol import Component, is_service
from trainquake.scenario.faults import Fault
from trainquake.scenario.plan import Plan

#: Names a round across replicas. Steps and group ids repeat, but never with the same members and a commit.
RoundKey = tuple[int, tuple[str, ...], int]


class Round(msgspec.Struct, eq=False):
    """One rank's try at one step."""

    rank: Rank
    #: When its work began: at the rank's previous step's end.
    work_began: float
    started: ev.StepStarted
    members: tuple[str, ...]
    sent: ev.Sent | None = None
    healed: ev.Healed | None = None
    contribution: ev.Contribution | None = None
    ended: ev.StepEnded | None = None
    #: It may be that of another replica, if they are equal.
    digest: ev.Digest | None = None
    gradients: ev.Gradients | None = None
    held_out: ev.HeldOut | None = None
    metrics: dict[str, float] | None = None
    committed: bool = False
    #: What its group committed, even if this rank aborted. The lineage fills it in.
    commit: Commit | None = None

    @property
    def step(self) -> int:
        return self.ended.step if self.ended and self.committed else self.started.max_step + 1

    @property
    def key(self) -> RoundKey:
        return self.started.group_id, self.members, self.step

    @property
    def own_gradient(self) -> bool:
        """A healer sends zeros, or else its peer's update."""
        return self.contribution is not None and self.contribution.counts and self.started.peer is None


@dataclass(eq=False, slots=True)
class Commit:
    """A step that at least one replica committed, in one group."""

    key: RoundKey
    #: The round of each rank in that group, even of one that aborted it.
    rounds: list[Round]
    #: When the first of them committed.
    t: float
    #: The commits whose weights its replicas came in with. More than one means that a fork was merged.
    parents: list[Commit] = field(default_factory=list)
    #: Committers that came in with no committed weights from this run.
    fresh: list[Rank] = field(default_factory=list)
    survived: bool = False
    committers: frozenset[int] = frozenset()
    contributors: frozenset[int] = frozenset()
    #: As the job counted them.
    participants: int = 0
    #: The mean loss over its contributors' ranks, and each contributor's own.
    loss: float | None = None
    losses: dict[int, float] = field(default_factory=dict)
    held_out: float | None = None
    held_outs: dict[int, float] = field(default_factory=dict)

    @property
    def step(self) -> int:
        return self.key[2]

    @property
    def members(self) -> tuple[str, ...]:
        return self.key[1]


@dataclass(eq=False, slots=True)
class Rank:
    """One rank from its joining to its end."""

    joined: ev.Joined
    ready: ev.Ready | None = None
    rounds: list[Round] = field(default_factory=list)
    #: The rounds that it entered with fewer steps than a peer.
    behind: list[Round] = field(default_factory=list)
    stray_updates: list[tuple[float, int]] = field(default_factory=list)
    optimizer_touches: list[ev.OptimizerTouched] = field(default_factory=list)
    saves: list[ev.Saved] = field(default_factory=list)
    finished_saves: list[ev.SaveFinished] = field(default_factory=list)
    began: ev.Began | None = None
    resumed: ev.Resumed | None = None
    #: Each with the round that it came in, if any.
    holdings: list[tuple[Round | None, ev.Holding]] = field(default_factory=list)
    shards: list[ev.Shards] = field(default_factory=list)
    awaiting: ev.WaitingForPeers | None = None
    #: By its round. Few rounds have one, and there are millions of rounds.
    received: dict[Round, ev.Received] = field(default_factory=dict)
    crashed: ev.Crashed | None = None
    ended: ev.RankEnded | None = None

    @property
    def replica(self) -> int:
        return self.joined.replica

    @property
    def start(self) -> str:
        """In a job that is one group, what ranks that started together have in common. Otherwise empty."""
        return "" if self.joined.global_rank is None else self.joined.replica_id.partition("/")[2]

    @property
    def label(self) -> str:
        if self.joined.global_rank is not None:
            return f"rank {self.joined.global_rank}"
        return f"replica {self.replica}" + (f" rank {self.joined.rank}" if self.joined.ranks > 1 else "")

    def is_left_waiting(self, plan: Plan) -> bool:
        """Whether it has waited for its peers for longer than it takes to drop an absent one."""
        waiting = self.awaiting
        if waiting is None or (self.rounds and self.rounds[-1].started.t > waiting.t - waiting.seconds):
            return False
        return waiting.seconds > plan.timeout("heartbeat") + plan.timeout("join") + 1

    @property
    def running(self) -> bool:
        return self.ended is None and self.crashed is None

    @property
    def in_step_at(self) -> float:
        """When it last committed a step for which it did not have to heal; or else when it joined."""
        kept_up = (each for each in reversed(self.rounds) if each.committed and each.started.peer is None)
        return next((each.ended.t for each in kept_up if each.ended), self.joined.t)

    @property
    def step(self) -> int:
        """The step that it is working on."""
        return self.rounds[-1].step + self.rounds[-1].committed if self.rounds else 1


@dataclass(eq=False)
class Attempt:
    """One start of a replica or a service."""

    component: Component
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
        if self.exits or is_service(self.component):
            return not self.exits and self.listening is not None
        size = max((rank.joined.ranks for rank in self.ranks.values()), default=1)
        return sum(rank.running and rank.ready is not None for rank in self.ranks.values()) >= size


@dataclass(eq=False)
class InjectionRecord:
    """One occurrence of a fault on one victim."""

    fault: Fault
    fired: ev.FaultFired
    #: What the job's stack calls a replica.
    noun: str = "replica"
    landed: ev.FaultLanded | None = None
    ended: ev.FaultEnded | None = None
    missed: ev.FaultMissed | None = None
    #: Of a `terminate` that met a handler.
    signalled: ev.SignalSent | None = None

    @property
    def component(self) -> Component:
        return self.fired.component

    @property
    def start(self) -> float:
        return (self.landed or self.fired).t

    @property
    def end(self) -> float:
        return self.ended.t if self.ended else math.inf

    @property
    def grace_ends(self) -> float:
        """Of a `terminate` that met a handler. Any other fault gives no grace."""
        return self.signalled.t + self.fault.settings()["grace"] if self.signalled else -math.inf

    def aims_at(self, component: Component, attempt: int, born: float) -> bool:
        """Whether processes of that attempt, started at that time, are its victims."""
        if component != self.component or (self.missed is not None and self.missed.code == "gone"):
            return False
        on_host = self.fault.on_host or (self.fault.hits_writers and self.landed is not None)
        if on_host and not self.fault.fatal and self.missed is None:
            return attempt >= self.fired.attempt and born <= self.end
        return attempt == self.fired.attempt and born <= self.fired.t

    def meets(self, born: float) -> bool:
        """Whether processes that were started at that time have lived through any of it."""
        if self.missed is not None and self.missed.code == "gone":
            return False
        return born <= (self.fired.t if self.fault.fatal or not self.landed else self.end)

    @property
    def victim(self) -> str:
        if isinstance(self.component, str):
            return self.component
        if self.fault.aim.is_global_rank:
            return self.fault.target
        return f"{self.noun}:{self.component}" + (
            "" if self.fired.rank is None else f"/rank:{self.fired.rank}"
        )

    @property
    def label(self) -> str:
        return self.fault.label(self.victim)
