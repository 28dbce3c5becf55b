"""An optimizer's state is changed by its own updates and by a heal, and not by a change of the quorum.

All replicas may make that mistake alike, and then still agree with each other.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from trainquake.history.model import Rank
from trainquake.history.timeline import Timeline
from trainquake.judge.anomaly import Anomaly

#: A job may react this many steps late: a healer counts only from its second step, for one.
_AFTER_A_NEW_QUORUM = 3


def optimizer_resets(run: Timeline) -> list[Anomaly]:
    """Nothing if the job also does it in a steady quorum, as one with a schedule of resets does."""
    changes = [change for rank in run.records.ranks for change in _changes(rank)]
    if not changes:
        return []
    new_quorums = [
        commit.step
        for last, commit in itertools.pairwise(run.lineage.commits)
        if commit.key[0] != last.key[0] and commit.t >= run.first_fault
    ]
    follow_a_new_quorum = all(
        any(0 <= change.step - step <= _AFTER_A_NEW_QUORUM for step in new_quorums) for change in changes
    )
    return changes if follow_a_new_quorum else []


def _changes(rank: Rank) -> Iterator[Anomaly]:
    if not rank.optimizer_touches:
        return
    commits = {round_.step: round_ for round_ in rank.rounds if round_.committed}
    heals = [round_.started.t for round_ in rank.rounds if round_.healed]
    for touch in rank.optimizer_touches:
        last = commits.get(touch.step - 1)
        if last is None or any(last.started.t < t <= touch.t for t in heals):
            continue
        held = last.digest.state if last.digest else None
        if touch.emptied or (held and touch.state and held.optimizer != touch.state.optimizer):
            facts = {"how": "emptied" if touch.emptied else "changed"}
            yield Anomaly(
                "optimizer reset", touch.t, touch.step, rank.label, part_kind="optimizer", facts=facts
            )
