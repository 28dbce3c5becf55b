"""Follows an invocation, xdist's workers included, and keeps its reports true at every moment."""

from __future__ import annotations

import contextlib
import shlex
import sys
from typing import TYPE_CHECKING, Any

import pytest

from trainquake.pytest_plugin import intent
from trainquake.pytest_plugin.latest import InvocationFolder
from trainquake.pytest_plugin.selection import Selection, select, take_from_worker, uses_our_fixture

if TYPE_CHECKING:
    from trainquake.report.invocation import Invocation

_UNFINISHED = "pytest is still running, or was killed"


class Reporter:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.folder = InvocationFolder(intent.reports_folder(config))
        #: The plain form of each `TestRecord`, so that other projects never wait for our imports.
        self._tests: dict[str, dict[str, Any]] = {}
        #: The outcome of each running test so far. Its teardown may still fail it.
        self._outcomes: dict[str, str] = {}
        self._uncollected: list[pytest.CollectReport] = []
        self._is_collected = self._is_over = False
        self._interruption = ""
        self._callers_error = sys.exception()
        self._final: Invocation | None = None
        self._write_error: OSError | None = None
        if not intent.excludes_chaos_tests(config) and (
            self.folder.has_predecessor or intent.is_set_up_for_chaos(config)
        ):
            with contextlib.suppress(OSError):
                self.folder.open()
        config.add_cleanup(self._end_without_a_session)

    def dismiss(self) -> None:
        """This invocation turns out to have nothing to report."""
        self._is_over = True
        self.folder.withdraw()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._uncollected.append(report)

    def pytest_report_collectionfinish(self, items: list[pytest.Item]) -> list[str]:
        """pytest prints its own header before collection, when the tests' profiles are not known."""
        return self._header()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        # It is also called on the way out of an interruption, or of a mistake in a path or in `-k`.
        if self._error() is None:
            self._collected(select(filter(uses_our_fixture, session.items)), bool(session.items))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any, ids: list[str]) -> None:
        selection = take_from_worker(self.folder.path, node.gateway.id)
        if not self._is_collected:
            self._collected(selection, bool(ids))
            if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
                for line in self._header():
                    terminal.write_line(line)

    def _collected(self, selection: Selection, has_tests: bool) -> None:
        self._is_collected = True
        for report in self._uncollected:
            if (selection and report.failed) or self._was_a_chaos_file(report):
                record = {"name": report.nodeid or "collection", "outcome": report.outcome}
                self._tests[report.nodeid] = record | {"message": _message(report)}
        self._add(selection)
        if self._tests:
            self._write(_UNFINISHED)
        elif has_tests:
            self.folder.withdraw()

    def _was_a_chaos_file(self, report: pytest.CollectReport) -> bool:
        path = self._config.rootpath / report.fspath
        if self.folder.is_open and report.failed:
            return intent.may_hold_chaos_tests(path, self._config.rootpath)
        if self.folder.is_open:
            return intent.mentions("chaos", intent.python_files(path))
        is_excluded = intent.excludes_chaos_tests(self._config)
        return not is_excluded and all(intent.mentions(word, [path]) for word in ("chaos", "trainquake"))

    def _add(self, selection: Selection) -> None:
        for name, fields in selection.items():
            self._tests.setdefault(name, {"name": name, "outcome": "not run", **fields})

    def adopt(self, item: pytest.Item) -> None:
        """For a test that asks for the fixture only as it runs."""
        if item.nodeid not in self._tests:
            self._add(select([item]))
            self.pytest_runtest_logstart(item.nodeid)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if nodeid in self._tests:
            self._tests[nodeid]["outcome"] = "running"
            self._write(_UNFINISHED)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # The report of a worker that crashed has none of our fields, and no teardown follows it.
        name, fields = report.nodeid, getattr(report, "chaos", {})
        if fields:
            self._tests.setdefault(name, {"name": name, "outcome": "running"}).update(fields)
        if (test := self._tests.get(name)) is None:
            return
        if self._outcomes.get(name) != "failed" and (report.when == "call" or not report.passed):
            is_xfail = report.skipped and hasattr(report, "wasxfail")
            self._outcomes[name], test["message"] = (
                "xfailed" if is_xfail else report.outcome,
                _message(report),
            )
        if report.when not in ("setup", "call"):
            test["outcome"] = self._outcomes.pop(name, "not run")
            self._write(_UNFINISHED)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._interruption = str(excinfo.value) or "it was interrupted"

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._interruption = excinfo.exconly()

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        has_ended = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        has_left_tests = any(test["outcome"] in ("running", "not run") for test in self._tests.values())
        if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            self._end("no test was selected")
        elif has_ended and not has_left_tests:
            self._end("" if self._tests else "no test was run")
        else:
            cause = self._error() or self._interruption or session.shouldfail or session.shouldstop
            self._end(f"pytest was stopped early: {cause}" if cause else "pytest was stopped early")
        if self._final and self._final.untested:
            session.shouldfail = session.shouldfail or "trainquake: the trainer was not tested"
            if exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _end_without_a_session(self) -> None:
        """After a wrong option, or a conftest.py that cannot be imported."""
        if self._is_over:
            return
        if (error := self._error()) is None:
            self.dismiss()
        else:
            self._end(f"pytest could not start: {error}")

    def _error(self) -> BaseException | None:
        """The one that is ending pytest, which tells no hook of it."""
        return None if sys.exception() is self._callers_error else sys.exception()

    def _end(self, stopped: str) -> None:
        root, paths = self._config.rootpath, intent.targets(self._config)
        if not self._tests and not (
            self.folder.is_open and any(intent.may_hold_chaos_tests(path, root) for path in paths)
        ):
            self.dismiss()
            return
        self._is_over = True
        for test in self._tests.values():
            if test["outcome"] == "running":
                test.update(outcome="failed", message="pytest was stopped during this test")
        self._final = self._write(stopped)

    def _write(self, stopped: str) -> Invocation:
        from trainquake.report.files import write_invocation_reports

        invocation, self._write_error = self._invocation(stopped), None
        try:
            self.folder.open()
            write_invocation_reports(self.folder.path, invocation)
        except OSError as error:
            # The tests go on, and the last reports that could be written claim no verdict.
            self._write_error = error
        return invocation

    def _invocation(self, stopped: str) -> Invocation:
        import msgspec

        from trainquake.controller.secrets import Redactor
        from trainquake.report.invocation import Invocation, TestRecord

        settings = getattr(self._config.known_args_namespace, "chaos_set", [])
        words = ["pytest", *map(str, self._config.invocation_params.args)]
        redactor = Redactor(_job_variables([*settings, *words]))
        tests = msgspec.convert(list(self._tests.values()), list[TestRecord])
        for test in tests:
            test.message = redactor.text(test.message)
        return Invocation(
            tests, redactor.text(shlex.join(words)), self.folder.started, redactor.text(stopped)
        )

    def _header(self) -> list[str]:
        if not self._tests:
            return []
        from trainquake.report.text import printable

        return [printable(f"trainquake {line}") for line in self._invocation("").what_is_tested()]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._final is None:
            return
        from trainquake.report import html, junit
        from trainquake.report.text import printable

        terminalreporter.section("trainquake reports")
        for line in self._final.what_is_tested():
            terminalreporter.line(printable(line))
        for line in self._final.untested:
            terminalreporter.line(printable(line), red=True)
        if self._write_error:
            terminalreporter.line(f"the reports could not be written: {self._write_error}", red=True)
        else:
            terminalreporter.line(str(self.folder.path / html.FILE))
            terminalreporter.line(str(self.folder.path / junit.FILE))


def _message(report: pytest.TestReport | pytest.CollectReport) -> str:
    return report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext


def _job_variables(settings: list[str]) -> dict[str, str]:
    pairs = (setting.removeprefix("--chaos-set=").partition("=") for setting in settings)
    return {key.rpartition(".")[2]: value for key, _, value in pairs if "env." in key.lower()}
