"""For `data-accounting`: tells a new epoch from a job that starts its data over."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Literal

#: A new epoch is taken on trust only from a rank that has been undisturbed for this many rounds, and no
#: sooner than this many steps after the last.
ROUNDS_BEFORE_AN_EPOCH = 4


def after_a_restart(
    steps: Sequence[Collection[int]], at: int, lengths: list[int], first_try: Collection[int]
) -> Literal["epoch", "repeat", "unknown"]:
    """What it means that samples begin to come again at `steps[at]`, when every rank has only just started.

    `steps` has the samples of each surviving step from the epoch's first on, and `lengths` the steps of each
    earlier epoch. `first_try` has the step's samples from before the restart, if it was made then.
    """
    seen = {sample for each in steps[:at] for sample in each}
    if first_try:
        return "epoch" if _mostly_in(first_try, seen) else "repeat"
    if lengths:
        return "epoch" if at >= Counter(lengths).most_common(1)[0][0] - 1 else "repeat"
    # A whole epoch leaves no samples to come, but for a few that did not fill a batch.
    if any(each and not _mostly_in(each, seen) for each in steps[at : 2 * at + 1]):
        return "repeat"
    is_shuffled_anew = set(steps[at]) != set(steps[0])
    return "epoch" if is_shuffled_anew or len(steps) > 2 * at else "unknown"


def _mostly_in(samples: Collection[int], seen: set[int]) -> bool:
    return 4 * len(seen.intersection(samples)) > 3 * len(set(samples))
