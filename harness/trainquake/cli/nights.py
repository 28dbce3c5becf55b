"""Reads what `trainquake compare` is given: the folders of runs, of `resume`, and of pytest invocations."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

import msgspec

from trainquake.errors import BadInput
from trainquake.history import store
from trainquake.history.events import FORMAT
from trainquake.judge.result import Result
from trainquake.judge.verdict import RunVerdict
from trainquake.report import invocation, junit, markdown
from trainquake.report.invocation import StoredInvocation, StoredTest
from trainquake.report.text import describe_trainer
from trainquake.report.trends import Night
from trainquake.runs.run import open_run

_DEEPEST = 2
_TRIES = "tries"
#: The outcomes of a test that are no pass. One that its user skipped, or that was not reached, says nothing.
_PROBLEMS = {"failed": "its test fails", "running": "its test did not finish", "unfit": "its test is skipped"}
_Decoded = TypeVar("_Decoded")


class _ResumeVerdict(msgspec.Struct):
    """The keys that every release's `resume` has stored."""

    verdict: RunVerdict
    summary: str
    command: list[str]
    strict: bool


class StoredNights:
    def __init__(self, sources: Iterable[Path]) -> None:
        #: By their real paths, since `latest` is a link to one of the others.
        self._nights: dict[Path, Night] = {}
        self._invocations: dict[Path, StoredInvocation] = {}
        for source in sources:
            if not self._read(source.resolve(), 0):
                problem = "has no run folder in it" if source.is_dir() else "no such folder"
                raise BadInput(problem, str(source))
        for folder, stored in self._invocations.items():
            for test in stored.tests:
                self._add_test(folder, stored, test)

    @property
    def nights(self) -> list[Night]:
        # Runs give their time to the second, and their invocations more exactly.
        def started(folder: Path) -> str:
            return self._invocations[folder.parent].started if folder.parent in self._invocations else ""

        return [self._nights[folder] for folder in sorted(self._nights, key=started)]

    @property
    def stopped(self) -> str:
        """Why the latest invocation stopped short. Its missing tests must not pass for unchanged ones."""
        if not self._invocations:
            return ""
        folder, latest = max(self._invocations.items(), key=lambda pair: pair[1].started)
        others = [night.started for path, night in self._nights.items() if path.parent != folder]
        if not others or max(others) > latest.started:
            return ""
        uncollected = (
            f"{test.name} could not be collected: {test.cause}"
            for test in latest.tests
            if test.outcome == "failed" and not test.folder
        )
        has_problems = any(test.outcome in _PROBLEMS for test in latest.tests)
        untested = "no test ran a job" if latest.verdict == "inconclusive" and not has_problems else ""
        return next(uncollected, latest.stopped or untested)

    def _read(self, folder: Path, depth: int) -> bool:
        """Whether there was anything in it. What is inside a run, such as its baselines, is no night."""
        if (folder / store.PLAN).is_file():
            self._nights[folder] = _night_of_run(folder)
            return True
        if night := _night_of_resume(folder):
            self._nights[folder] = night
            return True
        if (folder / invocation.FILE).is_file():
            if (stored := _decode(folder / invocation.FILE, StoredInvocation)) is None:
                raise BadInput("is damaged", str(folder / invocation.FILE))
            self._invocations[folder] = stored
        inner = sorted(folder.glob("*/")) if depth < _DEEPEST else []
        found = [self._read(path.resolve(), depth + 1) for path in inner if path.is_dir()]
        return any(found) or folder in self._invocations

    def _add_test(self, folder: Path, stored: StoredInvocation, test: StoredTest) -> None:
        has_passed = test.outcome in ("passed", "xfailed")
        if not test.folder or not (has_passed or test.outcome in _PROBLEMS):
            return
        problem = "" if has_passed else ": ".join(filter(None, (_PROBLEMS[test.outcome], test.cause)))
        verdict: RunVerdict = "pass" if has_passed else "fail" if test.outcome == "failed" else "inconclusive"
        night = self._nights.setdefault(folder / test.folder, Night(test.folder, "", verdict, problem))
        night.started = night.started or _to_the_second(datetime.fromisoformat(stored.started))
        # Two tests may have one name.
        if night.test_passed is not False:
            night.test_passed, night.test_problem = has_passed, problem


def _night_of_run(folder: Path) -> Night:
    result = _decode(folder / store.RESULT, Result)
    if result is None or result.format != FORMAT:
        # An earlier release wrote it, or its run was cut short.
        result = open_run(folder).result
    # A test may make several runs, and two files may have tests of one name. Its folders tell them apart.
    night = Night.of(folder.name if result.repeat.startswith("pytest ") else result.name, result)
    night.started = night.started or _last_changed(folder / store.PLAN)
    return night


def _night_of_resume(folder: Path) -> Night | None:
    plans = sorted(folder.glob(f"{_TRIES}/*/{store.PLAN}"))
    if found := _decode(folder / store.RESULT, _ResumeVerdict):
        dated = folder / store.RESULT
    elif plans:
        command = list(store.read_plan(plans[0].parent).job.command or ())
        found, dated = _ResumeVerdict("inconclusive", "it did not finish", command, False), plans[0]
    else:
        return None
    # A copy of the folder has lost its files' times, and the history of a try has not.
    starts = (next(store.read_history(plan.parent), None) for plan in plans)
    started = next(filter(None, (getattr(start, "started", "") for start in starts)), _last_changed(dated))
    is_a_test = all((folder.parent / name).is_file() for name in (markdown.FILE, junit.FILE))
    name = folder.name if is_a_test else f"resume -- {describe_trainer(found.command)}"
    return Night(name, started, found.verdict, found.summary)


def _decode(path: Path, kind: type[_Decoded]) -> _Decoded | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, ValueError):
        return None


def _last_changed(path: Path) -> str:
    return _to_the_second(datetime.fromtimestamp(path.stat().st_mtime, UTC))


def _to_the_second(moment: datetime) -> str:
    return moment.isoformat(timespec="seconds")
