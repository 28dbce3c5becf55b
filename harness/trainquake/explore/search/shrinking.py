"""Reduces a failing plan to the fewest and simplest faults that fail in the same way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trainquake.errors import BadInput
from trainquake.host.protocol.terms import SAVING
from trainquake.scenario.faults import KINDS, Fault
from trainquake.scenario.faults.trigger import AFTER_RECOVERY, DURING_RECOVERY
from trainquake.scenario.models import Job

Faults = tuple[Fault, ...]


def shrink(episodes: Sequence[Faults], fails: Callable[[Faults], bool], job: Job) -> Faults:
    """`episodes` end with the one that the failure followed. `fails` allows for runs that differ."""
    best = tuple(fault for episode in episodes for fault in episode)
    # Most failures need only their last episode, and often only its last fault.
    for guess in dict.fromkeys(map(_first_stands_alone, (best[-1:], tuple(episodes[-1])))) if best else ():
        if len(guess) < len(best) and _can_land(guess, job) and fails(guess):
            best = guess
            break
    tried = {best}
    while better := next(
        (each for each in _smaller(best, job) if _is_new(each, tried, job) and fails(each)), None
    ):
        best = better
    return best


def _is_new(faults: Faults, tried: set[Faults], job: Job) -> bool:
    new = faults not in tried and _can_land(faults, job)
    tried.add(faults)
    return new


def _can_land(faults: Faults, job: Job) -> bool:
    return bool(faults) and all(
        fault.when == DURING_RECOVERY or fault.firing_phase in (None, SAVING, *job.terms.step_phases)
        for fault in faults
    )


def _smaller(faults: Faults, job: Job) -> Iterator[Faults]:
    size = len(faults) // 2
    while size:
        for start in range(0, len(faults), size):
            yield _first_stands_alone(faults[:start] + faults[start + size :])
        size //= 2
    for index, fault in enumerate(faults):
        for simpler in _simpler(fault, job):
            yield (*faults[:index], simpler, *faults[index + 1 :])


def _simpler(fault: Fault, job: Job) -> Iterator[Fault]:
    keys = fault.given()
    common = {key: value for key, value in keys.items() if key in Fault.model_fields}
    changes: list[dict[str, Any]] = []
    if fault.kind != "kill" and fault.lasts < float("inf"):
        changes.append({**common, "kind": "kill"})
    if fault.phase is None and fault.firing_phase is None:
        # A named moment repeats better than a random one.
        changes += [keys | {"phase": phase} for phase in (job.terms.before_step, job.terms.before_reduce)]
    if fault.firing_phase not in (None, *job.terms.step_phases):
        target = fault.target if fault.aim.replicas else f"replica:{job.replicas - 1}"
        changes.append(keys | {"target": target, "phase": job.terms.before_reduce})
    for change in changes:
        try:
            yield KINDS[change["kind"]](**change)
        except BadInput:
            continue


def _first_stands_alone(faults: Faults) -> Faults:
    return tuple(fault.model_copy(update={"when": AFTER_RECOVERY}) for fault in faults[:1]) + faults[1:]
