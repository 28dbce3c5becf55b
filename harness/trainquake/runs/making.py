"""The one place where a plan is given to a controller, and the plans of a run's reference runs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from trainquake.controller.loop import Controller, Setup
from trainquake.controller.progress import Progress
from trainquake.history.model import InjectionRecord
from trainquake.history.timeline import Timeline
from trainquake.host.protocol import is_service
from trainquake.host.protocol.messages import Dump
from trainquake.host.protocol.settings import Experiment
from trainquake.judge import facts
from trainquake.scenario.faults.trigger import DURING_RECOVERY, Trigger
from trainquake.scenario.models import Expect
from trainquake.scenario.plan import Occurrence, Plan
from trainquake.scenario.plugins import Plugins


class MadeRun(NamedTuple):
    timeline: Timeline
    #: Those that its experiment has asked for.
    dumps: Sequence[Dump]


class Launch(Protocol):
    """Makes a reference run, in a folder of about that name."""

    def __call__(self, plan: Plan, name: str, dumps: Sequence[Dump] = ()) -> MadeRun: ...


def make_run(
    plan: Plan, folder: Path, progress: Progress | None = None, setup: Setup | None = None
) -> MadeRun:
    controller = Controller(plan, folder, progress, setup)
    controller.run()
    return MadeRun(Timeline.read(folder), controller.dumps)


class BesideTheRun:
    """Makes a run's reference runs in `baselines/` of its folder."""

    def __init__(self, run: Timeline, folder: Path, progress: Progress | None) -> None:
        self._folder, self._progress = folder / "baselines", progress
        # They must not resume from checkpoints that the run has left outside its folder.
        self._hidden = facts.outside(run).created

    def __call__(self, plan: Plan, name: str, dumps: Sequence[Dump] = ()) -> MadeRun:
        folder, number = self._folder / name, 1
        while folder.exists():
            folder = self._folder / f"{name}-{(number := number + 1)}"
        folder.mkdir(parents=True)
        if self._progress is not None:
            self._progress.begin(plan.name)
        return make_run(plan, folder, self._progress, Setup(is_a_try=True, hidden=self._hidden, dumps=dumps))


def without_faults(plan: Plan, purpose: str, steps: int | None, experiment: Experiment | None = None) -> Plan:
    """The job stops after that many steps, unless it ends by itself."""
    one_start = {"orchestrator": "own" if plan.job.is_launcher else "none", "restart_when_finished": False}
    job = plan.job.model_copy(update={"steps": steps, "duration": None, **one_start})
    expect = Expect(max_stall=max(60.0, plan.expect.max_stall), skip=["loss-parity", "exact-replay"])
    quiet = {"faults": [], "occurrences": [], "plugins": Plugins(), "length_is_a_limit": True}
    return _for(purpose, plan, experiment, job=job, expect=expect, **quiet)


def with_the_same_faults(plan: Plan, run: Timeline, purpose: str, experiment: Experiment) -> Plan:
    """`run` is that plan's. A fault that was timed lands at the step and phase where it did then."""
    expect = plan.expect.model_copy(update={"skip": ["loss-parity", "exact-replay"]})
    if (
        all(fault.at_step is not None and fault.firing_phase for fault in plan.faults)
        and not plan.job.duration
    ):
        return _for(purpose, plan, experiment, expect=expect)
    injections = landed_injections(run)
    # The live plan has the secrets that the stored one lacks.
    own = [plan.fault_of(injection.fired.occurrence) for injection in injections]
    keys = keys_as_landed(run, injections)
    faults = [
        type(fault)(**where | fault.model_dump(exclude={*Trigger.model_fields, "target"}))
        for fault, where in zip(own, keys, strict=True)
    ]
    draws = (plan.occurrences[injection.fired.occurrence].draw for injection in injections)
    occurrences = [Occurrence(entry=entry, draw=draw) for entry, draw in enumerate(draws)]
    steps = plan.job.steps if run.ended_by_itself else run.last_step
    job = plan.job.model_copy(update={"steps": steps, "duration": None})
    return _for(purpose, plan, experiment, job=job, expect=expect, faults=faults, occurrences=occurrences)


def _for(purpose: str, plan: Plan, experiment: Experiment | None, **changes: Any) -> Plan:
    own = {"name": f"{plan.name} ({purpose})", "warnings": [], "notes": [], "repeat": ""}
    return plan.model_copy(update=own | {"experiment": experiment or Experiment()} | changes)


def landed_injections(run: Timeline) -> list[InjectionRecord]:
    """In order. An occurrence that hit a group of replicas together is one fault."""
    first = {recovery.injection.fired.occurrence: recovery.injection for recovery in reversed(run.recoveries)}
    return sorted(first.values(), key=lambda injection: injection.start)


def keys_as_landed(run: Timeline, injections: list[InjectionRecord]) -> list[dict[str, Any]]:
    """For each, the keys of a fault that lands at the same step and phase, on the same victim."""
    return [
        _as_landed(run, injection, before)
        for injection, before in zip(injections, [None, *injections], strict=False)
    ]


def _as_landed(run: Timeline, injection: InjectionRecord, before: InjectionRecord | None) -> dict[str, Any]:
    fault = injection.fault
    keys = fault.model_dump(exclude=set(Trigger.model_fields))
    phase, step = (
        (fault.firing_phase, injection.fired.step) if fault.firing_phase else _moment(run, injection)
    )
    if not fault.aim.group(run.plan.job.replicas):
        keys["target"] = injection.victim
    # A rerun reaches these when its own recovery does, which may be a step or two sooner.
    if phase in [each.name for each in run.plan.job.terms.recovery_phases] and before is not None:
        return keys | {"phase": phase, "at_step": before.fired.step, "when": DURING_RECOVERY}
    return keys | {"phase": phase, "at_step": step}


def _moment(run: Timeline, injection: InjectionRecord) -> tuple[str, int]:
    """The phase that the victim was heading for."""
    terms = run.plan.job.terms
    first_ranks = run.records.first_ranks.get(
        0 if is_service(injection.component) else injection.component, []
    )
    begun = [round_ for rank in first_ranks for round_ in rank.rounds if round_.started.t <= injection.start]
    if not begun:
        return terms.before_step, injection.fired.step
    round_ = begun[-1]
    if round_.ended and round_.ended.t <= injection.start:
        return terms.before_step, round_.step + round_.committed
    sent = round_.contribution and round_.contribution.t <= injection.start
    return terms.before_commit if sent else terms.before_reduce, round_.step
