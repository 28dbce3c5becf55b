"""Gathers every chaos test's runs, from xdist's workers too, into one page and one JUnit file."""

from __future__ import annotations

import contextlib
import os
import shlex
from pathlib import Path
from typing import Any

import pytest


class Reporter:
    def __init__(self, config: pytest.Config, folder: Path) -> None:
        self._config = config
        self._folder = folder
        self._tests: dict[str, dict[str, Any]] = {}
        self._written: list[Path] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # The report of a worker that crashed has no runs.
        if not hasattr(report, "chaos_runs") and report.nodeid not in self._tests:
            return
        test = self._tests.setdefault(report.nodeid, {"name": report.nodeid, "outcome": "unfinished"})
        test["runs"] = getattr(report, "chaos_runs", test.get("runs", []))
        if test["outcome"] != "failed" and (report.when == "call" or not report.passed):
            test["outcome"] = "xfailed" if report.skipped and hasattr(report, "wasxfail") else report.outcome
            test["message"] = (
                report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
            )

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        if not self._tests:
            return
        import msgspec

        from trainquake.controller.secrets import Redactor
        from trainquake.history.store import write_file
        from trainquake.report import html, junit, markdown
        from trainquake.report.invocation import TestRecord

        redactor = Redactor(dict(_job_variables(self._config.getoption("chaos_set"))))
        tests = msgspec.convert(list(self._tests.values()), list[TestRecord])
        for test in tests:
            test.message = redactor.text(test.message)
            if test.outcome == "unfinished":
                test.outcome, test.message = "failed", "pytest was stopped during this test"
        command = redactor.text(shlex.join(["pytest", *map(str, self._config.invocation_params.args)]))
        interrupted = exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._written = [self._folder / html.FILE, self._folder / junit.FILE]
        write_file(self._written[0], html.invocation_page(tests, command, interrupted))
        write_file(self._written[1], junit.for_invocation(tests))
        write_file(self._folder / markdown.FILE, markdown.for_invocation(tests, interrupted))
        # Not every file system has links, and `latest` may be somebody's folder.
        with contextlib.suppress(OSError):
            link = self._folder.with_name("latest")
            if link.is_symlink():
                link.unlink()
            os.symlink(self._folder.name, link)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._written:
            terminalreporter.section("trainquake reports")
            for path in self._written:
                terminalreporter.line(str(path))


def _job_variables(settings: list[str]) -> list[tuple[str, str]]:
    pairs = (setting.partition("=") for setting in settings)
    return [(key.rpartition(".")[2], value) for key, _, value in pairs if "env." in key.lower()]
