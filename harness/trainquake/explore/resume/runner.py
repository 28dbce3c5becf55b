"""Runs the user's command, once for each try, always with the same path for `{run_dir}`.

A checkpoint may hold that path, so a recorded one is good only where it was written.
"""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

from trainquake.controller.loop import Controller, Setup
from trainquake.explore.resume.crash_states import CrashState
from trainquake.explore.resume.tries import Try
from trainquake.history import store
from trainquake.history.store import Twin
from trainquake.history.timeline import Timeline
from trainquake.host.system.permissions import remove_tree
from trainquake.runs.run import Run
from trainquake.runs.running import prepare
from trainquake.scenario.backend_configs import LocalConfig
from trainquake.scenario.models import Expect, Job, Profile, Scenario
from trainquake.scenario.plan import Plan


class Runner:
    def __init__(self, command: list[str], cwd: Path) -> None:
        self.job: dict[str, Any] = {
            "stack": "pytorch",
            "command": command,
            "folder": str(cwd),
            "digest_every": 1,
        }
        # A fault-free run's bits say more than its loss, and how long a start takes is the job's own matter.
        self.expect: dict[str, Any] = {"skip": ["loss-parity", "recovery-time"]}
        self.twin: Twin | None = None
        #: The variables that make a start warm.
        self.warm: dict[str, str] = {}
        #: The step at which the job is stopped, if it does not end by itself; and its last otherwise.
        self.length: tuple[int | None, int] = (None, 0)
        self._numbers = itertools.count(1)

    def scenario(self, attempt: Try, **job: Any) -> Scenario:
        stop, last = self.length
        steps = attempt.until if attempt.until and attempt.until < last else stop
        job = self.job | ({"steps": steps} if steps else {}) | job
        return Scenario(
            name=attempt.name,
            job=Job(**job),
            faults=list(attempt.faults),
            expect=Expect(**self.expect),
        )

    def plan(self, attempt: Try, **job: Any) -> Plan:
        # With a network of its own, a job could not fetch its model or its data.
        profile = Profile(local=LocalConfig(namespaces="off"))
        return prepare(self.scenario(attempt, **job), profile, seed=None, time_scale=1, repeat="")

    def run(
        self, plan: Plan, out: Path, setup: Setup, state: CrashState | None = None, is_cold: bool = False
    ) -> Run:
        folder, run_dir = out / "tries" / f"{next(self._numbers):03}", out / "run_dir"
        folder.mkdir(parents=True)
        run_dir.mkdir()
        try:
            if state is not None:
                state.recording.store.put_back(state.snapshot, str(run_dir))
                setup.earlier = state.history()
            setup.run_dir, setup.is_a_try = run_dir, True
            setup.env |= {} if is_cold else self.warm
            if self.twin is None:
                setup.env["TRAINQUAKE_CONFINED"] = "1"
            Controller(plan, folder, None, setup).run()
        finally:
            remove_tree(run_dir)
        timeline = Timeline.read(folder)
        if plan.job.duration and timeline.records.ending and timeline.records.ending.reason == "job-ended":
            # That was only a limit.
            stored = timeline.plan.model_copy(
                update={"job": timeline.plan.job.model_copy(update={"duration": None})}
            )
            store.write_json(folder / store.PLAN, stored.model_dump(mode="json"))
            timeline = Timeline.read(folder)
        timeline.twin = self.twin
        return Run(folder, timeline)

    def keep(self, run: Run) -> None:
        """Make it a whole run folder."""
        if self.twin is not None:
            store.write_json(run.folder / store.TWIN, self.twin)
        run._write_reports()
