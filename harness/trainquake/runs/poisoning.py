"""Puts a NaN into variables in a run with no fault, to see whether the job uses what they hold."""

from __future__ import annotations

import math

from trainquake.history.references import Effect
from trainquake.host.protocol.settings import Experiment, Plant
from trainquake.judge.state.comparison import LIKE_WEIGHTS
from trainquake.judge.state.restoration import NotRestored
from trainquake.runs.making import Launch, without_faults
from trainquake.scenario.plan import Plan

#: If the NaNs spread together, this many variables are tried alone.
_MOST_ALONE = 4


def follow_nans(plan: Plan, suspects: list[NotRestored], steps: int, launch: Launch) -> dict[str, Effect]:
    """A variable matters if its NaN reaches the loss, or if it is like the weights and keeps it for good."""
    names, rank = [suspect.difference.name for suspect in suspects], suspects[0].rank
    assert rank is not None
    plant = Plant(rank.replica, rank.joined.rank, suspects[0].anomaly.facts["resumed"], {}, names)
    run = launch(without_faults(plan, "poisoned", steps, Experiment(plants=[plant])), "poisoned").timeline
    effects: dict[str, Effect] = dict.fromkeys(names, "unknown")
    if not run.records.poisoned:
        return effects
    at_first, at_last = run.records.poisoned[0], run.records.poisoned[-1]
    has_spread = not math.isfinite(run.curve().loss.get(run.last_step, 0))
    if (has_spread or run.crashes) and len(at_first) > 1:
        for suspect in [each for each in suspects if each.difference.name in at_first][:_MOST_ALONE]:
            effects |= follow_nans(plan, [suspect], steps, launch)
        return effects
    for difference in (each.difference for each in suspects if each.difference.name in at_first):
        is_kept = difference.name in at_last
        if has_spread or (is_kept and difference.kind == LIKE_WEIGHTS and not run.crashes):
            effects[difference.name] = "outcome"
        elif not (is_kept or run.crashes):
            effects[difference.name] = "none"
    return effects
