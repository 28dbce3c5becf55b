"""Has trainquake judge a trainer, quickly. Only this file knows anything of trainquake."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import trainquake
from trainers import restarts
from trainers.forks import WARM_UP
from trainers.trainer import SCRIPT, Trainer
from trainquake import Expect, Job, Kill, Scenario
from trainquake.backends import warm_commands
from trainquake.controller.loop import Setup
from trainquake.explore.resume import explorer, tries
from trainquake.explore.resume.crash_points import RealCrashes
from trainquake.explore.resume.options import ResumeOptions
from trainquake.explore.resume.runner import Runner
from trainquake.explore.resume.survey import Survey

_REPLICA = ["env", "SEED={seed}", "OUT={run_dir}", sys.executable, SCRIPT]
_TIMEOUTS = {"heartbeat": "700ms", "collective": "2s", "join": "2500ms", "start": "2m", "run": "5m"}
_BUDGET = 900

Variables = dict[str, str]


@dataclass(frozen=True)
class Judgement:
    verdict: str
    #: What a user reads first.
    text: str


class _RestartsOnly(explorer.Explorer):
    """`trainquake resume` with no crash points and no storage faults, and with every start warm."""

    def _try_at_length(self, survey: Survey, crashes: RealCrashes, restarts: list[tries.Try]) -> None:
        # This run shows whether the job is deterministic.
        RealCrashes(self._trials, survey, _BUDGET).batch(survey.writers[0], [], [])
        for attempt in restarts:
            self._trials.make(dataclasses.replace(attempt, is_cold=False))


class Judge:
    """Judges the script in `folder`, and leaves the reports in `result`. Its warm parents serve them all."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.result = folder, folder / "result"
        self._warm: dict[str, Variables] = {}
        self._parents = contextlib.ExitStack()

    def close(self) -> None:
        self._parents.close()

    def judge(self, trainer: Trainer) -> Judgement:
        shutil.rmtree(self.result, ignore_errors=True)
        return self._resume(trainer) if trainer.family == "plain" else self._run(trainer)

    def _resume(self, trainer: Trainer) -> Judgement:
        has_a_bucket, changes_ranks = trainer.restart == restarts.BUCKET, trainer.restart == restarts.RANKS
        torchrun = ["torchrun", "--nproc-per-node={ranks}" if changes_ranks else "--nproc-per-node=2"]
        out = "s3://{bucket}/ck" if has_a_bucket else "{run_dir}/ck"
        command = [*(torchrun if trainer.ranks > 1 else [sys.executable]), SCRIPT, "--out", out]
        options = ResumeOptions(
            budget=_BUDGET,
            restart_args="--resume" if trainer.restart == restarts.FLAG else "",
            ranks=(2, 1) if changes_ranks else (),
        )

        def learn(variables: Variables) -> None:
            runner = Runner([word.replace("{ranks}", "2") for word in command], self._folder)
            runner.run(runner.plan(tries.Try("imports", ())), self.result, Setup(env=variables))

        warm = self._warm_variables("a bucket" if has_a_bucket else f"{trainer.ranks} ranks", learn)
        started = SimpleNamespace(learning=warm, start=lambda: warm, close=lambda: None)
        self.result.mkdir()
        with mock.patch.object(explorer, "WarmCommands", lambda: started):
            resume = _RestartsOnly(command, self._folder, options, lambda line: None)
            result = resume.explore(self.result)
        if resume.was_interrupted:
            raise KeyboardInterrupt
        failures = [finding for finding in result.findings if finding.severity == "fail"]
        text = "; ".join(f"{finding.summary} ({finding.cause})" for finding in failures)
        return Judgement(result.verdict, text or result.summary)

    def _run(self, trainer: Trainer) -> Judgement:
        job: dict[str, Any] = {"command": _REPLICA, "folder": str(self._folder), "uses_network": True}

        def learn(variables: Variables) -> None:
            alone = Job(**job, replicas=1, env=variables, orchestrator="none")
            trainquake.run(Scenario(job=alone, expect=Expect(skip=["loss-parity"])), out=self.result)

        warm = self._warm_variables("torchft", learn)
        # The delay outlasts the failed collective, so that the survivors make some steps by themselves.
        job |= {"replicas": 3, "min_replicas": 2, "sync": trainer.sync, "restart_delay": 2.5}
        kill = Kill(target=f"replica:{trainer.victim}", at_step=trainer.kill_at, phase="before-allreduce")
        scenario = Scenario(
            job=Job(**job, env=warm, timeouts=_TIMEOUTS),
            faults=[kill],
            expect=Expect(max_stall="1m", max_recovery="2m"),
        )
        run = trainquake.run(scenario, out=self.result)
        return Judgement(run.verdict, run.summary)

    def _warm_variables(self, name: str, learn: Callable[[Variables], None]) -> Variables:
        """The first call learns from a script that only imports, and starts the parents."""
        if name not in self._warm:
            warm = self._parents.enter_context(contextlib.closing(warm_commands.WarmCommands()))
            script = self._folder / SCRIPT
            source = script.read_text()
            script.write_text(WARM_UP)
            learn(warm.learning)
            script.write_text(source)
            shutil.rmtree(self.result)
            self._warm[name] = warm.start()
            if not self._warm[name]:
                raise RuntimeError(f"no warm parent could be started ({name})")
        return self._warm[name]
