"""Proves the cause of a failed resume, by making it again with the suspects put back."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from trainquake.history.outcomes import outcome_of
from trainquake.history.references import Outcome, References, Repair
from trainquake.history.resumes import resumes
from trainquake.history.timeline import Timeline
from trainquake.host.protocol.settings import Experiment
from trainquake.judge.outcome.causes import suspects
from trainquake.judge.outcome.departures import departures
from trainquake.judge.outcome.lost_state import lost_averages
from trainquake.judge.state.comparison import DRIVES_UPDATES
from trainquake.judge.state.restoration import not_restored
from trainquake.judge.wording import owner_of
from trainquake.runs.making import Launch, with_the_same_faults, without_faults
from trainquake.scenario.plan import Plan

_MOST_RUNS, _MOST_SUSPECTS = 10, 24
#: If they do not help together, this many are tried alone.
_MOST_ALONE = 5


def find_repair(
    plan: Plan,
    failed: Timeline,
    twins: tuple[Outcome, Outcome | None],
    experiment: Experiment,
    launch: Launch,
    blamed: str,
) -> Repair:
    """`failed` is the run that departed from those twins, and all were made with `experiment`.

    `blamed` is the object or variable that its failure names, if any.
    """
    starts = {resume.rank.joined.start_name: resume.event.step for resume in resumes(failed)}
    dumping = dataclasses.replace(experiment, dumps=sorted(set(starts.values())))
    fault_free, dumps = launch(without_faults(plan, "dump", max(starts.values()) + 2, dumping), "dump")
    if problem := outcome_of(fault_free).problem:
        return Repair(problem=f"a run that was to copy the right state went wrong: {problem}")
    carried, derived, constant = suspects(failed, fault_free)
    carried = [name for name in carried if not (experiment.pins_noise and name.endswith("(random state)"))]
    tried: dict[frozenset[str], bool] = {}

    def is_exact_with(names: list[str]) -> bool:
        if names and frozenset(names) not in tried and len(tried) < _MOST_RUNS:
            repairing = dataclasses.replace(experiment, repairs=names, repaired_starts=starts)
            repaired = launch(
                with_the_same_faults(plan, failed, "repair", repairing), "repair", dumps
            ).timeline
            tried[frozenset(names)] = _is_exact(repaired, twins)
        return tried.get(frozenset(names), False)

    moving = [*carried, *derived][:_MOST_SUSPECTS]
    alone = ([name] for name in [*moving[:_MOST_ALONE], *constant[:2]])
    by_owner = _by_owner(moving)
    first = by_owner.get(blamed) or next(iter(by_owner.values()), [])
    working = next((names for names in (first, moving, *alone) if is_exact_with(names)), [])
    return Repair(
        suspects=(carried or derived or constant)[:_MOST_SUSPECTS], restored=_fewest(working, is_exact_with)
    )


def _is_exact(repaired: Timeline, twins: tuple[Outcome, Outcome | None]) -> bool:
    outcome = outcome_of(repaired)
    if outcome.problem or not outcome.disturbed_after:
        return False
    repaired.references = References(twin=twins[0])
    found = departures(outcome, *twins)
    is_lost = any(lost.difference.kind in DRIVES_UPDATES for lost in not_restored(repaired)[0])
    is_lost |= not twins[0].ended_by_itself and bool(lost_averages(repaired, outcome, twins[0]))
    return bool(found.exact_steps) and not (found.failures or found.not_exact or is_lost)


def _by_owner(names: list[str]) -> dict[str, list[str]]:
    return {owner: [name for name in names if owner_of(name) == owner] for owner in map(owner_of, names)}


def _fewest(names: list[str], is_enough: Callable[[list[str]], bool]) -> list[str]:
    """Leaves out ever smaller groups of objects, the least likely first. A report names no smaller part."""
    size = len(_by_owner(names)) // 2
    while size:
        owners = list(_by_owner(names))
        for group in [owners[max(0, end - size) : end] for end in range(len(owners), 0, -size)]:
            if is_enough(rest := [name for name in names if owner_of(name) not in group]):
                names = rest
        size //= 2
    return names
