"""What `chaos.resume` returns."""

from __future__ import annotations

import re
from pathlib import Path

from trainquake.report import html
from trainquake.report.invocation import JudgedResume
from trainquake.report.resume import ResumeResult, conclusion, describe


class ResumeReport:
    """The outcome of all the tries.

    Attributes:
        verdict: One of "pass", "fail" or "inconclusive".
        summary: One sentence on why.
        findings: Each cause, with its `severity`, `cause`, `summary`, `operation`, `line` and `repeat`.
        folder: Where its reports are.
    """

    def __init__(self, folder: Path, result: ResumeResult) -> None:
        self.folder, self._result = folder, result
        self.verdict, self.summary, self.findings = result.verdict, result.summary, list(result.findings)
        self._declared = False

    def assert_passed(self) -> None:
        """Every try was made, and none failed."""
        __tracebackhide__ = True
        if self.verdict != "pass":
            raise AssertionError(self._diagnosis(self.summary))

    def assert_fails(self, *, match: str = "") -> None:
        """Some try failed. That then does not fail the test.

        Args:
            match: A regular expression that must be found in the description of a failure.
        """
        __tracebackhide__ = True
        failures = ("\n".join(describe(each)) for each in self.findings if each.severity == "fail")
        if not any(re.search(match, each) for each in failures):
            raise AssertionError(
                self._diagnosis("expected a failure" + f" that matches {match!r}" * bool(match))
            )
        self._declared = True

    def _judged(self) -> JudgedResume:
        return JudgedResume(
            folder=self.folder.name,
            command=self._result.command,
            verdict=self.verdict,
            summary=self.summary,
            details="\n".join(conclusion(self._result)),
            seconds=self._result.seconds,
            declared=self._declared,
        )

    def _diagnosis(self, headline: str) -> str:
        return "\n".join([headline, *conclusion(self._result), f"report: {self.folder / html.FILE}"])
