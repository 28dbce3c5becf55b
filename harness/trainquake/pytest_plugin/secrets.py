"""Takes secrets out of what pytest itself prints and stores about a chaos test."""

from __future__ import annotations

import pytest

from trainquake.controller.secrets import Redactor


def hide_secrets(report: pytest.TestReport) -> None:
    """Call this in the process that ran the test, since no other knows its jobs' secrets."""
    redactor = Redactor.of_this_process()
    if isinstance(report.longrepr, tuple):
        file, line, reason = report.longrepr
        report.longrepr = (file, line, redactor.text(reason))
    elif report.longrepr is not None:
        # The crash's message may be longer than what `--tb` lets the traceback show.
        if crash := getattr(report.longrepr, "reprcrash", None):
            crash.message = redactor.text(crash.message)
        if (hidden := redactor.text(report.longreprtext)) != report.longreprtext:
            report.longrepr = hidden
    report.sections = [(title, redactor.text(text)) for title, text in report.sections]
    if hasattr(report, "wasxfail"):
        report.wasxfail = redactor.text(report.wasxfail)
