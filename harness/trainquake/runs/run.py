"""A run that is over, and the assertions that a test can make of it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from trainquake.controller.secrets import Redactor
from trainquake.errors import BadInput
from trainquake.history import store
from trainquake.history.events import FORMAT
from trainquake.history.store import PluginVerdicts, TestFailure, Verdict
from trainquake.history.timeline import Timeline
from trainquake.judge.finding import Finding
from trainquake.judge.result import by_cause
from trainquake.judge.running import run_check
from trainquake.runs.finished import FinishedRun
from trainquake.runs.judging import judge
from trainquake.runs.plugin_checks import run_plugin_checks
from trainquake.scenario.plugins import PluginCheck, declared
from trainquake.scenario.values import choose

_EVIDENCE_SHOWN = 25


def open_run(folder: str | os.PathLike[str], *, plugins: Iterable[str | os.PathLike[str]] = ()) -> Run:
    """Judge a stored run again, from its folder alone. No code that the run names is executed.

    Args:
        folder: The run's folder.
        plugins: Files whose checks are to be run on it now. The run's other plug-in checks keep the verdicts
            that they gave when it was made.
    """
    timeline = Timeline.read(Path(folder))
    if files := [Path(each).absolute() for each in plugins]:
        for path in (path for path in files if not path.is_file()):
            raise BadInput("no such file", str(path))
        named = [PluginCheck(name=each.name, file=each.file) for each in declared(files).checks.values()]
        stored = timeline.plugin_verdicts.checks if timeline.plugin_verdicts else {}
        timeline.plugin_verdicts = PluginVerdicts(checks=stored | run_plugin_checks(timeline, named).checks)
        checks = {each.name: each for each in (*timeline.plan.plugins.checks, *named)}
        plugins_now = timeline.plan.plugins.model_copy(update={"checks": list(checks.values())})
        timeline.plan = timeline.plan.model_copy(update={"plugins": plugins_now})
    return Run(Path(folder).absolute(), timeline)


class Run(FinishedRun):
    """A run that is over, as `chaos.run`, `trainquake.run` and `trainquake.open_run` return it.

    Each `assert_*` raises AssertionError unless its check passed, which a skipped one has not, and every
    fault landed.

    Attributes:
        folder: Where its history, logs and reports are.
    """

    def __init__(self, folder: Path, timeline: Timeline) -> None:
        super().__init__(folder, timeline)
        #: The checks that a test has said it expects not to pass.
        self.declared: set[str] = set()

    def assert_passed(self) -> None:
        """Every check that applies passed."""
        __tracebackhide__ = True
        if self.verdict != "pass":
            raise AssertionError(self.diagnosis(self.not_passed()))

    def assert_faults_landed(self) -> None:
        """Every fault landed, with proof."""
        __tracebackhide__ = True
        self._assert("faults-landed", "pass")

    def assert_quorum_continuity(self, *, max_stall: float | str | None = None) -> None:
        """The job kept its committed progress and its quorum, and did not stall.

        Args:
            max_stall: Replaces the scenario's `expect.max_stall`.
        """
        __tracebackhide__ = True
        self._assert("quorum-continuity", "pass", max_stall=max_stall)

    def assert_recovery_time(self, *, within: float | str | None = None) -> None:
        """Each fault's victim was contributing to steps again in time.

        Args:
            within: Replaces the scenario's `expect.max_recovery`.
        """
        __tracebackhide__ = True
        self._assert("recovery-time", "pass", max_recovery=within)

    def assert_loss_parity(self, *, tolerance: float | str | None = None) -> None:
        """The loss followed that of a fault-free run.

        Args:
            tolerance: Replaces the scenario's `expect.loss_tolerance`.
        """
        __tracebackhide__ = True
        self._assert("loss-parity", "pass", loss_tolerance=tolerance)

    def assert_replica_agreement(self) -> None:
        """The replicas held the same state after every step."""
        __tracebackhide__ = True
        self._assert("replica-agreement", "pass")

    def assert_blast_radius(self) -> None:
        """No process crashed that no fault was aimed at."""
        __tracebackhide__ = True
        self._assert("blast-radius", "pass")

    def assert_peer_heal(self) -> None:
        """A replica that fell behind took all of a live peer's state."""
        __tracebackhide__ = True
        self._assert("peer-heal", "pass")

    def assert_data_accounting(
        self, *, max_repeated: float | str | None = None, max_dropped: float | str | None = None
    ) -> None:
        """No more samples were repeated or dropped than is allowed.

        Args:
            max_repeated: Replaces the scenario's `expect.max_repeated`.
            max_dropped: Replaces the scenario's `expect.max_dropped`.
        """
        __tracebackhide__ = True
        self._assert("data-accounting", "pass", max_repeated=max_repeated, max_dropped=max_dropped)

    def assert_gradient_mean(self) -> None:
        """The gradient of each update was the mean of the contributors' own."""
        __tracebackhide__ = True
        self._assert("gradient-mean", "pass")

    def assert_exact_replay(self) -> None:
        """Training again in one process, on the same batches, gave the same weights."""
        __tracebackhide__ = True
        self._assert("exact-replay", "pass")

    def assert_resume_parity(self) -> None:
        """After a resume from disk, the job's outcome was that of a run with no fault."""
        __tracebackhide__ = True
        self._assert("resume-parity", "pass")

    def assert_lost_work(self) -> None:
        """The job went back no further than its last complete checkpoint."""
        __tracebackhide__ = True
        self._assert("lost-work", "pass")

    def assert_preemption(self) -> None:
        """After a signal that it handles, the job ended in time, and saved one step on all ranks."""
        __tracebackhide__ = True
        self._assert("preemption", "pass")

    def assert_check(self, check: str) -> None:
        """That check passed.

        Args:
            check: Its name. It may be a plug-in's.
        """
        __tracebackhide__ = True
        self._assert(check, "pass")

    def assert_fails(self, check: str, *, match: str = "") -> None:
        """That check failed. Under pytest, its failure then does not fail the test.

        Args:
            check: Its name.
            match: A regular expression that must be found in its summary.
        """
        __tracebackhide__ = True
        self._assert(check, "fail", match)

    def assert_inconclusive(self, check: str, *, match: str = "") -> None:
        """That check was inconclusive. Under pytest, that then does not fail the test.

        Args:
            check: Its name.
            match: A regular expression that must be found in its summary.
        """
        __tracebackhide__ = True
        self._assert(check, "inconclusive", match)

    def _assert(self, name: str, wanted: Verdict, match: str = "", **budgets: object) -> None:
        __tracebackhide__ = True
        try:
            name = choose(name, self.checks, "check")
        except ValueError as error:
            raise BadInput(str(error)) from None
        self._apply_budgets(name, {key: value for key, value in budgets.items() if value is not None})
        found, landed = self.checks[name], self.checks["faults-landed"]
        if wanted != "inconclusive" and landed.verdict != "pass":
            raise AssertionError(self.diagnosis([landed]))
        if found.verdict == wanted and re.search(match, found.summary):
            self.declared |= {name} if wanted != "pass" else set()
        elif wanted == "pass":
            raise AssertionError(self.diagnosis([found]))
        else:
            expected = f"expected the verdict {wanted!r} from {name}" + (
                f", matching {match!r}" if match else ""
            )
            raise AssertionError(self.diagnosis([found], expected))

    def _apply_budgets(self, name: str, budgets: dict[str, object]) -> None:
        """Judge one check again under a test's own budget, so that the reports agree with the test."""
        if not budgets:
            return
        expect = self.timeline.plan.expecting(budgets).expect.model_dump(mode="json", include=set(budgets))
        timeline = Timeline.read(self.folder, self.timeline.plan, expect)
        timeline.plugin_verdicts = self.timeline.plugin_verdicts
        if run_check(name, timeline) != self.checks[name]:
            self.timeline, self.result = timeline, judge(timeline)
            store.write_json(
                self.folder / store.BUDGETS,
                {"format": FORMAT, "expect": store.read_budgets(self.folder) | expect},
            )
            self.write_reports()

    def note_test_failure(self, message: str) -> None:
        """For the pytest plugin: its test has failed with that `message`, though no check has."""
        self.timeline.test_failure = TestFailure(message=Redactor.of(self.timeline.plan).text(message))
        store.write_json(self.folder / store.TEST_FAILURE, self.timeline.test_failure)
        self.result = judge(self.timeline)
        self.write_reports()

    def not_passed(self) -> list[Finding]:
        """The findings of the checks that failed or were inconclusive."""
        return [check for check in self.result.checks if check.verdict in ("fail", "inconclusive")]

    def diagnosis(self, findings: Iterable[Finding], headline: str = "") -> str:
        """What an assertion says of those `findings`, under that `headline`."""
        findings, result = list(findings), self.result
        skipped = findings[0].verdict == "skipped"
        lines = [
            headline
            or (f"{findings[0].name} was skipped, so it shows nothing" if skipped else result.summary)
        ]
        for found, *alike in by_cause(findings):
            names = ", ".join(each.name for each in (found, *alike))
            lines.append(f"{names}: {found.verdict}: {found.summary}")
            lines += [f"    {line}" for line in found.evidence[:_EVIDENCE_SHOWN] if line != found.summary]
        lines += [*result.log_tail, *result.diagnosis, f"report: {self.report}"]
        return "\n".join([*lines, f"repeat: {result.repeat}"] if result.repeat else lines)
