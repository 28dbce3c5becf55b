"""Puts the ranks' shards together, so that state can be compared across numbers of ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainquake.history.events import Shard
from trainquake.history.model import Rank


class TensorGroup(NamedTuple):
    """Tensors that are summed together, since ZeRO and FSDP may flatten them into one."""

    kind: str
    #: For an optimizer a key such as `exp_avg`, for the trained weights nothing, and otherwise the owner.
    name: str


@dataclass(frozen=True)
class Whole:
    owner: str
    #: Equal shards are usually copies, but need not be. This has the sum for each case.
    elements: frozenset[int]
    #: None unless all its shards know their places.
    in_place: int | None
    numbers: frozenset[str]

    def equals(self, other: Whole) -> bool:
        is_in_order = None in (self.in_place, other.in_place) or self.in_place == other.in_place
        return bool(self.elements & other.elements) and is_in_order and self.numbers == other.numbers


WholeState = dict[TensorGroup, Whole]


def held_after(ranks: Sequence[Rank], step: int) -> list[WholeState]:
    """By one start's ranks together: after that step's update, and as the next began, if all reported."""
    reports = [[event.shards for event in rank.shards if event.step == step] for rank in ranks]
    if not ranks or len(ranks) < ranks[0].joined.world:
        return []
    return [_put_together(moment) for moment in zip(*reports, strict=False)]


def held_at_the_start(ranks: Sequence[Rank]) -> WholeState | None:
    """None unless each of that start's ranks has reported."""
    firsts = [rank.shards[0].shards for rank in ranks if rank.shards]
    return _put_together(firsts) if firsts and len(firsts) == ranks[0].joined.world else None


def is_among(group: TensorGroup, own: WholeState, others: Iterable[WholeState]) -> bool:
    return group in own and any(group in other and own[group].equals(other[group]) for other in others)


def _put_together(ranks: Iterable[list[Shard]]) -> WholeState:
    groups: dict[TensorGroup, list[Shard]] = defaultdict(list)
    for shard in (shard for shards in ranks for shard in shards):
        names = {"optimizer": shard.name.rpartition(".")[2], "parameters": ""}
        groups[TensorGroup(shard.kind, names.get(shard.kind, shard.owner))].append(shard)
    return {group: _whole(shards) for group, shards in groups.items()}


def _whole(shards: list[Shard]) -> Whole:
    distinct = set(shards)
    places = [shard.in_place for shard in distinct if shard.number is None]
    # A wrapper may hold its inner optimizer's tensors too, under other names.
    unnamed = {(shard.offset, shard.elements) for shard in shards}
    totals = [sum(shard.elements for shard in own) for own in (shards, distinct)]
    totals.append(sum(elements for _, elements in unnamed))
    return Whole(
        owner=shards[0].owner,
        elements=frozenset(total % 2**64 for total in totals),
        in_place=None if None in places else sum(filter(None, places)) % 2**64,
        numbers=frozenset(shard.number for shard in shards if shard.number is not None),
    )
