"""A run that is over, and the assertions that a test can make of it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from trainquake.checks import CHECKS, run_check, story
from trainquake.checks.finding import Finding, Verdict
from trainquake.checks.result import FaultResult, RunVerdict, judge
from trainquake.errors import BadInput
from trainquake.history import store
from trainquake.history.goodput import Goodput
from trainquake.history.timeline import Timeline, without_collections
from trainquake.render import html, junit, markdown, trace
from trainquake.scenario.models import Expect
from trainquake.scenario.values import choose

_EVIDENCE_SHOWN = 25


def open_run(folder: str | os.PathLike[str]) -> Run:
    """Judge a stored run again, from its folder alone."""
    return Run(Path(folder).absolute(), Timeline.read(Path(folder)))


class Run:
    """An `assert_*` passes only if its check passed, which a skipped one has not, and every fault landed."""

    def __init__(self, folder: Path, timeline: Timeline) -> None:
        self.folder = folder
        self._timeline = timeline
        with without_collections():
            self._result = judge(timeline)
        #: The checks that a test has said it expects not to pass.
        self._declared: set[str] = set()

    def __repr__(self) -> str:
        return f"<Run {self._result.name}: {self.verdict}>"

    @property
    def verdict(self) -> RunVerdict:
        return self._result.verdict

    @property
    def summary(self) -> str:
        return self._result.summary

    @property
    def steps(self) -> int:
        """The last step of the surviving lineage."""
        return self._result.steps

    @property
    def checks(self) -> dict[str, Finding]:
        return {check.name: check for check in self._result.checks}

    @property
    def faults(self) -> list[FaultResult]:
        return list(self._result.faults)

    @property
    def goodput(self) -> Goodput:
        return self._result.goodput

    @property
    def quorums(self) -> list[story.QuorumResult]:
        return list(self._result.quorums)

    @property
    def heals(self) -> list[story.HealResult]:
        return list(self._result.heals)

    @property
    def deaths(self) -> list[story.DeathResult]:
        return list(self._result.deaths)

    @property
    def disk_reads(self) -> list[story.DiskReadResult]:
        return list(self._result.disk_reads)

    @property
    def hosts(self) -> list[story.HostResult]:
        return list(self._result.hosts)

    @property
    def report(self) -> Path:
        return self.folder / html.FILE

    def assert_passed(self) -> None:
        """Every check that applies passed."""
        __tracebackhide__ = True
        if self.verdict != "pass":
            raise AssertionError(self._diagnosis(self._not_passed()))

    def assert_faults_landed(self) -> None:
        __tracebackhide__ = True
        self._assert("faults-landed", "pass")

    def assert_quorum_continuity(self, *, max_stall: float | str | None = None) -> None:
        __tracebackhide__ = True
        self._assert("quorum-continuity", "pass", max_stall=max_stall)

    def assert_recovery_time(self, *, within: float | str | None = None) -> None:
        __tracebackhide__ = True
        self._assert("recovery-time", "pass", max_recovery=within)

    def assert_loss_parity(self, *, tolerance: float | str | None = None) -> None:
        __tracebackhide__ = True
        self._assert("loss-parity", "pass", loss_tolerance=tolerance)

    def assert_replica_agreement(self) -> None:
        __tracebackhide__ = True
        self._assert("replica-agreement", "pass")

    def assert_blast_radius(self) -> None:
        __tracebackhide__ = True
        self._assert("blast-radius", "pass")

    def assert_peer_heal(self) -> None:
        __tracebackhide__ = True
        self._assert("peer-heal", "pass")

    def assert_data_accounting(
        self, *, max_repeated: float | str | None = None, max_dropped: float | str | None = None
    ) -> None:
        __tracebackhide__ = True
        self._assert("data-accounting", "pass", max_repeated=max_repeated, max_dropped=max_dropped)

    def assert_exact_replay(self) -> None:
        __tracebackhide__ = True
        self._assert("exact-replay", "pass")

    def assert_resume_parity(self) -> None:
        __tracebackhide__ = True
        self._assert("resume-parity", "pass")

    def assert_fails(self, check: str, *, match: str = "") -> None:
        """Declare that `check` fails, with a summary in which the pattern `match` is found."""
        __tracebackhide__ = True
        self._assert(check, "fail", match)

    def assert_inconclusive(self, check: str, *, match: str = "") -> None:
        """Declare that `check` is inconclusive."""
        __tracebackhide__ = True
        self._assert(check, "inconclusive", match)

    def _assert(self, name: str, wanted: Verdict, match: str = "", **budgets: object) -> None:
        __tracebackhide__ = True
        try:
            name = choose(name, CHECKS, "check")
        except ValueError as error:
            raise BadInput(str(error)) from None
        self._hold_to(name, {key: value for key, value in budgets.items() if value is not None})
        found, landed = self.checks[name], self.checks["faults-landed"]
        if wanted != "inconclusive" and landed.verdict != "pass":
            raise AssertionError(self._diagnosis([landed]))
        if found.verdict == wanted and re.search(match, found.summary):
            self._declared |= {name} if wanted != "pass" else set()
        elif wanted == "pass":
            raise AssertionError(self._diagnosis([found]))
        else:
            expected = f"expected the verdict {wanted!r} from {name}" + (
                f", matching {match!r}" if match else ""
            )
            raise AssertionError(self._diagnosis([found], expected))

    def _hold_to(self, name: str, budgets: dict[str, object]) -> None:
        """Judge one check again under a test's own budget, so that the reports agree with the test."""
        if not budgets:
            return
        plan = self._timeline.plan
        plan = plan.model_copy(update={"expect": Expect(**{**plan.expect.model_dump(), **budgets})})
        timeline = Timeline.read(self.folder, plan)
        if run_check(name, timeline) != self.checks[name]:
            self._timeline, self._result = timeline, judge(timeline)
            store.write_json(self.folder / store.PLAN, plan.model_dump(mode="json"))
            self._write_reports()

    def _not_passed(self) -> list[Finding]:
        return [check for check in self._result.checks if check.verdict in ("fail", "inconclusive")]

    def _diagnosis(self, findings: Iterable[Finding], headline: str = "") -> str:
        findings, result = list(findings), self._result
        skipped = findings[0].verdict == "skipped"
        lines = [
            headline
            or (f"{findings[0].name} was skipped, so it shows nothing" if skipped else result.summary)
        ]
        for found in findings:
            lines.append(f"{found.name}: {found.verdict}: {found.summary}")
            lines += [f"    {line}" for line in found.evidence[:_EVIDENCE_SHOWN] if line != found.summary]
        lines += [*result.log_tail, f"report: {self.report}"]
        return "\n".join([*lines, f"repeat: {result.repeat}"] if result.repeat else lines)

    def _write_reports(self) -> None:
        with without_collections():
            store.write_json(self.folder / store.RESULT, self._result)
            store.write_file(self.folder / junit.FILE, junit.for_run(self._result))
            store.write_file(self.folder / markdown.FILE, markdown.for_run(self._result))
            store.write_file(self.folder / trace.FILE, trace.for_run(self._timeline))
            store.write_file(self.report, html.run_page(self._timeline, self._result))
