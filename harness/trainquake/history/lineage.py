"""The lineage of the weights: which commit grew from which, and which of them survived."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from operator import attrgetter

from trainquake.history.records import Records
from trainquake.history.subjects import Rank, Round, RoundKey

#: One copy of each set of replicas, for all commits.
_Known = dict[frozenset[int], frozenset[int]]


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
    committers: frozenset[int] = frozenset()
    contributors: frozenset[int] = frozenset()
    #: As torchft counted them.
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


def _commit_of(key: RoundKey, rounds: list[Round], known: _Known) -> Commit | None:
    """In one pass, since a large run's rounds are far more than the CPU's cache holds."""
    first, fewest = math.inf, sys.maxsize
    committers, contributors = [], []
    held_out: dict[int, list[float]] = defaultdict(list)
    sums: dict[int, float] = {}
    counts: dict[int, int] = {}
    for attempt in rounds:
        vote, sent = attempt.vote, attempt.contribution
        if vote and attempt.committed:
            committers.append(vote.replica)
            if vote.t < first:
                first = vote.t
            if vote.participants < fewest:
                fewest = vote.participants
        if held := attempt.held_out:
            held_out[held.replica].append((held.loss or 0.0) if held.finite else math.nan)
        if sent and sent.counts and attempt.quorum.donor is None:
            contributors.append(replica := sent.replica)
            # A rank that died before its vote has still reported with its contribution.
            told = vote if vote and (vote.loss is not None or not vote.finite) else sent
            if (loss := told.loss if told.finite else math.nan) is not None:
                sums[replica], counts[replica] = sums.get(replica, 0.0) + loss, counts.get(replica, 0) + 1
    if not committers:
        return None
    return Commit(
        key,
        rounds,
        first,
        committers=known.setdefault(replicas := frozenset(committers), replicas),
        contributors=known.setdefault(replicas := frozenset(contributors), replicas),
        participants=fewest,
        # Not `fsum`, which raises an error for a loss that has grown to overflow.
        loss=sum(sorted(sums.values())) / sum(counts.values()) if sums else None,
        losses={replica: total / counts[replica] for replica, total in sums.items()},
        held_out=_mean([loss for own in held_out.values() for loss in own]) if held_out else None,
        held_outs={replica: _mean(own) for replica, own in held_out.items()},
    )


def _mean(losses: list[float]) -> float:
    return sum(sorted(losses)) / len(losses)


class Lineage:
    def __init__(self, records: Records, end: float) -> None:
        self._end = end
        # By the identity of the members, which is far quicker to hash.
        groups: dict[tuple[int, int, int], list[Round]] = defaultdict(list)
        displaced, healed = [], []
        for rank in records.ranks:
            for attempt in rank.rounds:
                quorum, vote = attempt.quorum, attempt.vote
                step = vote.step if vote and attempt.committed else quorum.max_step + 1
                group = groups[quorum.quorum_id, id(attempt.members), step]
                # A restarted lighthouse can give a refused round's key again. The later round is the one.
                if group and group[-1].rank is rank:
                    displaced.append(group.pop())
                group.append(attempt)
                if attempt.healed is not None and quorum.max_step > 0 and attempt.healed.t <= end:
                    healed.append(attempt)
        self.rounds = {group[0].key: group for group in groups.values()}
        known: _Known = {}
        commits = (_commit_of(key, rounds, known) for key, rounds in self.rounds.items())
        self.commits = sorted(
            (each for each in commits if each and each.t <= end), key=lambda commit: commit.t
        )
        for commit in self.commits:
            for attempt in commit.rounds:
                attempt.commit = commit
        self.by_key = {commit.key: commit for commit in self.commits}
        # A job that rolls itself back within one quorum commits the same key twice.
        for attempt in displaced:
            attempt.commit = self.by_key.get(attempt.key)
        #: The time and the step of each round that was voted on and that nobody committed.
        self.refused = sorted(
            (min(votes), key[2])
            for key, rounds in self.rounds.items()
            if key not in self.by_key
            and (votes := [each.vote.t for each in rounds if each.vote and not each.committed])
        )
        self.refused_steps = [step for _, step in self.refused]
        #: Rounds in which a rank that had fallen behind took a peer's state. At step 0 nobody is behind.
        self.heals = healed
        #: Rounds whose whole quorum was behind a step that their own rank had committed, with that step.
        self.rollbacks: list[tuple[Round, int]] = []
        self._link(records)
        #: The ancestors of the last commit, oldest first.
        self.surviving: list[Commit] = []
        last = self.commits[-1] if self.commits else None
        while last is not None and not last.survived:
            last.survived = True
            self.surviving.append(last)
            last = last.parents[0] if last.parents else None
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
        came_with: dict[tuple[int, int, int], dict[str, Commit | None]] = defaultdict(dict)
        latest_at_step: dict[int, Commit] = {}
        # Another rank may already have spoken for a replica that went back, so each remembers for itself.
        reached: dict[Rank, Commit | None] = {}
        attempts = [attempt for rank in records.ranks for attempt in rank.rounds]
        attempts.sort(key=attrgetter("quorum.t"))
        for attempt in attempts:
            rank, quorum, commit = attempt.rank, attempt.quorum, attempt.commit
            name, step = rank.joined.replica_id, commit.key[2] if commit else attempt.step
            held = holds.setdefault(name, None)
            brought = came_with[quorum.quorum_id, id(attempt.members), step]
            before = brought.setdefault(name, held)
            if held and held.key[2] > step and quorum.rank == 0:
                before = held
            if (own := reached.get(rank)) and own.key[2] > quorum.step:
                before, reached[rank] = own, None
            if before is not None and before.key[2] > quorum.step:
                # The trainer has loaded an earlier state by itself.
                if before.step > quorum.max_step and quorum.t <= self._end:
                    self.rollbacks.append((attempt, before.step))
                before = holds[name] = brought[name] = latest_at_step.get(quorum.step)
            if attempt.healed and quorum.donor is not None:
                before = holds[name] = brought.get(quorum.donor, holds.get(quorum.donor))
            if commit is None or not attempt.committed:
                continue
            if before is None:
                commit.fresh.append(rank)
                # It may have loaded a checkpoint from disk.
                before = latest_at_step.get(step - 1)
            if before is not None and before is not commit and before not in commit.parents:
                commit.parents.append(before)
            holds[name] = latest_at_step[step] = reached[rank] = commit
