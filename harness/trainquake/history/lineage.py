"""The lineage of the weights: which commit grew from which, and which of them survived."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from trainquake.history.events import LossEvent
from trainquake.history.records import Rank, Records, Round, RoundKey


@dataclass(eq=False, slots=True)
class Commit:
    """A step that at least one replica committed, in one quorum."""

    key: RoundKey
    #: The round of each rank in that quorum, whatever it then voted.
    rounds: list[Round]
    #: The first vote to commit.
    t: float
    #: The commits whose weights its replicas came in with. More than one means that a fork was merged.
    parents: list[Commit] = field(default_factory=list)
    #: Committers that came in with no committed weights from this run.
    fresh: list[Rank] = field(default_factory=list)
    survived: bool = False

    @property
    def step(self) -> int:
        return self.key[2]

    @property
    def members(self) -> tuple[str, ...]:
        return self.key[1]

    @property
    def committers(self) -> set[int]:
        return {each.rank.replica for each in self.rounds if each.committed}

    @property
    def contributors(self) -> set[int]:
        return {each.rank.replica for each in self.rounds if each.own_gradient}

    @property
    def participants(self) -> int:
        """As torchft counted them."""
        return min(each.vote.participants for each in self.rounds if each.vote and each.vote.committed)

    @property
    def loss(self) -> float | None:
        """The mean over its contributors."""
        return _mean([_loss_event(each) for each in self.rounds if each.own_gradient])

    @property
    def loss_by_replica(self) -> dict[int, float]:
        events: dict[int, list[LossEvent | None]] = defaultdict(list)
        for attempt in self.rounds:
            if attempt.own_gradient:
                events[attempt.rank.replica].append(_loss_event(attempt))
        return {replica: loss for replica, own in events.items() if (loss := _mean(own)) is not None}

    @property
    def held_out(self) -> float | None:
        return _mean([each.held_out for each in self.rounds])


def _loss_event(attempt: Round) -> LossEvent | None:
    # A rank that died before its vote has still reported with its contribution.
    vote = attempt.vote
    return vote if vote and (vote.loss is not None or not vote.finite) else attempt.contribution


def _mean(events: list[LossEvent | None]) -> float | None:
    if any(not event.finite for event in events if event):
        return math.nan
    losses = [event.loss for event in events if event and event.loss is not None]
    return statistics.fmean(losses) if losses else None


class Lineage:
    def __init__(self, records: Records, end: float) -> None:
        self._end = end
        self.rounds: dict[RoundKey, list[Round]] = defaultdict(list)
        for rank in records.ranks:
            # A restarted lighthouse can give a refused round's key again. The later round is the one.
            for key, attempt in {attempt.key: attempt for attempt in rank.rounds}.items():
                self.rounds[key].append(attempt)
        commits = (
            Commit(key, rounds, min(votes))
            for key, rounds in self.rounds.items()
            if (votes := [each.vote.t for each in rounds if each.vote and each.vote.committed])
        )
        self.commits = sorted((commit for commit in commits if commit.t <= end), key=lambda commit: commit.t)
        self.by_key = {commit.key: commit for commit in self.commits}
        #: The time and the step of each round that was voted on and that nobody committed.
        self.refused = sorted(
            (min(votes), key[2])
            for key, rounds in self.rounds.items()
            if key not in self.by_key
            and (votes := [each.vote.t for each in rounds if each.vote and not each.committed])
        )
        self.refused_steps = [step for _, step in self.refused]
        #: Rounds in which a rank that had fallen behind took a peer's state. At step 0 nobody is behind.
        self.heals = [
            attempt
            for rank in records.ranks
            for attempt in rank.rounds
            if attempt.healed and attempt.quorum.max_step > 0 and attempt.healed.t <= end
        ]
        #: Rounds whose whole quorum was behind a step that their own rank had committed, with that step.
        self.rollbacks: list[tuple[Round, int]] = []
        self._link(records)
        #: The ancestors of the last commit, oldest first.
        self.surviving: list[Commit] = []
        commit = self.commits[-1] if self.commits else None
        while commit is not None and not commit.survived:
            commit.survived = True
            self.surviving.append(commit)
            commit = commit.parents[0] if commit.parents else None
        self.surviving.reverse()

    def donor_round(self, attempt: Round) -> Round | None:
        """The donor's side of a healer's round."""
        wanted = attempt.quorum.donor, attempt.rank.joined.rank
        key = attempt.quorum.quorum_id, attempt.members, attempt.quorum.max_step + 1
        rounds = self.rounds.get(key, [])
        return next((r for r in rounds if (r.rank.joined.replica_id, r.rank.joined.rank) == wanted), None)

    def _link(self, records: Records) -> None:
        # What a replica holds, by its torchft id. Its ranks vote as one, so any of them speaks for it.
        holds: dict[str, Commit | None] = {}
        came_with: dict[tuple[RoundKey, str], Commit | None] = {}
        latest_at_step: dict[int, Commit] = {}
        attempts = (attempt for rank in records.ranks for attempt in rank.rounds)
        for attempt in sorted(attempts, key=lambda attempt: attempt.quorum.t):
            name, key, donor = attempt.rank.joined.replica_id, attempt.key, attempt.quorum.donor
            if attempt.rank.rounds[0] is attempt:
                holds.setdefault(name, None)
            before = came_with.setdefault((key, name), holds[name])
            if attempt.rank.joined.rank == 0 and (held := holds[name]) and held.step > attempt.step:
                before = held
            if before is not None and before.step > attempt.quorum.step:
                # The trainer has loaded an earlier state by itself.
                if before.step > attempt.quorum.max_step and attempt.quorum.t <= self._end:
                    self.rollbacks.append((attempt, before.step))
                before = holds[name] = came_with[key, name] = latest_at_step.get(attempt.quorum.step)
            if attempt.healed and donor is not None:
                before = holds[name] = came_with.get((key, donor), holds.get(donor))
            commit = self.by_key.get(key)
            if commit is None or not attempt.committed:
                continue
            if before is None:
                commit.fresh.append(attempt.rank)
                # It may have loaded a checkpoint from disk.
                before = latest_at_step.get(commit.step - 1)
            if before is not None and before is not commit and before not in commit.parents:
                commit.parents.append(before)
            holds[name] = latest_at_step[commit.step] = commit
