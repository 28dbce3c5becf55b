"""Learns from a twin where its epochs begin, and so how often a sample may have come by each step."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict

from trainquake.history.references import Outcome
from trainquake.judge.data.lenses import AN_EPOCH, Lens, once_for_each_step

#: A lens tells nothing if more than this share of its ids come again by chance.
_MOST_AMBIGUOUS = 0.1


class Allowance:
    """How often the twin has had each id by each step."""

    def __init__(self, lens: Lens, twin: Outcome | None) -> None:
        self._steps: dict[object, list[int]] = defaultdict(list)
        #: The steps at which some id came for the second time, for the third, and so on.
        self.epochs: list[int] = []
        positions, total, last, successors = defaultdict(list), 0, dict[str, object](), defaultdict(set)
        batches: dict[int, list[object]] = {}
        for step, ranks in twin.steps.items() if twin else ():
            ids = {rank: lens.ids(own.views, rank) for rank, own in ranks.items()}
            for rank, own in ids.items():
                for each in own:
                    successors[rank, last.get(rank)].add(each)
                    last[rank] = each
            batches[step] = once_for_each_step(ids)
            for each in batches[step]:
                self._steps[each].append(step)
                positions[each].append(total := total + 1)
        #: What comes again before an epoch could have ended does so by chance, as a few labels do.
        self.ambiguous = {
            each
            for each, own in positions.items()
            if any(position < AN_EPOCH * epoch * len(positions) for epoch, position in enumerate(own))
        }
        for steps in (steps for each, steps in self._steps.items() if each not in self.ambiguous):
            self.epochs += steps[len(self.epochs) + 1 :]
            self.epochs[: len(steps) - 1] = map(min, self.epochs, steps[1:])
        # If each epoch drops its last few, then after many of them no sample has been in all.
        starts = _even_epoch_starts(batches, positions.keys() - self.ambiguous)
        self.epochs += starts[len(self.epochs) :]
        self.epochs[: len(starts)] = map(min, self.epochs, starts)
        self.repeats_by_chance = bool(self.ambiguous) or _has_partial_epochs(batches)
        self._keeps_its_order = all(len(following) == 1 for following in successors.values())
        #: Not so single labels, of which there are few, or samples that are drawn with replacement.
        self.is_telling = len(positions) != 1 and len(self.ambiguous) <= _MOST_AMBIGUOUS * len(positions)

    def __contains__(self, each: object) -> bool:
        return each in self._steps

    def of(self, each: object, step: int) -> int:
        if self._keeps_its_order and each in self._steps:
            return max(1, bisect.bisect_right(self._steps[each], step))
        return 1 + bisect.bisect_right(self.epochs, step)


def _even_epoch_starts(batches: dict[int, list[object]], known: set[object]) -> list[int]:
    """The steps at which an id comes again after an epoch's worth of them, if those are evenly spaced."""
    starts = []
    # What is new in an epoch's first step may be the rest of the epoch before.
    seen, of_either = set[object](), set[object]()
    for step, ids in batches.items():
        own = known.intersection(ids)
        again = seen & own
        seen |= own
        of_either -= own
        if again and len(seen) + len(of_either) >= AN_EPOCH * len(known):
            starts.append(step)
            seen, of_either = again, own - again
    lengths = [later - earlier for earlier, later in itertools.pairwise([1, *starts])]
    return starts if all(abs(length - lengths[0]) <= 1 for length in lengths) else []


def _has_partial_epochs(batches: dict[int, list[object]]) -> bool:
    """Whether new ids go on coming where others have come again. An epoch may then end at a random step.

    A first epoch may lack a batch that was not watched, and one that was dropped.
    """
    seen, places_with_repeats, late = set[object](), set[int](), 0
    for ids in batches.values():
        late += sum(each not in seen and place in places_with_repeats for place, each in enumerate(ids))
        places_with_repeats.update(place for place, each in enumerate(ids) if each in seen)
        seen.update(ids)
    return late >= 2 * max(map(len, batches.values()), default=1) > 0
