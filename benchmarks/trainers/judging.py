"""Has trainquake judge a trainer, quickly. Only this file knows anything of trainquake."""

from __future__ import annotations

import contextlib
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import trainquake
from trainers.forks import WARM_UP
from trainers.trainer import SCRIPT, Trainer
from trainquake import Expect, Job, Kill, Scenario
from trainquake.backends import warm_commands
from trainquake.controller.loop import Setup
from trainquake.explore.resume import explorer, tries
from trainquake.explore.resume.runner import Runner
from trainquake.explore.resume.survey import Survey

# A warm parent serves one command line, so what changes from run to run goes into variables.
_REPLICA = ["env", "SEED={seed}", "OUT={run_dir}", sys.executable, SCRIPT]
_TIMEOUTS = {"heartbeat": "700ms", "collective": "2s", "join": "2500ms", "start": "2m", "run": "5m"}
_BUDGET = 900

Variables = dict[str, str]


@dataclass(frozen=True)
class Judgement:
    verdict: str
    #: What a user reads first.
    text: str


class _KillsOnly(explorer.Explorer):
    """`trainquake resume` with no crash points and no storage faults, and with every start warm."""

    def _try_everything(self, survey: Survey) -> None:
        rank, saves = survey.writers[0], survey.kinds_of_save()[0]
        # This run shows whether the job is deterministic.
        self._record(survey, rank, survey.batches(saves, rank)[0][:1], [survey.checkpoints[-1]])
        for attempt in tries.kills(survey):
            self._try(attempt)

    def _run(self, plan: Any, setup: Setup, state: Any = None, is_cold: bool = False) -> Any:
        return super()._run(plan, setup, state, False)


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
        torchrun = ["torchrun", f"--nproc-per-node={trainer.ranks}"]
        command = [*(torchrun if trainer.ranks > 1 else [sys.executable]), SCRIPT, "--out", "{run_dir}/ck"]

        def learn(variables: Variables) -> None:
            runner = Runner(command, self._folder)
            runner.run(runner.plan(tries.Try("imports", ())), self.result, Setup(env=variables))

        warm = self._warm_variables(f"{trainer.ranks} ranks", learn)
        started = SimpleNamespace(learning=warm, start=lambda: warm, close=lambda: None)
        self.result.mkdir()
        with mock.patch.object(explorer, "WarmCommands", lambda: started):
            resume = _KillsOnly(command, self._folder, False, _BUDGET, lambda line: None)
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
