"""Makes the reference runs that a run's verdict depends on, and no others."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable

from trainquake.history.outcomes import outcome_of
from trainquake.history.references import Effect, Outcome, References, Repair
from trainquake.history.resumes import resumes
from trainquake.history.timeline import Timeline
from trainquake.host.protocol import DATA
from trainquake.host.protocol.settings import Experiment, Plant
from trainquake.judge.data.repeats import wants_a_twin
from trainquake.judge.outcome.assessment import Assessment, assess, noise_differs
from trainquake.judge.outcome.departures import departures
from trainquake.judge.outcome.lost_state import may_hold_a_nan, schedulers_to_rewind
from trainquake.judge.progress.lost_work import has_ended_at_a_signal
from trainquake.judge.running import run_check
from trainquake.judge.state.restoration import NotRestored
from trainquake.judge.state.suspects import examine, idle_counters
from trainquake.runs.lost_counters import (
    AfterAResume,
    is_rebuilt,
    reach_of_those_that_wrap,
    splits_the_replicas,
    those_that_act,
)
from trainquake.runs.making import Launch, with_the_same_faults, without_faults
from trainquake.runs.poisoning import follow_nans
from trainquake.runs.repairs import find_repair
from trainquake.scenario.plan import Plan

#: Of a built-in workload, whose state is known, this many steps after its first resume are compared.
_STEPS_OF_A_WORKLOAD = 20
#: If suspects matter together, this many are tried alone.
_MOST_PLANTS = 4


class ReferenceRuns:
    """One of these may serve many runs of one job, which then share their twins."""

    def __init__(self) -> None:
        #: The run without faults, once there is one.
        self.twin: Timeline | None = None
        #: The step at which each twin is stopped, if the runs are not to decide that.
        self.steps: int | None = None
        self._twins: dict[str, Outcome] = {}
        self._noise_lines: list[str] = []
        #: By the name of the twin that has shown them.
        self._choice_lines: dict[str, list[str]] = {}
        self._pinned_too_late = False
        #: Runs that have the same outcome would have the same one with their noise pinned.
        self._pinned: dict[Hashable, Timeline] = {}
        self._repairs: dict[Hashable, Repair] = {}
        self._of_nans: dict[str, Effect] = {}
        self._acts_later: dict[str, bool] = {}
        self._rebuilt: dict[str, bool] = {}

    def take_twin(self, twin: Timeline) -> None:
        self.twin, self._twins["twin"] = twin, outcome_of(twin)
        self.steps = twin.last_step + 1 + twin.last_step * twin.ended_by_itself

    def complete(
        self, plan: Plan, run: Timeline, launch: Launch, before_experiments: Callable[[], None] = lambda: None
    ) -> None:
        """Sets `run.references`. `plan` is the run's, with its secrets."""
        run.references = references = References(
            twin=self._twins.get("twin"), second_twin=self._twins.get("second-twin")
        )
        if run.gaps or not run.surviving:
            return
        skipped = plan.expect.skip
        if references.twin is None and (
            ("data-accounting" not in skipped and wants_a_twin(run))
            or ("lost-work" not in skipped and has_ended_at_a_signal(run))
        ):
            references.twin = self._twin("twin", plan, _whole_length(run), launch)
        if "replica-agreement" not in skipped and plan.reads_variables and examine(run).suspects:
            references.effects = self._effects(plan, run, launch)
            if (losses := idle_counters(run)) and run_check("replica-agreement", run).verdict == "pass":
                splits = functools.partial(splits_the_replicas, plan, run, launch)
                references.acts_later = those_that_act(losses, splits)
        if "resume-parity" in skipped or not resumes(run):
            return
        while (found := assess(run)).wants:
            if found.wants == "twin":
                references.twin = self._twin("twin", plan, _length_for_resumes(run), launch)
            elif found.wants == "second twin":
                references.second_twin = self._twin("second-twin", plan, _length_for_resumes(run), launch)
            elif found.wants == "poisoned":
                references.effects |= self._effects_of_nans(plan, run, found.lost, launch)
            elif found.wants == "rewound":
                for name in schedulers_to_rewind(run, found.lost):
                    if name not in self._rebuilt and references.twin:
                        self._rebuilt[name] = is_rebuilt(plan, run, references.twin, name, launch)
                    references.is_rebuilt[name] = self._rebuilt[name]
            elif found.wants == "thresholds":
                references.acts_later |= self._counters(plan, run, found, launch, before_experiments)
            else:
                references.pinned_twin = self._pinned_twin(plan, run, launch)
                if fingerprint(run) not in self._pinned and not references.pinned_twin.problem:
                    before_experiments()
                references.pinned_run = self._pinned_run(plan, run, launch, references.pinned_twin.problem)
        if found.failures and found.outcome and run_check("lost-work", run).verdict != "fail":
            references.repair = self._repair(plan, run, found, launch, before_experiments)

    def _twin(
        self, name: str, plan: Plan, steps: int, launch: Launch, experiment: Experiment | None = None
    ) -> Outcome:
        known = self._twins.get(name)
        if known is None or not (self.steps or known.ended_by_itself or known.last_step >= steps):
            made = launch(
                without_faults(plan, name.replace("-", " "), self.steps or steps, experiment), name
            ).timeline
            self._twins[name] = outcome_of(made)
            self._choice_lines[name] = sorted(made.records.choice_lines)
            self.twin = made if name == "twin" else self.twin
            if name == "pinned-twin":
                self._learn_noise_lines(made)
        return self._twins[name]

    def _learn_noise_lines(self, made: Timeline) -> None:
        """A line that draws both at the start and in training has to be pinned from the start."""
        self._noise_lines = list(dict.fromkeys([*self._noise_lines, *made.records.noise_lines]))
        self._pinned_too_late = any(made.records.noise_lines.values())

    def _pinned_twin(self, plan: Plan, run: Timeline, launch: Launch) -> Outcome:
        """The first one shows which lines draw."""
        is_new, steps = "pinned-twin" not in self._twins, _length_for_resumes(run)
        twin = self._twin("pinned-twin", plan, steps, launch, self._pinning())
        if is_new and self._pinned_too_late and not twin.problem:
            del self._twins["pinned-twin"]
            twin = self._twin("pinned-twin", plan, steps, launch, self._pinning())
        if (own := self._pinning(run)).choice_lines and not twin.problem:
            return self._twin(f"pinned-twin-after-{own.choices_vary_after}", plan, steps, launch, own)
        return twin

    def _pinning(self, run: Timeline | None = None) -> Experiment:
        """A run's choices vary from its second step after the last resume.

        What it draws until then, the twin may have drawn steps earlier, if the job fetches ahead.
        """
        experiment = Experiment(pins_noise=True, noise_lines=self._noise_lines)
        if run:
            experiment.choice_lines = self._choice_lines["pinned-twin"]
            experiment.choices_vary_after = max(outcome_of(run).disturbed_after, default=0) + 1
        return experiment

    def _pinned_run(self, plan: Plan, run: Timeline, launch: Launch, problem: str) -> Outcome:
        if problem:
            return Outcome(problem=problem)
        if (key := fingerprint(run)) not in self._pinned:
            self._pinned[key] = launch(
                with_the_same_faults(plan, run, "noise pinned", self._pinning(run)), "pinned"
            ).timeline
        outcome = outcome_of(self._pinned[key])
        if not outcome.problem and outcome.disturbed_after != outcome_of(run).disturbed_after:
            return Outcome(problem="it resumed from other steps")
        return outcome

    def _repair(
        self, plan: Plan, run: Timeline, found: Assessment, launch: Launch, before: Callable[[], None]
    ) -> Repair | None:
        if found.outcome is None or found.outcome.not_exact or found.has_yet_to_act:
            return None
        # Tries of one job that fail in the same way have the same cause.
        first = found.failures[0]
        if (key := (first.kind, first.part)) not in self._repairs:
            before()
            failed = self._pinned[fingerprint(run)] if found.is_pinned else run
            experiment = self._pinning(run) if found.is_pinned else Experiment()
            self._repairs[key] = find_repair(plan, failed, found.twins, experiment, launch, first.part)
        return self._repairs[key]

    def _effects_of_nans(
        self, plan: Plan, run: Timeline, lost: list[NotRestored], launch: Launch
    ) -> dict[str, Effect]:
        suspects = {
            each.difference.name: each for each in lost if each.is_reset and may_hold_a_nan(each.difference)
        }
        if new := [each for name, each in suspects.items() if name not in self._of_nans]:
            self._of_nans |= follow_nans(plan, new, _whole_length(run), launch)
        return {name: self._of_nans[name] for name in suspects}

    def _counters(
        self, plan: Plan, run: Timeline, found: Assessment, launch: Launch, before: Callable[[], None]
    ) -> dict[str, bool]:
        if new := {name: loss for name, loss in found.lost_counts.items() if name not in self._acts_later}:
            experiment = self._pinning(run) if found.is_pinned else Experiment()

            def pin_noise() -> tuple[Outcome, Experiment]:
                return self._pinned_twin(plan, run, launch), self._pinning(run)

            reach = reach_of_those_that_wrap(self.twin, run, new) if self.twin else {}
            resumed = AfterAResume(plan, run, found.twins[0], experiment, launch, before, pin_noise, reach)
            self._acts_later |= those_that_act(new, resumed.changes_the_updates)
        return {name: self._acts_later[name] for name in found.lost_counts}

    def _effects(self, plan: Plan, run: Timeline, launch: Launch) -> dict[str, Effect]:
        """Most suspects are harmless, so they are tried together first."""
        plants = {name: suspect.plant for name, suspect in examine(run).suspects.items()}
        together = self._effect(plan, run, list(plants.values()), launch)
        if together in ("none", "unknown") or len(plants) == 1:
            return dict.fromkeys(plants, together)
        alone = {
            name: self._effect(plan, run, [plants[name]], launch) for name in list(plants)[:_MOST_PLANTS]
        }
        is_unexplained = together == "outcome" and "outcome" not in alone.values()
        return dict.fromkeys(plants, together) if is_unexplained else alone

    def _effect(
        self, plan: Plan, run: Timeline, plants: list[Plant], launch: Launch, is_pinned: bool = False
    ) -> Effect:
        steps, experiment = _whole_length(run), self._pinning() if is_pinned else Experiment()
        twin = self._twin("twin-with-pinned-steps" if is_pinned else "twin", plan, steps, launch, experiment)
        if is_pinned and not twin.problem and (lines := self._choice_lines["twin-with-pinned-steps"]):
            experiment = dataclasses.replace(experiment, choice_lines=lines)
            twin = self._twin("twin-with-pinned-choices", plan, steps, launch, experiment)
        run.references.twin = self._twins["twin"]
        experiment = dataclasses.replace(experiment, plants=plants)
        planted = outcome_of(launch(without_faults(plan, "planted", steps, experiment), "planted").timeline)
        if twin.problem or planted.problem:
            return "unknown"
        found = departures(planted, twin)
        # A count of attempts may decide when the job ends.
        failures = [
            failure for failure in found.failures if failure.kind not in ("length", "number of epochs")
        ]
        if not failures and not (found.exact_steps or found.close_steps):
            return "unknown"
        if not failures:
            return "noise" if is_pinned else "none"
        if not is_pinned and noise_differs(planted, twin, by_inputs=False):
            return self._effect(plan, run, plants, launch, is_pinned=True)
        if failures[0].kind == "data position":
            return "data"
        second_twin = None if is_pinned else self._twin("second-twin", plan, steps, launch)
        return "outcome" if departures(planted, twin, second_twin).failures else "unknown"


def fingerprint(run: Timeline) -> Hashable:
    """Equal for runs that resumed from the same steps, and went on to the same results."""
    outcome = outcome_of(run)
    steps = [
        (step, rank, own.state, own.views)
        for step, ranks in outcome.steps.items()
        for rank, own in sorted(ranks.items())
    ]
    saves = [save.tensors for _, own in sorted(outcome.saves.items()) for _, save in sorted(own.items())]
    files = sorted(each for each in (outcome.files or {}).items() if each[1].startswith(DATA))
    return hash(repr((outcome.disturbed_after, steps, saves, files)))


def _whole_length(run: Timeline) -> int:
    """Far enough for the batches of aborted steps, and to see whether the job ended early."""
    furthest = max(commit.step for commit in run.lineage.commits)
    return (
        furthest
        + len(run.lineage.aborted_steps)
        + 3
        + (max(10, furthest // 10) if run.ended_by_itself else 0)
    )


def _length_for_resumes(run: Timeline) -> int:
    if run.plan.reads_variables:
        return _whole_length(run)
    return min(_whole_length(run), min(outcome_of(run).disturbed_after) + _STEPS_OF_A_WORKLOAD)
