"""Learns from a run's own commits how each part and variable behaves: what moves, and who holds it alike."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable

from trainquake.history.layouts import name_of
from trainquake.history.model import Commit, Rank
from trainquake.history.timeline import Timeline
from trainquake.judge import wording
from trainquake.judge.state.comparison import HeldState

#: Of the commits before the first fault, this many at either end are learnt from.
_COMMITS = 40


class Habits:
    def __init__(self, run: Timeline) -> None:
        before = [commit for commit in run.lineage.commits if commit.t < run.first_fault]
        learnt_from = dict.fromkeys([*before[:_COMMITS], *before[-_COMMITS:]])
        #: For each name, its value on each rank at each of those commits.
        self._seen: dict[str, list[dict[str, str]]] = defaultdict(list)
        for commit in learnt_from:
            for name, values in values_at(run, commit).items():
                self._seen[name].append(values)
        parts = [part for layout in run.records.layouts.values() for part in layout.parts]
        self.kinds = {name_of(part): part.kind for part in parts}
        self.labels = {name_of(part): wording.label(part.owner, part.kind, part.group) for part in parts}
        #: What each rank's own passes move.
        self.own = {
            name_of(part)
            for part in parts
            if part.changed_by_forward or part.kind in ("random state", "statistics")
        }
        #: The modules that have trained weights.
        self.models = {part.owner for part in parts if part.kind == "parameters"}

    @property
    def names(self) -> list[str]:
        return list(self._seen)

    def moves(self, name: str) -> float:
        """The share of its readings at which it had changed since the one before."""
        changes = Counter(
            earlier[rank] != later[rank]
            for earlier, later in itertools.pairwise(self._seen.get(name, ()))
            for rank in earlier.keys() & later.keys()
        )
        return changes[True] / max(1, changes.total())

    def last_value(self, name: str, rank: Rank) -> str | None:
        return self._seen[name][-1].get(rank.label) if name in self._seen else None

    def alike(self, name: str, peers: dict[str, Hashable]) -> list[set[str]]:
        """The groups of two or more peers that always had the same value. Peers have the same key."""
        seen = self._seen.get(name, [])
        ranks = {rank for values in seen for rank in values}
        whole = [values for values in seen if len(values) == len(ranks)]
        groups = defaultdict(set)
        for rank in ranks if whole else ():
            groups[peers[rank], tuple(values[rank] for values in whole)].add(rank)
        return [group for group in groups.values() if len(group) > 1]


@functools.lru_cache(maxsize=2)
def habits_of(run: Timeline) -> Habits:
    return Habits(run)


def values_at(run: Timeline, commit: Commit) -> dict[str, dict[str, str]]:
    """By name, and then by rank."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for round_ in commit.rounds:
        if held := HeldState.after(run, round_):
            for name, value in held.by_name().items():
                found[name][round_.rank.label] = value
    return found
