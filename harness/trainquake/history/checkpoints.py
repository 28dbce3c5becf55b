"""Which of a job's saves it could have resumed from."""

from __future__ import annotations

from collections import defaultdict

from trainquake.history.events import Saved
from trainquake.history.records import Records
from trainquake.history.subjects import Rank


def last_complete(records: Records, before: float, resumed_from: int) -> int:
    """The step of the last checkpoint that was surely whole at that time, or 0."""
    if records.checkpoints:
        # A built-in workload says so itself.
        return max((each.step for each in records.checkpoints if each.t < before), default=0)
    saves = [
        (rank, each)
        for rank in records.ranks
        for each in rank.saves
        if each.t < before and each.file and _holds_training_state(records, each)
    ]
    # Files of another name, such as the best model so far, are not meant to be resumed from.
    files = {each.file for _, each in saves if each.step == resumed_from} or {each.file for _, each in saves}
    done: dict[int, list[bool]] = defaultdict(list)
    for rank, each in saves:
        if each.file in files:
            done[each.step].append(_is_done(rank, each))
    return max((step for step, writers in done.items() if all(writers)), default=0)


def _holds_training_state(records: Records, save: Saved) -> bool:
    layout = records.layouts[save.held.layout]
    optimizers = (place for place, part in enumerate(layout.parts) if part.kind == "optimizer")
    return save.has_step or any("=" in layout.items(save.held.found, place, 1) for place in optimizers)


def _is_done(rank: Rank, save: Saved) -> bool:
    """A file is often renamed after it is written, so the writer has to have gone on to commit a step."""
    since = save.t
    if save.in_background:
        since = min((each.t for each in rank.saves if each.step > save.step), default=float("inf"))
    return any(each.committed and each.quorum.t > since for each in reversed(rank.rounds))
