"""Finds the streams that each batch joins, such as labelled and unlabelled samples.

If they differ in length the job has no epochs, but each stream has its own.
"""

from __future__ import annotations

from collections import defaultdict

from trainquake.history.references import Outcome
from trainquake.judge.data.lenses import AN_EPOCH, Lens

#: With fewer samples, some places in a batch may keep to themselves by chance.
_FEWEST_SAMPLES = 8


def streams_of(lens: Lens, twin: Outcome) -> list[Lens]:
    """A lens for each stream that the twin has had twice, and one for the rest if that is still all new."""
    if lens.unit != "samples":
        return []
    steps: dict[object, list[int]] = defaultdict(list)
    first_place: dict[object, int] = {}
    # Two places are of one stream if a sample has been in both.
    groups: dict[int, set[int]] = {}
    for step, ranks in twin.steps.items():
        for ids in dict.fromkeys(tuple(lens.ids(own.views, rank)) for rank, own in ranks.items()):
            for place, each in enumerate(ids):
                steps[each].append(step)
                own = groups.setdefault(place, {place})
                if (other := groups[first_place.setdefault(each, place)]) is not own:
                    other |= own
                    groups |= dict.fromkeys(own, other)
    samples: dict[int, list[list[int]]] = defaultdict(list)
    names = {place: min(group) for place, group in groups.items()}
    for each, place in first_place.items():
        samples[names[place]].append(steps[each])
    by_second_epoch: dict[int, set[int]] = defaultdict(set)
    with_repeats, without = set[int](), set[int]()
    for name, seen in samples.items():
        again = [own[1] for own in seen if own[1:]]
        if len(again) >= max(_FEWEST_SAMPLES, AN_EPOCH * len(seen)):
            by_second_epoch[min(again)] |= groups[name]
        (with_repeats if again else without).update(groups[name])
    found = list(by_second_epoch.values())
    # Among samples that are drawn at random, some places have had no repeat by chance.
    if without and found and with_repeats == set().union(*found):
        found.append(without)
    return [lens._replace(places=tuple(sorted(places))) for places in found if len(places) < len(groups)]
