"""The ways in which one sample, or one batch, can be told from another."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from trainquake.history.outcomes import BATCHES, SAMPLES, views_of
from trainquake.history.timeline import Timeline
from trainquake.host.protocol import INDICES, INPUTS, LOADED, TARGETS

#: Of the samples, an epoch has at least this share. The rest may not fill a batch.
AN_EPOCH = 0.75

Views = dict[str, tuple[int, ...]]


class Lens(NamedTuple):
    """One way to tell what has come before."""

    view: str
    unit: str
    #: Whether an id means something only on its own rank, as an index into a shard does.
    is_per_rank: bool = False
    #: If it follows one of several streams that a batch joins, that stream's places in the batch.
    places: tuple[int, ...] = ()

    def ids(self, views: Views, rank: str) -> Sequence[object]:
        ids: Sequence[object] = views.get(self.view, ())
        if self.places:
            ids = [ids[place] for place in self.places if place < len(ids)]
        if self.unit == "batches" and self.view != BATCHES:
            ids = [ids] if ids else []
        return [(rank, each) for each in ids] if self.is_per_rank else ids


LENSES = (
    Lens(SAMPLES, "samples"),
    Lens(BATCHES, "batches"),
    *(Lens(view, unit) for view in (LOADED, TARGETS, INPUTS, INDICES) for unit in ("batches", "samples")),
    Lens(INDICES, "samples", is_per_rank=True),
)


@functools.lru_cache(maxsize=2)
def lenses_of(run: Timeline) -> list[Lens]:
    """Those whose ids are all different in the run's first steps."""
    first = [
        (round_.rank.label, views_of(round_)) for commit in run.surviving[:2] for round_ in commit.rounds[:1]
    ]
    found = []
    for lens in LENSES:
        ids = [each for rank, views in first for each in lens.ids(views, rank)]
        if ids and (lens.view == SAMPLES or len(set(ids)) > AN_EPOCH * len(ids)):
            found.append(lens)
    return found


def once_for_each_step(ids: dict[str, Sequence[object]]) -> list[object]:
    """Ranks that split a model between them are given the same batch."""
    return [each for own in dict.fromkeys(map(tuple, ids.values())) for each in own]
