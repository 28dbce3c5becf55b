"""Runs the user's command, once for each try, always with the same path for `{run_dir}`.

A checkpoint may hold that path, so a recorded one is good only where it was written.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainquake.controller.loop import Setup
from trainquake.explore.resume.crash_states import CrashState
from trainquake.explore.resume.tries import Try
from trainquake.host.protocol.messages import Dump
from trainquake.host.system.permissions import remove_tree
from trainquake.runs.making import MadeRun, make_run
from trainquake.runs.references import ReferenceRuns, fingerprint
from trainquake.runs.run import Run
from trainquake.runs.running import prepare, store_references
from trainquake.scenario.backend_configs import LocalConfig
from trainquake.scenario.models import Expect, Job, Profile, Scenario
from trainquake.scenario.plan import Plan


class Runner:
    def __init__(self, command: list[str], cwd: Path, label: str = "") -> None:
        self._label = label
        self.job: dict[str, Any] = {
            "stack": "pytorch",
            "command": command,
            "folder": str(cwd),
            "digest_every": 1,
        }
        # A fault-free run's bits say more than its loss, and how long a start takes is the job's own matter.
        self.expect: dict[str, Any] = {"skip": ["loss-parity", "recovery-time"]}
        self.references = ReferenceRuns()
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
        plan = prepare(
            self.scenario(attempt, **job), profile, seed=None, time_scale=1, repeat="", label=self._label
        )
        return plan.model_copy(update={"length_is_a_limit": plan.job.duration is not None})

    def run(
        self, plan: Plan, out: Path, setup: Setup, state: CrashState | None = None, is_cold: bool = False
    ) -> Run:
        """With the reference runs that its verdict needs, but for the twin, which the caller has made."""
        folder, made = self._make(plan, out, setup, state, is_cold)

        def launch(plan: Plan, name: str, dumps: Sequence[Dump] = ()) -> MadeRun:
            own = Setup(env=setup.env, dumps=dumps, deadline=setup.deadline)
            # Twins are shared by all tries, and the order of a set shows only in a restart that is cold.
            own_folder, reference = self._make(plan, out, own, None, is_cold and bool(plan.faults))
            remove_tree(own_folder)
            return reference

        def go_warm_if_alike() -> None:
            nonlocal is_cold
            if is_cold and self.warm:
                is_cold = False
                is_cold = fingerprint(launch(plan, "warm").timeline) != fingerprint(made.timeline)

        if plan.faults:
            self.references.complete(plan, made.timeline, launch, go_warm_if_alike)
        return Run(folder, made.timeline)

    def _make(
        self, plan: Plan, out: Path, setup: Setup, state: CrashState | None, is_cold: bool
    ) -> tuple[Path, MadeRun]:
        folder, run_dir = out / "tries" / f"{next(self._numbers):03}", out / "run_dir"
        folder.mkdir(parents=True)
        run_dir.mkdir()
        env = setup.env | ({} if is_cold else self.warm)
        setup = dataclasses.replace(setup, run_dir=run_dir, is_a_try=True, env=env)
        try:
            if state is not None:
                state.recording.store.put_back(state.snapshot, str(run_dir))
                setup.earlier = state.history()
            return folder, make_run(plan, folder, None, setup)
        finally:
            remove_tree(run_dir)


def keep(run: Run) -> None:
    """Make it a whole run folder."""
    store_references(run.folder, run.timeline)
    run.write_reports()
