"""Learns from a run's first, fault-free steps which parts of their state the replicas hold alike."""

from __future__ import annotations

from collections import defaultdict

from trainquake.history.layouts import PartIndex, digest_at, key_of
from trainquake.history.model import Commit, Rank, Round
from trainquake.history.records import Records


class Sharing:
    """Parts go by their places in a reference: the layout of the first commit of each rank number."""

    def __init__(self, records: Records, before_any_fault: list[Commit]) -> None:
        self._layouts = records.layouts
        self.references: dict[int, PartIndex] = {}
        for rank in records.ranks:
            if first := next(filter(None, map(self.layout_of, rank.rounds)), None):
                self.references.setdefault(rank.joined.rank, first)
        #: Rank numbers and places.
        self.alike: set[tuple[int, int]] = set()
        self.unlike: set[tuple[int, int]] = set()
        for commit in before_any_fault:
            seen: dict[tuple[int, int], str] = {}
            for round_ in commit.rounds:
                for place, digest in self.digests(round_).items():
                    if (key := (round_.rank.joined.rank, place)) in seen:
                        (self.alike if seen[key] == digest else self.unlike).add(key)
                    seen[key] = digest
        self.alike -= self.unlike
        parts = [part for layout in self._layouts.values() for part in layout.parts]
        self.changed_by_forward = {key_of(part) for part in parts if part.changed_by_forward}
        self._changes: dict[Rank, dict[int, float]] = {}

    def layout_of(self, round_: Round) -> PartIndex | None:
        digest = round_.digest
        return None if digest is None or digest.layout is None else self._layouts[digest.layout]

    def digests(self, round_: Round) -> dict[int, str]:
        """Of each part after that round's commit, by its place in the reference."""
        if round_.digest is None or (layout := self.layout_of(round_)) is None:
            return {}
        places = layout.places_in(self.references[round_.rank.joined.rank])
        return {place: digest_at(round_.digest.parts, mine) for mine, place in places.items()}

    def changes(self, rank: Rank, place: int) -> float:
        """The share of that rank's commits at which the part had changed since the one before."""
        if rank not in self._changes:
            counts: dict[int, int] = defaultdict(int)
            pairs, before = 0, dict[int, str]()
            for round_ in rank.rounds:
                now = self.digests(round_)
                if now and before and not round_.healed:
                    pairs += 1
                    for each, digest in now.items():
                        counts[each] += before.get(each, digest) != digest
                before = now or before
            self._changes[rank] = {each: count / pairs for each, count in counts.items()}
        return self._changes[rank].get(place, 0.0)

    def is_drawn_from(self, rank: Rank, place: int) -> bool:
        """Whether the steps use that generator. A data loader does so only once in an epoch."""
        return self.changes(rank, place) > 0.5
