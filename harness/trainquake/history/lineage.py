"""The lineage of the weights: which commit grew from which, and which of them survived."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from operator import attrgetter

from trainquake.history.model import Commit, Rank, Round, RoundKey
from trainquake.history.records import Records

#: One copy of each set of replicas, for all commits.
_Known = dict[frozenset[int], frozenset[int]]


def _commit_of(key: RoundKey, rounds: list[Round], known: _Known) -> Commit | None:
    """In one pass, since a large run's rounds are far more than the CPU's cache holds."""
    first, fewest = math.inf, sys.maxsize
    committers, contributors = [], []
    held_out: dict[int, list[float]] = defaultdict(list)
    sums: dict[int, float] = {}
    counts: dict[int, int] = {}
    for round_ in rounds:
        ended, sent = round_.ended, round_.contribution
        if ended and round_.committed:
            committers.append(ended.replica)
            if ended.t < first:
                first = ended.t
            if ended.participants < fewest:
                fewest = ended.participants
        if held := round_.held_out:
            held_out[held.replica].append((held.loss or 0.0) if held.finite else math.nan)
        if sent and sent.counts and round_.started.peer is None:
            contributors.append(replica := sent.replica)
            # A rank that died before its commit has still reported with its contribution.
            told = ended if ended and (ended.loss is not None or not ended.finite) else sent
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
            for round_ in rank.rounds:
                started, ended = round_.started, round_.ended
                step = ended.step if ended and round_.committed else started.max_step + 1
                group = groups[started.group_id, id(round_.members), step]
                # A restarted service can give an aborted round's key again. The later round is the one.
                if group and group[-1].rank is rank:
                    displaced.append(group.pop())
                group.append(round_)
                if round_.healed is not None and started.max_step > 0 and round_.healed.t <= end:
                    healed.append(round_)
        self.rounds = {group[0].key: group for group in groups.values()}
        known: _Known = {}
        commits = (_commit_of(key, rounds, known) for key, rounds in self.rounds.items())
        self.commits = sorted(
            (each for each in commits if each and each.t <= end), key=lambda commit: commit.t
        )
        for commit in self.commits:
            for round_ in commit.rounds:
                round_.commit = commit
        self.by_key = {commit.key: commit for commit in self.commits}
        # A job that rolls itself back within one group commits the same key twice.
        for round_ in displaced:
            round_.commit = self.by_key.get(round_.key)
        #: The time and the step of each round that came to an end and that nobody committed.
        self.aborted = sorted(
            (min(ends), key[2])
            for key, rounds in self.rounds.items()
            if key not in self.by_key
            and (ends := [each.ended.t for each in rounds if each.ended and not each.committed])
        )
        self.aborted_steps = [step for _, step in self.aborted]
        #: Rounds in which a rank that had fallen behind took a peer's state. At step 0 nobody is behind.
        self.heals = healed
        #: Rounds whose whole group was behind a step that their own rank had committed, with that step.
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

    def peer_round(self, round_: Round) -> Round | None:
        """The round of the peer whose state this one took."""
        wanted = round_.started.peer, round_.rank.joined.rank
        key = round_.started.group_id, round_.members, round_.started.max_step + 1
        rounds = self.rounds.get(key, [])
        return next((r for r in rounds if (r.rank.joined.replica_id, r.rank.joined.rank) == wanted), None)

    def _link(self, records: Records) -> None:
        # What a replica holds, by its replica id. Its ranks commit as one, so any of them speaks for it.
        holds: dict[str, Commit | None] = {}
        came_with: dict[tuple[int, int, int], dict[str, Commit | None]] = defaultdict(dict)
        latest_at_step: dict[int, Commit] = {}
        # Another rank may already have spoken for a replica that went back, so each remembers for itself.
        reached: dict[Rank, Commit | None] = {}
        every_round = [round_ for rank in records.ranks for round_ in rank.rounds]
        every_round.sort(key=attrgetter("started.t"))
        for round_ in every_round:
            rank, started, commit = round_.rank, round_.started, round_.commit
            name, step = rank.joined.replica_id, commit.key[2] if commit else round_.step
            held = holds.setdefault(name, None)
            brought = came_with[started.group_id, id(round_.members), step]
            before = brought.setdefault(name, held)
            if held and held.key[2] > step and started.rank == 0:
                before = held
            if (own := reached.get(rank)) and own.key[2] > started.step:
                before, reached[rank] = own, None
            if before is not None and before.key[2] > started.step:
                # The trainer has loaded an earlier state by itself.
                if before.step > started.max_step and started.t <= self._end:
                    self.rollbacks.append((round_, before.step))
                before = holds[name] = brought[name] = latest_at_step.get(started.step)
            if round_.healed and started.peer is not None:
                before = holds[name] = brought.get(started.peer, holds.get(started.peer))
            if commit is None or not round_.committed:
                continue
            if before is None:
                commit.fresh.append(rank)
                # It may have loaded a checkpoint from disk.
                before = latest_at_step.get(step - 1)
            if before is not None and before is not commit and before not in commit.parents:
                commit.parents.append(before)
            holds[name] = latest_at_step[step] = reached[rank] = commit
