"""Makes one try after another within the budget, and keeps what each has shown."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from trainquake.controller.ending import OUT_OF_TIME
from trainquake.controller.loop import Setup
from trainquake.explore.resume.crash_states import CrashState
from trainquake.explore.resume.findings import Findings, anomalies_of
from trainquake.explore.resume.runner import Runner, keep
from trainquake.explore.resume.tries import Try
from trainquake.history import events as ev
from trainquake.history.outcomes import outcome_of
from trainquake.host.system.permissions import remove_tree
from trainquake.judge.outcome.departures import repeatability
from trainquake.judge.progress.lost_work import NOTHING_SAVED
from trainquake.report.resume import ResumeResult, TryResult
from trainquake.runs.run import Run
from trainquake.scenario.plan import Plan

NO_TIME = "the budget was spent"
NO_FAULT = Try("without a fault", ())


class CannotBeTried(Exception):
    pass


class ResumeTrials:
    def __init__(
        self, runner: Runner, folder: Path, result: ResumeResult, budget: float, say: Callable[[str], None]
    ) -> None:
        self.runner, self.folder, self.result = runner, folder, result
        self.findings = Findings(runner, folder, result.strict)
        #: When the budget began to count.
        self.began = time.monotonic()
        #: Whether no try may be stopped early.
        self.runs_to_the_end = False
        self._budget, self._say = budget, say

    def run_again_without_a_fault(self, plan: Plan, setup: Callable[[], Setup]) -> Run | None:
        """The first of these shows whether the job is deterministic, and whether it can start warm.

        None if the budget was spent.
        """
        runner, result = self.runner, self.result

        def repeat(is_cold: bool) -> tuple[Run, tuple[bool, bool]]:
            run = self.run(plan, setup(), is_cold=is_cold)
            assert runner.references.twin is not None
            return run, repeatability(outcome_of(run.timeline), outcome_of(runner.references.twin))

        run, same = repeat(is_cold=False)
        is_first = result.deterministic is None
        if is_first and runner.warm and not ran_out_of_time(run) and not (run.verdict == "pass" and same[0]):
            was_sound, (run, same) = run.verdict == "pass", repeat(is_cold=True)
            runner.warm = runner.warm if was_sound and not same[0] else {}
        if ran_out_of_time(run):
            remove_tree(run.folder)
            return None
        if is_first:
            result.deterministic = same[0]
            self.learnt(
                "It is deterministic, so each step after a resume has to give the same bits."
                if same[0]
                else "It does not repeat its bits, as on a GPU or when it is seeded from the clock. So what"
                " it loads is compared with what it saved"
                + (", and its batches with the first run's." if same[1] else ".")
            )
        self.require_a_clean_run(run)
        return run

    def require_a_clean_run(self, run: Run) -> None:
        timeline = run.timeline
        if (
            timeline.gaps
            or timeline.crashes
            or (timeline.records.ending and timeline.records.ending.reason == "stalled")
        ):
            self.result.log_tail = run.result.log_tail
            raise CannotBeTried(f"without any fault, {run.summary}")
        if run.verdict == "fail":
            self._note(NO_FAULT, run, 0.0)
            raise CannotBeTried("the job fails without any fault")

    def stand_in(self, same: TryResult, name: str) -> TryResult:
        """A try that is not made, since that one stands for it."""
        result = TryResult(
            name=name, verdict=same.verdict, summary=same.summary, is_built=True, proof=same.proof
        )
        result.same_as = same.same_as or same.name
        self.result.tries.append(result)
        for finding in self.findings:
            if same.name in finding.tries:
                finding.tries.append(name)
        return result

    def make(self, attempt: Try, state: CrashState | None = None) -> TryResult:
        result, began = (
            TryResult(name=attempt.name, verdict="not reached", summary=NO_TIME),
            time.monotonic(),
        )
        self.result.tries.append(result)
        if self.is_late:
            return result
        # A save in the background may have been recorded after later steps.
        steps = (each.step for each in (state.history() if state else ()) if isinstance(each, ev.StepEnded))
        if self.runs_to_the_end:
            attempt = dataclasses.replace(attempt, until=None)
        elif attempt.until:
            attempt = dataclasses.replace(attempt, until=max(attempt.until, max(steps, default=0) + 1))
        run = self.run(self.runner.plan(attempt), Setup(), state, attempt.is_cold)
        # The budget may also have ended one of its reference runs.
        if ran_out_of_time(run) or (self.is_late and run.verdict == "inconclusive"):
            remove_tree(run.folder)
            return result
        if attempt.fallback and run.verdict == "inconclusive" and not run.faults[-1].landed:
            remove_tree(run.folder)
            self.result.tries.pop()
            return self.make(attempt.fallback)
        judged = self._note(attempt, run, time.monotonic() - began)
        result.verdict, result.summary, result.seconds = judged.verdict, judged.summary, judged.seconds
        result.is_built, result.proof = state is not None, judged.proof
        self.tell(
            f"{result.verdict:<7}  {attempt.name}"
            + f": {result.summary}" * (result.verdict == "inconclusive")
        )
        return result

    def run(self, plan: Plan, setup: Setup, state: CrashState | None = None, is_cold: bool = False) -> Run:
        setup.deadline = self.began + self._budget
        return self.runner.run(plan, self.folder, setup, state, is_cold)

    def _note(self, attempt: Try, run: Run, took: float) -> TryResult:
        result, is_kept = TryResult(name=attempt.name, verdict="pass", seconds=took), False
        is_broken = attempt.weak_kind or (len(attempt.faults) == 1 and attempt.faults[0].phase == "saving")
        for shown in anomalies_of(run, is_broken=bool(is_broken)):
            finding, is_new = self.findings.add(attempt, run, shown)
            is_kept |= is_new
            if shown.is_failure and result.verdict == "pass":
                result.verdict, result.summary = finding.severity, shown.summary
        if result.verdict == "pass":
            doubt = next(self._doubts(attempt, run), "")
            resumed = (
                run.checks["resume-parity"]
                if run.checks["resume-parity"].verdict == "pass"
                else run.checks["lost-work"]
            )
            result.verdict, result.summary = "inconclusive" if doubt else "pass", doubt or resumed.summary
            if doubt:
                result.summary, is_kept = f"{doubt} (see {run.folder.relative_to(self.folder)})", True
        if run.checks["resume-parity"].verdict == "pass":
            result.proof = run.proof
        if is_kept:
            keep(run)
        else:
            remove_tree(run.folder)
        return result

    def _doubts(self, attempt: Try, run: Run) -> Iterator[str]:
        timeline, last_step = run.timeline, self.runner.length[1]
        yield from timeline.gaps
        for name, check in run.checks.items():
            # A try may crash the very first save, and so leave nothing to resume from or to compare.
            is_a_fresh_start = check.cause == NOTHING_SAVED or (
                name == "proof" and run.checks["resume-parity"].verdict == "skipped"
            )
            if check.verdict == "inconclusive" and not is_a_fresh_start:
                yield check.summary
        landed = max((each.start for each in timeline.records.injections.values()), default=0.0)
        is_cut_short = timeline.last_step < last_step and bool(attempt.faults)
        if is_cut_short and not any(each.t > landed for each in timeline.lineage.commits):
            yield f"the job made no step after the fault, at step {timeline.last_step} of {last_step}"

    @property
    def is_late(self) -> bool:
        return time.monotonic() - self.began > self._budget

    def learnt(self, sentence: str) -> None:
        self.result.learnt.append(sentence)
        self.tell(sentence)

    def tell(self, line: str) -> None:
        self._say(f"{time.monotonic() - self.began:7.1f} s  {line}")


def ran_out_of_time(run: Run) -> bool:
    ending = run.timeline.records.ending
    return ending is not None and ending.code == OUT_OF_TIME
