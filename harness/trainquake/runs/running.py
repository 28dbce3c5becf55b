"""`run()`: the one way in, for the command line and for pytest alike."""

from __future__ import annotations

import contextlib
import os
import shlex
from pathlib import Path

from trainquake.backends import backend_named
from trainquake.backends.ports import guarding_libraries
from trainquake.controller.hosts import bucket, guard, storage
from trainquake.controller.loop import Setup
from trainquake.controller.orchestrators import monarch
from trainquake.controller.progress import Progress
from trainquake.errors import BadInput
from trainquake.history import folders, store
from trainquake.history.references import References
from trainquake.history.timeline import Timeline
from trainquake.runs.baselines import automatic_baseline, stored_baseline
from trainquake.runs.commits import trainer_commit
from trainquake.runs.making import BesideTheRun, make_run
from trainquake.runs.plugin_checks import run_plugin_checks
from trainquake.runs.references import ReferenceRuns
from trainquake.runs.replay import replayer
from trainquake.runs.run import Run
from trainquake.scenario.loading import load_scenario
from trainquake.scenario.models import Profile, Scenario
from trainquake.scenario.plan import Plan, make_plan


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, after the job has been stopped and what there is has been judged."""

    def __init__(self, run: Run) -> None:
        super().__init__(f"what was seen is in {run.folder}")
        self.run = run


def run(
    scenario: Scenario | str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    profile: Profile | None = None,
    seed: int | None = None,
    time_scale: float = 1.0,
    label: str = "",
) -> Run:
    """Run a scenario, judge it and write its reports. Raises `BadInput` if it cannot run as it is.

    Args:
        scenario: A `Scenario`, the path of its file, or the name of a ready one.
        out: A new or empty folder for the run. The default is a new one in `reports/`.
        profile: Where it runs. The default is this machine.
        seed: Replaces the scenario's seed.
        time_scale: Divides the times in the fault schedule, and the job's duration.
        label: Any text, such as a build's name. `trainquake compare` says when it changes.
    """
    repeat = ""
    if not isinstance(scenario, Scenario):
        words = ["trainquake", "run", os.fspath(scenario)]
        scenario = load_scenario(scenario)
        words += ["--seed", str(scenario.seed if seed is None else seed), "--time-scale", f"{time_scale:g}"]
        repeat = shlex.join(words) if profile is None else ""
    plan = prepare(scenario, profile, seed=seed, time_scale=time_scale, repeat=repeat, label=label)
    return carry_out(plan, folders.claim(out, plan.name))


def prepare(
    scenario: Scenario,
    profile: Profile | None,
    *,
    seed: int | None,
    time_scale: float,
    repeat: str,
    preflight: bool = True,
    label: str = "",
) -> Plan:
    """Make the plan, and refuse it if it cannot run here.

    No host is started, and only with `preflight` is the cluster asked.
    """
    plan = make_plan(scenario, profile, seed=seed, time_scale=time_scale, repeat=repeat)
    backend = backend_named(plan.profile.backend)
    try:
        backend.validate(plan)
        guard.validate(plan)
        storage.validate(plan)
        bucket.validate(plan)
        monarch.validate(plan)
        stored_baseline(plan)
        replayer.validate(plan)
    except BadInput as error:
        raise (error.inside(scenario.source) if scenario.source else error) from None
    if preflight:
        backend.preflight(plan)
        guarding_libraries(plan)
    return plan.model_copy(update={"commit": trainer_commit(plan), "label": label})


def carry_out(plan: Plan, folder: Path, progress: Progress | None = None, is_a_try: bool = False) -> Run:
    """After a try, what the job has created outside its folder is removed."""
    timeline = None
    try:
        baseline = stored_baseline(plan)
        if progress is not None:
            progress.begin(plan.name)
        with contextlib.closing(replayer.Replayer(plan, folder)) as replay:
            timeline = make_run(plan, folder, progress, Setup(is_a_try=is_a_try)).timeline
            if plan.plugins.checks:
                timeline.plugin_verdicts = run_plugin_checks(timeline, plan.plugins.checks)
                store.write_json(folder / store.PLUGIN_CHECKS, timeline.plugin_verdicts)
            timeline.replay = replay.finish(timeline)
        references, launch = ReferenceRuns(), BesideTheRun(timeline, folder, progress)
        references.complete(plan, timeline, launch)
        store_references(folder, timeline)
        timeline.baseline = baseline or automatic_baseline(plan, timeline, launch, references.twin)
        if timeline.baseline is not None:
            store.write_json(folder / store.BASELINE, timeline.baseline)
    except KeyboardInterrupt:
        with contextlib.suppress(BadInput):
            raise Interrupted(_reported(folder, timeline or Timeline.read(folder))) from None
        raise
    return _reported(folder, timeline)


def store_references(folder: Path, run: Timeline) -> None:
    if run.references != References():
        store.write_json(folder / store.REFERENCES, run.references, indent=None)


def _reported(folder: Path, timeline: Timeline) -> Run:
    outcome = Run(folder, timeline)
    outcome.write_reports()
    return outcome
