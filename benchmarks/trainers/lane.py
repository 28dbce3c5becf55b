"""Takes one trainer after another through its truth and its verdict."""

from __future__ import annotations

import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from trainers.forks import Forks
from trainers.generator import generate
from trainers.judging import Judge, Judgement
from trainers.plain_truth import plain_truth
from trainers.replicated_truth import torchft_truth
from trainers.trainer import SCRIPT, GeneratorBug, Trainer, Truth


@dataclass(frozen=True)
class Case:
    index: int
    trainer: Trainer
    truth: Truth
    judgement: Judgement
    seconds: float

    @property
    def problem(self) -> str:
        """Empty if the verdict is right, and so is the cause of a failure."""
        verdict = self.judgement.verdict
        if verdict != self.truth.verdict:
            return {"pass": "false pass", "fail": "false failure"}.get(verdict, "inconclusive")
        is_named = any(mutation.is_named_in(self.judgement.text) for mutation in self.trainer.mutations)
        return "wrong cause" if verdict == "fail" and not is_named else ""

    def __str__(self) -> str:
        mutations = "; ".join(mutation.description for mutation in self.trainer.mutations) or "none"
        return (
            f"mutations: {mutations} | truth: {self.truth.verdict}, {self.truth.reason}"
            f" | verdict: {self.judgement.verdict}, {' '.join(self.judgement.text.split())}"
        )


class Lane:
    def __init__(self, seed: int, folder: Path, kept: Path) -> None:
        """It works in `folder`, and keeps under `kept` what shows a problem."""
        self._seed, self._folder, self._kept = seed, folder, kept
        self._forks, self._judge = Forks(), Judge(folder)

    def close(self) -> None:
        self._judge.close()
        self._forks.close()

    def measure(self, index: int) -> Case:
        began, trainer = time.monotonic(), generate(self._seed, index)
        kept = self._kept / f"{index:03}"
        shutil.rmtree(kept, ignore_errors=True)
        shutil.rmtree(self._judge.result, ignore_errors=True)
        (self._folder / SCRIPT).write_text(trainer.source)
        try:
            if trainer.family == "plain":
                truth = plain_truth(trainer, self._folder, self._forks)
                judgement = self._judge.judge(trainer)
            else:
                judgement = self._judge_replicas(trainer)
                truth = torchft_truth(trainer, self._judge.result / "job")
            if truth.verdict == "fail" and not trainer.mutations:
                raise GeneratorBug(f"it has no mutation, and yet {truth.reason}")
        except GeneratorBug as error:
            self._keep(kept, trainer, str(error))
            raise GeneratorBug(f"the generator has a bug, in {kept / SCRIPT}: {error}") from None
        case = Case(index, trainer, truth, judgement, time.monotonic() - began)
        if case.problem:
            self._keep(kept, trainer, f"{case.problem}\n{case}".replace(" | ", "\n"))
        return case

    def _judge_replicas(self, trainer: Trainer) -> Judgement:
        """On a busy machine torchft may time out, so only a crash that comes again is the script's own."""
        for _ in range(2):
            judgement = self._judge.judge(trainer)
            logs = [log.read_text(errors="replace") for log in self._judge.result.rglob("replica-*.log")]
            # An error that torchft catches and logs has no frame of the script's top level.
            crashes = [log for log in logs if re.search(rf'{SCRIPT}", line \d+, in <module>', log)]
            if not crashes:
                return judgement
        raise GeneratorBug(f"a replica crashed:\n{crashes[0][-2000:]}")

    def _keep(self, kept: Path, trainer: Trainer, about: str) -> None:
        kept.mkdir(parents=True)
        (kept / SCRIPT).write_text(trainer.source)
        (kept / "about.txt").write_text(f"{about}\nparts: {', '.join(trainer.parts)}\n")
        if self._judge.result.exists():
            shutil.move(self._judge.result, kept / "result")
