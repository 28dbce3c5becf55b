"""`run()`: the one way in, for the command line and for pytest alike."""

from __future__ import annotations

import contextlib
import os
import shlex
from pathlib import Path

from trainquake.backends import backend_named
from trainquake.errors import BadInput
from trainquake.history import store
from trainquake.history.timeline import Timeline
from trainquake.orchestrators import monarch
from trainquake.runner import folders, replaying
from trainquake.runner.baselines import automatic_baseline, stored_baseline, twin_of
from trainquake.runner.conductor import Conductor, Progress
from trainquake.runner.outcome import Run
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
) -> Run:
    """Run a scenario, given as an object, a path or a ready name; judge it, and write its reports."""
    repeat = ""
    if not isinstance(scenario, Scenario):
        words = ["trainquake", "run", os.fspath(scenario)]
        scenario = load_scenario(scenario)
        words += ["--seed", str(scenario.seed if seed is None else seed), "--time-scale", f"{time_scale:g}"]
        repeat = shlex.join(words) if profile is None else ""
    plan = prepare(scenario, profile, seed=seed, time_scale=time_scale, repeat=repeat)
    return carry_out(plan, folders.claim(out, plan.name))


def prepare(
    scenario: Scenario,
    profile: Profile | None,
    *,
    seed: int | None,
    time_scale: float,
    repeat: str,
    reach: bool = True,
) -> Plan:
    """Make the plan, and refuse it if it cannot run here.

    No host is started, and only with `reach` is the cluster asked.
    """
    plan = make_plan(scenario, profile, seed=seed, time_scale=time_scale, repeat=repeat)
    backend = backend_named(plan.profile.backend)
    try:
        backend.vet(plan)
        monarch.vet(plan)
        stored_baseline(plan)
        replaying.vet(plan)
    except BadInput as error:
        raise (error.inside(scenario.source) if scenario.source else error) from None
    if reach:
        backend.reach(plan)
    return plan


def carry_out(plan: Plan, folder: Path, progress: Progress | None = None) -> Run:
    timeline = None
    try:
        baseline = stored_baseline(plan)
        if progress is not None:
            progress.begin(plan.name)
        with contextlib.closing(replaying.Replayer(plan, folder)) as replayer:
            Conductor(plan, folder, progress).conduct()
            timeline = Timeline.read(folder)
            timeline.replay = replayer.finish(timeline)
        timeline.baseline = baseline or automatic_baseline(plan, timeline, folder, progress)
        if timeline.baseline is not None:
            store.write_json(folder / store.BASELINE, timeline.baseline)
        timeline.twin = twin_of(plan, timeline, folder, progress)
        if timeline.twin is not None:
            store.write_json(folder / store.TWIN, timeline.twin)
    except KeyboardInterrupt:
        with contextlib.suppress(BadInput):
            raise Interrupted(_reported(folder, timeline or Timeline.read(folder))) from None
        raise
    return _reported(folder, timeline)


def _reported(folder: Path, timeline: Timeline) -> Run:
    outcome = Run(folder, timeline)
    outcome._write_reports()
    return outcome
