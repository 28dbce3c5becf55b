"""Reads what `trainquake compare` is given: the folders of runs, of `resume`, and of pytest invocations."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from trainquake.errors import BadInput
from trainquake.history import store
from trainquake.history.events import FORMAT
from trainquake.judge.result import Result
from trainquake.judge.verdict import RunVerdict
from trainquake.report import invocation, junit, markdown, trend_files
from trainquake.report.invocation import StoredInvocation, StoredTest
from trainquake.report.text import describe_trainer
from trainquake.report.trends.comparison import Roster, rivals_among
from trainquake.report.trends.kept import Nights
from trainquake.report.trends.night import Night, versions_of
from trainquake.runs.run import open_run
from trainquake.scenario.migration import migrated_plan

_DEEPEST = 2
_TRIES = "tries"
#: The outcomes of a test that are no pass. One that its user skipped, or that was not reached, says nothing.
_PROBLEMS = {"failed": "its test fails", "running": "its test did not finish", "unfit": "its test is skipped"}
_Decoded = TypeVar("_Decoded")


class _ResumeVerdict(msgspec.Struct):
    """Of the keys that `resume` stores, those without a default are in every release's result."""

    verdict: RunVerdict
    summary: str
    command: list[str]
    strict: bool
    findings: list[dict[str, Any]] = []
    quick: bool = False


class StoredNights:
    def __init__(self, sources: Iterable[Path]) -> None:
        #: By their real paths, since `latest` is a link to one of the others.
        self._nights: dict[Path, Night] = {}
        self._invocations: dict[Path, StoredInvocation] = {}
        #: The latest of each name and orchestrator. All of a year's would fill the memory.
        self._results: dict[tuple[str, str], Result] = {}
        for source in sources:
            if not self._read(source.resolve(), 0):
                problem = "has no run folder in it" if source.is_dir() else "no such folder"
                if trend_files.is_output(source):
                    problem = "is an earlier output of trainquake compare; give it as --out"
                raise BadInput(problem, str(source))
        for folder, stored in self._invocations.items():
            for test in stored.tests:
                self._add_test(folder, stored, test)
        for folder, night in self._nights.items():
            if folder.parent in self._invocations:
                night.invocation = self._invocations[folder.parent].started

    @property
    def nights(self) -> Nights:
        # A copy of `latest` is the same invocation again.
        rosters = {stored.started: _roster(stored) for stored in self._invocations.values()}
        runs = {
            (night.name, night.invocation) if night.invocation else folder: night
            for folder, night in self._nights.items()
        }
        return Nights(list(runs.values()), list(rosters.values()))

    @property
    def rivals(self) -> dict[str, list[Result]]:
        return rivals_among((name, result) for (name, _), result in self._results.items())

    def _read(self, folder: Path, depth: int) -> bool:
        """Whether there was anything in it. What is inside a run, such as its baselines, is no night."""
        if (folder / store.PLAN).is_file():
            self._add_run(folder)
            return True
        if night := _night_of_resume(folder):
            self._nights[folder] = night
            return True
        if (folder / invocation.FILE).is_file():
            if (stored := _decode(folder / invocation.FILE, StoredInvocation)) is None:
                raise BadInput("is damaged", str(folder / invocation.FILE))
            _check_time(stored.started, folder / invocation.FILE)
            self._invocations[folder] = stored
        inner = sorted(folder.glob("*/")) if depth < _DEEPEST else []
        found = [
            self._read(path.resolve() if path.is_symlink() else path, depth + 1)
            for path in inner
            if path.is_dir()
        ]
        return any(found) or folder in self._invocations

    def _add_run(self, folder: Path) -> None:
        result = _decode(folder / store.RESULT, Result)
        if result is None or result.format != FORMAT:
            # An earlier release wrote it, or its run was cut short.
            result = open_run(folder).result
        # A test may make several runs, and two files may have tests of one name. Its folders tell them apart.
        name = folder.name if result.repeat.startswith("pytest ") else result.name
        night = self._nights[folder] = Night.of(name, result, _plan_in(folder))
        night.started = _check_time(
            night.started or _last_changed(folder / store.PLAN), folder / store.RESULT
        )
        if self._results.setdefault(key := (name, result.orchestrator), result).started <= result.started:
            self._results[key] = result

    def _add_test(self, folder: Path, stored: StoredInvocation, test: StoredTest) -> None:
        has_passed = test.outcome in ("passed", "xfailed")
        if not test.folder or not (has_passed or test.outcome in _PROBLEMS):
            return
        problem = "" if has_passed else ": ".join(filter(None, (_PROBLEMS[test.outcome], test.cause)))
        verdict: RunVerdict = "pass" if has_passed else "fail" if test.outcome == "failed" else "inconclusive"
        started = _to_the_second(datetime.fromisoformat(stored.started))
        first = self._nights.setdefault(folder / test.folder, Night(test.folder, started, verdict))
        # Two tests may have one name.
        first.test_problem = first.test_problem or problem
        runs = [night for name in test.folders if (night := self._nights.get(folder / name))]
        # All its runs, since a test may try several times for the failure that it expects.
        if test.outcome == "xfailed" or (has_passed and any(night.verdict != "pass" for night in runs)):
            for night in runs:
                night.is_expected_to_fail = not night.test_problem


def _roster(stored: StoredInvocation) -> Roster:
    uncollected = (
        f"{test.name} could not be collected: {test.cause}"
        for test in stored.tests
        if test.outcome == "failed" and not test.folder
    )
    has_problems = any(test.outcome in _PROBLEMS for test in stored.tests)
    untested = "no test ran a job" if stored.verdict == "inconclusive" and not has_problems else ""
    return Roster(
        stored.started,
        tests=[name for test in stored.tests for name in test.folders],
        skipped=[name for test in stored.tests if test.outcome == "skipped" for name in test.folders],
        stopped=next(uncollected, stored.stopped or untested),
    )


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
    plan = _plan_in(plans[0].parent) if plans else {}
    conditions = {key: str(plan[key]) for key in ("commit", "label") if plan.get(key)}
    conditions |= {"trainer": describe_trainer(found.command), "strict": str(found.strict).lower()}
    conditions |= {"quick": "true"} if found.quick else {}
    if plans and (first := _decode(plans[0].parent / store.RESULT, Result)):
        conditions |= versions_of(first)
    summary = "" if found.verdict == "pass" else found.summary
    causes = [str(each.get("cause")) for each in found.findings if each.get("severity") == "fail"]
    return Night(name, _check_time(started, dated), found.verdict, summary, causes, conditions=conditions)


def _plan_in(folder: Path) -> dict[str, Any]:
    """As plain data, which is far quicker to read. Empty if it is damaged."""
    return migrated_plan(_decode(folder / store.PLAN, dict[str, Any]) or {})


def _check_time(started: str, source: Path) -> str:
    try:
        if datetime.fromisoformat(started).tzinfo:
            return started
    except ValueError:
        pass
    raise BadInput(f"is damaged: {started[:40]!r} is no time with a zone", str(source))


def _decode(path: Path, kind: type[_Decoded]) -> _Decoded | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, ValueError):
        return None


def _last_changed(path: Path) -> str:
    return _to_the_second(datetime.fromtimestamp(path.stat().st_mtime, UTC))


def _to_the_second(moment: datetime) -> str:
    return moment.isoformat(timespec="seconds")
