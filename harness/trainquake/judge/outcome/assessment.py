"""Weighs the evidence on a run's resumes: the outcome decides, and the state explains.

It also says which reference run could still change its answer, so that only those are made.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from trainquake.history.outcomes import are_samples_known, outcome_of
from trainquake.history.references import Outcome, StepDigests
from trainquake.history.timeline import Timeline
from trainquake.judge import wording
from trainquake.judge.anomaly import Anomaly
from trainquake.judge.data.repeats import repeated_data
from trainquake.judge.outcome.departures import Departures, departures
from trainquake.judge.outcome.lost_state import (
    lost_averages,
    may_hold_a_nan,
    passes_have_changed,
    schedulers_to_rewind,
    seems_to_be_state,
)
from trainquake.judge.outcome.redone import compare_redone_steps
from trainquake.judge.state.comparison import DRIVES_UPDATES, LIKE_WEIGHTS
from trainquake.judge.state.habits import habits_of
from trainquake.judge.state.restoration import NotRestored, not_restored
from trainquake.words import listed

Reference = Literal["twin", "second twin", "pinned", "poisoned", "thresholds", "rewound"]
#: A counter is tried at its thresholds if at least this many steps follow the last resume.
_STEPS_FOR_THRESHOLDS = 3


@dataclass
class Assessment:
    failures: list[Anomaly] = field(default_factory=list)
    warnings: list[Anomaly] = field(default_factory=list)
    #: The labels of the parts that were compared with their saves, and those that differed.
    compared: list[str] = field(default_factory=list)
    lost: list[NotRestored] = field(default_factory=list)
    #: Of the run as it is, or with its noise pinned. None if its outcome could not be compared.
    outcome: Departures | None = None
    is_pinned: bool = False
    #: What it was compared with.
    twins: tuple[Outcome, Outcome | None] = field(default_factory=lambda: (Outcome(), None))
    #: The reference run that is still needed, and why there can be no verdict without it.
    wants: Reference | None = None
    doubt: str = ""
    #: How far the last resume set back each counter that the job carries from step to step.
    lost_counts: dict[str, int] = field(default_factory=dict)

    @property
    def is_exact(self) -> bool:
        return self.outcome is not None and not (self.outcome.not_exact or self.failures or self.doubt)

    @property
    def has_yet_to_act(self) -> bool:
        """Whether it fails only for state that is lost, while its outcome is the twin's."""
        is_the_twins = self.outcome is not None and not (self.outcome.not_exact or self.outcome.failures)
        return is_the_twins and {failure.kind for failure in self.failures} == {"not restored"}


def assess(run: Timeline) -> Assessment:
    found, own = Assessment(), outcome_of(run)
    lost_at_all, found.compared = not_restored(run)
    found.lost = [lost for lost in lost_at_all if not run.references.is_rebuilt.get(lost.difference.name)]
    if own.disturbed_after and own.regular_until > min(own.disturbed_after) and run.sync == "ddp":
        _compare_outcome(run, own, found)
    is_decided = found.outcome is not None and not found.outcome.not_exact
    state = [
        lost.anomaly
        for lost in found.lost
        if lost.difference.kind in DRIVES_UPDATES or (lost.is_needed and not is_decided and not found.doubt)
    ]
    # What is lost comes before its effects, and the weights before their optimizer.
    weights = [lost.anomaly for lost in found.lost if lost.difference.kind == "parameters" and found.failures]
    differing = {failure.part for failure in found.failures}
    named = [lost.anomaly for lost in found.lost if lost.difference.owner in differing]
    found.failures[:0] = {id(anomaly): anomaly for anomaly in (*weights, *state, *named)}.values()
    if not is_decided:
        found.warnings += [lost.anomaly for lost in _lost_noise(run, found.lost)]
    if is_decided and not found.failures and any(each.kind == "other file" for each in found.warnings):
        # That file may be an average of the weights, as text.
        _weigh_reset_variables(
            run, found, [each for each in found.lost if each.difference.kind == LIKE_WEIGHTS]
        )
    if not (is_decided or found.failures or found.doubt):
        _weigh_reset_variables(run, found, found.lost)
        redone = compare_redone_steps(run, found.lost)
        found.failures += redone.failures
        found.warnings += redone.warnings
        found.doubt = redone.doubt
    if found.outcome and not (found.failures or found.doubt or found.wants):
        _weigh_lost_counts(run, own, found)
    if schedulers_to_rewind(run, found.lost):
        found.wants = "rewound"
    for anomaly in (*found.failures, *found.warnings):
        step = anomaly.step or run.last_step
        anomaly.t = anomaly.t or next((commit.t for commit in run.surviving if commit.step == step), run.end)
    return found


def _compare_outcome(run: Timeline, own: Outcome, found: Assessment) -> None:
    references = run.references
    twin, second_twin = references.twin, references.second_twin
    if twin is None or twin.problem:
        why = twin.problem if twin else references.problem or "it was not made"
        found.wants = None if twin else "twin"
        found.doubt = f"there is no fault-free run to compare with: {why}"
        return
    second_twin = None if second_twin and second_twin.problem else second_twin
    outcome = departures(own, twin, second_twin)
    is_lost = any(lost.difference.kind in DRIVES_UPDATES for lost in found.lost)
    repeats = repeated_data(run) if outcome.failures and "data-accounting" not in run.plan.expect.skip else []
    if outcome.failures and not repeats and not is_lost and noise_differs(own, twin):
        pinned = references.pinned_run, references.pinned_twin
        if problem := next(
            (each.problem if each else "it was not made" for each in pinned if not each or each.problem), ""
        ):
            found.wants = "pinned" if None in pinned else None
            first = wording.say(run, outcome.failures[0])
            found.doubt = (
                f"{first}; a run with its noise pinned would show whether only that differs, but {problem}"
            )
            return
        assert pinned[0] and pinned[1]
        if _may_be_another_order(own, twin) and not departures(pinned[0], pinned[1]).failures:
            found.doubt = f"{wording.say(run, outcome.failures[0])} {wording.UNKNOWN_SAMPLES}"
            return
        own, twin, found.is_pinned = pinned[0], pinned[1], True
        second_twin = _as_a_twin_of(twin, second_twin, references.twin)
        outcome = departures(own, twin, second_twin)
        if not outcome.failures:
            found.warnings.append(_only_the_noise(_lost_noise(run, found.lost)))
    if outcome.needs_a_second_twin and references.second_twin is None and not is_lost:
        found.wants = "second twin"
    found.outcome, found.failures, found.twins = outcome, repeats + outcome.failures, (twin, second_twin)
    found.warnings += outcome.warnings
    if not (outcome.failures or outcome.not_exact):
        # Where the job's end is seen, its files show whether such a copy is shipped.
        is_unshipped = twin.ended_by_itself and all(each.kind != "other file" for each in outcome.warnings)
        (found.warnings if is_unshipped else found.failures).extend(lost_averages(run, own, twin))


def _only_the_noise(generators: list[NotRestored]) -> Anomaly:
    causes = {lost.difference.what: wording.cause_in_words(lost.anomaly) for lost in generators}
    states = [f"{what} is not restored: {cause}" for what, cause in causes.items()]
    facts = {"states": f" ({listed(states[:3])})" if states else ""}
    return Anomaly("noise", cause=generators[0].difference.cause if generators else "", facts=facts)


def noise_differs(own: Outcome, twin: Outcome, by_inputs: bool = True) -> bool:
    """A loader's workers have generators that cannot be read, so other inputs count too."""
    states: dict[tuple[str, str], set[str]] = defaultdict(set)
    differing = set()
    for step in (step for step in own.steps if step in twin.steps):
        for rank in own.steps[step].keys() & twin.steps[step].keys():
            mine, theirs = own.steps[step][rank], twin.steps[step][rank]
            if by_inputs and mine.views != theirs.views:
                return True
            for name in (name for name in theirs.parts if name.endswith("(random state)")):
                states[rank, name].add(theirs.parts[name])
                # A step has no parts if its digest was sampled out, or the job was stopped before that.
                if mine.parts and mine.parts.get(name) != theirs.parts[name]:
                    differing.add((rank, name))
    # One that is never drawn from has other entropy after any restart.
    return any(len(states[generator]) > 1 for generator in differing)


def _may_be_another_order(own: Outcome, twin: Outcome) -> bool:
    """Whether the inputs differ though no generator explains it, and no sample of them is the twin's.

    Pinning the noise pins a shuffle too, so only the samples could show that an epoch was not covered.
    """
    return not (noise_differs(own, twin, by_inputs=False) or are_samples_known(own, twin))


def _as_a_twin_of(pinned: Outcome, second_twin: Outcome | None, twin: Outcome | None) -> Outcome | None:
    """The pinned twin, but for a difference wherever the two plain twins have one."""
    if second_twin is None or twin is None:
        return None
    found = Outcome(
        regular_until=pinned.regular_until,
        steps=dict(pinned.steps),
        saves=dict(pinned.saves),
        files=pinned.files,
    )
    for step in found.steps.keys() & twin.steps.keys() & second_twin.steps.keys():
        if _differ(twin.steps[step], second_twin.steps[step]):
            found.steps[step] = second_twin.steps[step]
    for step in found.saves.keys() & twin.saves.keys() & second_twin.saves.keys():
        found.saves[step] = dict(found.saves[step])
        for name in found.saves[step].keys() & twin.saves[step].keys() & second_twin.saves[step].keys():
            own, one, other = (outcome.saves[step][name] for outcome in (pinned, twin, second_twin))
            found.saves[step][name] = type(own)(
                own.file,
                _where_equal(own.tensors, one.tensors, other.tensors),
                _where_equal(own.numbers, one.numbers, other.numbers),
            )
    if pinned.files and twin.files and second_twin.files:
        found.files = _where_equal(pinned.files, twin.files, second_twin.files)
    return found


def _differ(one: dict[str, StepDigests], other: dict[str, StepDigests]) -> bool:
    """In a rank's step, as far as both have reported it."""
    return any(
        (first.views, first.learning_rates) != (second.views, second.learning_rates)
        or (first.state and second.state and first.state != second.state)
        for first, second in ((one[rank], other[rank]) for rank in one.keys() & other.keys())
    )


def _where_equal(values: dict[str, str], one: dict[str, str], other: dict[str, str]) -> dict[str, str]:
    return {key: value if one.get(key) == other.get(key) else "" for key, value in values.items()}


def _lost_noise(run: Timeline, lost: list[NotRestored]) -> list[NotRestored]:
    """The generators among those that the job draws from."""
    habits = habits_of(run)
    return [
        each for each in lost if each.difference.kind == "random state" and habits.moves(each.difference.name)
    ]


def _weigh_reset_variables(run: Timeline, found: Assessment, suspects: list[NotRestored]) -> None:
    """With no bits to compare, a NaN in a run with no fault shows whether a variable's value is ever used."""
    for lost in (lost for lost in suspects if lost.is_reset):
        difference, effect = lost.difference, run.references.effects.get(lost.difference.name)
        if effect is None and may_hold_a_nan(difference) and run.plan.reads_variables:
            found.wants = "poisoned"
        if effect == "outcome" or (difference.name.endswith(".training") and passes_have_changed(run, lost)):
            found.failures.append(lost.anomaly)
        elif effect != "none" and seems_to_be_state(lost):
            facts = {"what": difference.what, "how": "is not after a resume what it was at the save"}
            found.warnings.append(
                Anomaly("effect unknown", lost.anomaly.t, part=difference.name, facts=facts)
            )


def _weigh_lost_counts(run: Timeline, own: Outcome, found: Assessment) -> None:
    resumed = max(own.disturbed_after)
    for lost in (lost for lost in found.lost if lost.count and lost.anomaly.facts["resumed"] == resumed):
        found.lost_counts[lost.difference.name] = lost.count
        if (acts := run.references.acts_later.get(lost.difference.name)) is None:
            has_steps = min(own.regular_until, own.last_step) >= resumed + _STEPS_FOR_THRESHOLDS
            found.wants = "thresholds" if has_steps and run.plan.reads_variables else None
        elif acts:
            lost.anomaly.facts["acts_later"] = True
            found.failures.append(lost.anomaly)
            found.warnings = [each for each in found.warnings if each.part != lost.difference.name]
