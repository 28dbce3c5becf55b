"""`--chaos-max-dead-jobs`: on a broken cluster, each further test would only wait for its timeouts."""

from __future__ import annotations

from typing import Any

import pytest


class DeadJobs:
    def __init__(self, most: int) -> None:
        if most < 1:
            raise pytest.UsageError(f"--chaos-max-dead-jobs is {most}, and must be 1 or more")
        self._most, self._in_a_row = most, 0
        self._session: Any = None

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        # With workers, it is xdist's session that hands out the tests.
        self._session = session.config.pluginmanager.get_plugin("dsession") or session

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        record = getattr(report, "chaos", {})
        if report.when != "call" or report.skipped or not record:
            return
        has_trained = record["resumes"] or any(run["result"]["steps"] for run in record["runs"])
        self._in_a_row = 0 if report.passed or has_trained else self._in_a_row + 1
        if self._in_a_row >= self._most:
            self._session.shouldstop = f"no job committed a step in {self._in_a_row} tests in a row"
