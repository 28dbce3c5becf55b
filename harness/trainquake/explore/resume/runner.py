"""Runs the user's command, once for each try, always with the same path for `{run_dir}`.

A checkpoint may hold that path, so a recorded one is good only where it was written.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainquake.backends.allocation import Allocation
from trainquake.controller.loop import Setup
from trainquake.errors import BackendError
from trainquake.explore.resume.crash_states import CrashState
from trainquake.explore.resume.tries import Try
from trainquake.history import store
from trainquake.host.protocol.messages import Dump
from trainquake.host.system.permissions import empty, remove_tree
from trainquake.runs.making import MadeRun, make_run
from trainquake.runs.references import ReferenceRuns, fingerprint
from trainquake.runs.run import Run
from trainquake.runs.running import prepare, store_references
from trainquake.scenario.backend_configs import LocalConfig
from trainquake.scenario.base import merged
from trainquake.scenario.models import Expect, Job, Profile, Scenario
from trainquake.scenario.plan import Plan


class Runner:
    def __init__(
        self, command: list[str], cwd: Path, label: str = "", profile: Profile | None = None
    ) -> None:
        profile = profile or Profile()
        self._label, self.profile = label, _for_tries(profile)
        self.job: dict[str, Any] = {
            "stack": "pytorch",
            "command": command,
            "folder": str(cwd),
            "digest_every": 1,
            # The profile's other defaults are for jobs that their scenarios stop and restart.
            **profile.job.model_dump(include={"nodes", "env"}, exclude_unset=True),
        }
        #: Where the tries run, if that is not on this machine.
        self.allocation: Allocation | None = None
        self._has_asked_the_cluster = False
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
        job = merged(self.job, dict(attempt.job)) | ({"steps": steps} if steps else {}) | job
        return Scenario(
            name=attempt.name,
            job=Job(**job),
            faults=list(attempt.faults),
            expect=Expect(**self.expect),
        )

    def plan(self, attempt: Try, **job: Any) -> Plan:
        scenario, preflight = self.scenario(attempt, **job), not self._has_asked_the_cluster
        plan = prepare(
            scenario, self.profile, seed=None, time_scale=1, repeat="", label=self._label, preflight=preflight
        )
        self._has_asked_the_cluster = True
        # Nobody knows yet how far it goes, or it goes that far on other ranks.
        is_a_limit = plan.job.duration is not None or "steps" in job or len(plan.job.ranks) > 1
        return plan.model_copy(update={"length_is_a_limit": is_a_limit})

    def run(
        self, plan: Plan, out: Path, setup: Setup, state: CrashState | None = None, is_cold: bool = False
    ) -> Run:
        """With the reference runs that its verdict needs, but for the twin, which the caller has made."""
        folder, made = self._make(plan, out, setup, state, is_cold)

        def launch(plan: Plan, name: str, dumps: Sequence[Dump] = ()) -> MadeRun:
            own = Setup(env=setup.env, dumps=dumps, deadline=setup.deadline)
            # Twins are shared by all tries, and the order of a set shows only in a restart that is cold.
            own_folder, reference = self._make(plan, out, own, None, is_cold and plan.disturbs_the_job)
            remove_tree(own_folder)
            return reference

        def go_warm_if_alike() -> None:
            nonlocal is_cold
            if is_cold and self.warm:
                is_cold = False
                is_cold = fingerprint(launch(plan, "warm").timeline) != fingerprint(made.timeline)

        if plan.disturbs_the_job:
            self.references.complete(plan, made.timeline, launch, go_warm_if_alike)
        return Run(folder, made.timeline)

    def _make(
        self, plan: Plan, out: Path, setup: Setup, state: CrashState | None, is_cold: bool
    ) -> tuple[Path, MadeRun]:
        folder, run_dir = out / "tries" / f"{next(self._numbers):03}", out / store.JOB
        run_dir.mkdir(parents=True, exist_ok=True)
        if self.allocation and any(self.allocation.views_of(run_dir).values()):
            raise BackendError(f"a host still finds the last try's files in {run_dir}")
        folder.mkdir(parents=True)
        env = setup.env | ({} if is_cold else self.warm)
        setup = dataclasses.replace(
            setup, run_dir=run_dir, is_a_try=True, env=env, allocation=self.allocation
        )
        try:
            if state is not None:
                state.recording.store.put_back(state.snapshot, str(run_dir))
                setup.earlier = state.history()
            return folder, make_run(plan, folder, None, setup)
        finally:
            # The folder itself stays, since a container may have it mounted.
            empty(run_dir)


def _for_tries(profile: Profile) -> Profile:
    # With a network of its own, a job could not fetch its model or its data.
    local = profile.local.over(LocalConfig(namespaces="off"))
    return profile.model_copy(update={"job": Job(), "expect": Expect(), "local": local})


def keep(run: Run) -> None:
    """Make it a whole run folder."""
    store_references(run.folder, run.timeline)
    run.write_reports()
