"""Tells whether a lost counter that has not acted yet would change the updates of a longer run."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable

import msgspec

from trainquake.history.outcomes import outcome_of
from trainquake.history.references import Outcome
from trainquake.history.timeline import Timeline
from trainquake.host.protocol.settings import Experiment, Plant
from trainquake.judge.outcome.assessment import noise_differs
from trainquake.judge.outcome.departures import departures, has_the_same_rates
from trainquake.judge.state.comparison import distance
from trainquake.judge.state.suspects import examine
from trainquake.runs.making import Launch, with_the_same_faults, without_faults
from trainquake.scenario.plan import Plan

#: If counters act together, this many are tried alone.
_MOST_ALONE = 3
_OF_A_STEP = ("data position", "learning rate", "update")
_STEPS_AT_THRESHOLDS, _PERIODS = 15, (11, 13, 7)


def those_that_act(losses: dict[str, int], acts: Callable[[dict[str, int]], bool]) -> dict[str, bool]:
    """Most only count for a log, so they are tried together first."""
    if not (together := acts(losses)) or len(losses) == 1:
        return dict.fromkeys(losses, together)
    tried = list(losses)[:_MOST_ALONE]
    return {name: name in tried and acts({name: loss}) for name, loss in losses.items()}


def splits_the_replicas(plan: Plan, run: Timeline, launch: Launch, losses: dict[str, int]) -> bool:
    """Of counters that differ between the replicas of a run whose synced state agrees."""
    # A threshold may act only once, so none is met until the heals are over. They may take longer this time.
    end = run.last_step if run.ended_by_itself else run.last_step * 5 // 4 + 2 * _STEPS_AT_THRESHOLDS
    healed = max((round_.step for round_ in run.lineage.heals), default=0)
    first = max(healed, end - _STEPS_AT_THRESHOLDS)
    for period in _PERIODS:
        periods = {name: period if loss > 0 else -period for name, loss in losses.items()}
        near = Experiment(threshold_periods=periods, counted_from=first)
        again = with_the_same_faults(plan, run, "thresholds near", near)
        made = launch(again if run.ended_by_itself else _stopped_at(again, end), "thresholds").timeline
        splits = examine(made).peers.splits() if made.surviving else []
        if any(split.is_synced for split in splits):
            return True
        # How far a replica falls behind depends on timing. By a whole number of periods, it would not show.
        if all(distance(each.odd_value, each.usual_value) % period for each in splits if each.name in losses):
            break
    return False


def reach_of_those_that_wrap(twin: Timeline, run: Timeline, names: Iterable[str]) -> dict[str, int]:
    """How far each counter gets that the twin sets back after the run's last resume, as at an epoch's end.

    Only the saves show its values, so it may have got one more rise beyond the highest.
    """
    resumed, saves, reach = max(outcome_of(run).disturbed_after), twin.records.ranks[0].saves, {}
    for name in names:
        seen = [
            (save.step, int(value))
            for save in saves
            if (value := save.held.variables.get(name, "")).isdigit()
        ]
        changes = [(step, later - earlier) for (step, earlier), (_, later) in itertools.pairwise(seen)]
        if any(step >= resumed and change < 0 for step, change in changes):
            reach[name] = max(value for _, value in seen) + max(0, *(change for _, change in changes))
    return reach


@dataclasses.dataclass
class AfterAResume:
    """Of counters that a run lost at its last resume. `twin` and `experiment` are what it is judged by."""

    plan: Plan
    run: Timeline
    twin: Outcome
    experiment: Experiment
    launch: Launch
    before_the_faults: Callable[[], None]
    #: Gives both with the noise pinned.
    pin_noise: Callable[[], tuple[Outcome, Experiment]]
    #: A threshold within a counter's reach is not brought near. The job is run until it really meets it.
    reach: dict[str, int]

    def changes_the_updates(self, losses: dict[str, int]) -> bool:
        periods = {name: _shortest_period(loss) for name, loss in losses.items()}
        reach = {name: self.reach[name] for name, loss in losses.items() if loss > 0 and name in self.reach}
        near = dataclasses.replace(
            self.experiment,
            threshold_periods=periods,
            thresholds_beyond=reach,
            counted_from=self._resumed + 1,
        )
        steps = max(self.run.last_step, self.twin.last_step if reach else 0)
        fault_free = self._without_faults("thresholds near", near, steps)
        if steps == self.run.last_step and not self._differ(fault_free, self.twin):
            return False
        # A counter may only decide when the job evaluates, which draws random numbers too.
        if noise_differs(fault_free, self.twin, by_inputs=False) and not self.experiment.pins_noise:
            twin, experiment = self.pin_noise()
            return dataclasses.replace(self, twin=twin, experiment=experiment).changes_the_updates(losses)
        if self._acts_already(losses):
            return False
        self.before_the_faults()
        again = with_the_same_faults(self.plan, self.run, "thresholds near", near)
        again = _stopped_at(again, steps) if steps > self.run.last_step else again
        resumed = outcome_of(self.launch(again, "thresholds").timeline)
        is_the_same_run = resumed.disturbed_after == outcome_of(self.run).disturbed_after
        return is_the_same_run and self._differ(resumed, fault_free)

    @property
    def _resumed(self) -> int:
        return max(outcome_of(self.run).disturbed_after)

    def _acts_already(self, losses: dict[str, int]) -> bool:
        """Then the resume has made up for the loss, as by saving only the unread part of a buffer."""
        changes: dict[str, float | None] = {name: -loss for name, loss in losses.items()}
        plants = _on_every_rank(self.run, changes)
        planting = dataclasses.replace(self.experiment, plants=plants)
        planted = self._without_faults("planted", planting, self.run.last_step)
        return bool(planted.problem) or any(
            failure.kind in (*_OF_A_STEP, "loss") for failure in departures(planted, self.twin).failures
        )

    def _without_faults(self, purpose: str, experiment: Experiment, steps: int) -> Outcome:
        plan = without_faults(self.plan, purpose, steps, experiment)
        return outcome_of(self.launch(plan, purpose.split()[0]).timeline)

    def _differ(self, one: Outcome, other: Outcome) -> bool:
        if one.problem or other.problem:
            return False
        one = msgspec.structs.replace(one, disturbed_after=[self._resumed])
        return any(failure.kind in _OF_A_STEP for failure in departures(one, other).failures)


def is_rebuilt(plan: Plan, run: Timeline, twin: Outcome, scheduler: str, launch: Launch) -> bool:
    """Of a scheduler that began again, and yet gave the twin's rates.

    If rewinding it in a run with no fault gives other rates, then the resume has made up for its count.
    """
    rewinding = Experiment(plants=_on_every_rank(run, {scheduler: None}))
    rewound = outcome_of(
        launch(without_faults(plan, "planted", run.last_step, rewinding), "planted").timeline
    )
    return bool(rewound.steps) and not rewound.problem and not has_the_same_rates(rewound, twin)


def _stopped_at(plan: Plan, steps: int) -> Plan:
    return plan.model_copy(update={"job": plan.job.model_copy(update={"steps": steps})})


def _on_every_rank(run: Timeline, changes: dict[str, float | None]) -> list[Plant]:
    # A commit comes before the end of its step, so the resumed step's would be too early.
    step = max(outcome_of(run).disturbed_after) + 1
    ranks = dict.fromkeys((rank.replica, rank.joined.rank) for rank in run.records.ranks)
    return [Plant(replica, rank, step, changes) for replica, rank in ranks]


def _shortest_period(loss: int) -> int:
    """Two counts that are `loss` apart must not meet a threshold in the same step."""
    period = next(number for number in itertools.count(2) if loss % number)
    return period if loss > 0 else -period
