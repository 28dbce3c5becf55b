"""Sets stored runs beside each other: night after night, or one orchestrator against another."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import msgspec

from trainquake.judge.result import Result
from trainquake.judge.verdict import RunVerdict, overall
from trainquake.report.trends.accepted import Acceptance
from trainquake.report.trends.night import Night
from trainquake.report.trends.series import Regression, Series
from trainquake.words import counted

#: What has not run for this long before the latest run is gone. A weekly test is not.
_GONE_AFTER = timedelta(days=8)


class Roster(msgspec.Struct, omit_defaults=True):
    """A pytest invocation."""

    started: str
    #: The names of the nights that its tests had, or would have had if it had not stopped.
    tests: list[str] = []
    #: Those that their user has skipped.
    skipped: list[str] = []
    #: Why it did not run all its tests, or tested nothing.
    stopped: str = ""


@dataclass
class Comparison:
    series: list[Series] = field(default_factory=list)
    #: For each scenario that was run under several orchestrators, the latest run of each.
    rivals: dict[str, list[Result]] = field(default_factory=dict)
    #: Why the latest pytest invocation did not run all its tests, if it did not.
    stopped: str = ""
    warnings: list[str] = field(default_factory=list)

    @property
    def red(self) -> list[Series]:
        return [series for series in self.series if series.regressions and not series.is_gone]

    @property
    def regressions(self) -> list[Regression]:
        return [regression for series in self.red for regression in series.regressions]

    @property
    def is_red(self) -> bool:
        return bool(self.stopped or self.regressions)

    @property
    def verdict(self) -> RunVerdict:
        """With no trends, that of the runs which were made to be set side by side."""
        if self.series or self.stopped:
            return "fail" if self.is_red else "pass"
        return overall(result.verdict for results in self.rivals.values() for result in results)

    @property
    def has_trends(self) -> bool:
        return any(len(series.nights) > 1 for series in self.series)

    @property
    def headline(self) -> str:
        if self.is_red:
            return counted(len(self.regressions) + bool(self.stopped), "regression")
        if self.has_trends:
            return "no regression"
        return "side by side" if self.rivals else "nothing to compare with yet"


def compare(
    nights: Iterable[Night],
    rosters: Iterable[Roster] = (),
    accepted: Sequence[Acceptance] = (),
    confirms: bool = False,
) -> Comparison:
    # Runs give their time to the second, and their invocations more exactly.
    in_order = sorted(nights, key=lambda night: (datetime.fromisoformat(night.started), night.invocation))
    invocations = sorted(rosters, key=lambda roster: roster.started)
    found = Comparison(stopped=_stopped(in_order, invocations))
    for name, runs in _grouped(in_order).items():
        found.series.append(series := Series(name, runs, accepted, confirms))
        series.is_gone = _is_gone(runs[-1], in_order[-1], invocations)
    found.series.sort(key=lambda series: (series.is_gone, not series.regressions, series.name))
    found.warnings = [
        f"the acceptance of {entry.test!r} matches no test"
        for entry in accepted
        if not any(entry in series.accepted for series in found.series)
    ]
    if in_order and datetime.fromisoformat(latest := in_order[-1].started) > datetime.now(UTC) + timedelta(
        days=1
    ):
        found.warnings.append(f"a run is dated {latest}, which is in the future, and it counts as the latest")
    return found


def rivals_among(runs: Iterable[tuple[str, Result]]) -> dict[str, list[Result]]:
    """Of pairs of a name and a result."""
    latest: dict[str, dict[str, Result]] = defaultdict(dict)
    for name, result in sorted(runs, key=lambda run: run[1].started):
        latest[name][result.orchestrator] = result
    return {name: list(results.values()) for name, results in sorted(latest.items()) if len(results) > 1}


def _grouped(nights: list[Night]) -> dict[str, list[Night]]:
    # A night with no result belongs with the latest run of its name.
    usual = {night.name: night.orchestrator for night in nights if night.orchestrator}
    groups: dict[str, dict[str, list[Night]]] = defaultdict(lambda: defaultdict(list))
    for night in nights:
        night.orchestrator = night.orchestrator or usual.get(night.name, "")
        groups[night.name][night.orchestrator].append(night)
    return {
        f"{name} ({orchestrator})" if len(group) > 1 else name: runs
        for name, group in groups.items()
        for orchestrator, runs in group.items()
    }


def _stopped(nights: list[Night], invocations: list[Roster]) -> str:
    """The missing tests of the latest invocation must not pass for unchanged ones."""
    if not invocations:
        return ""
    latest = invocations[-1]
    # A suite that is no longer run under pytest must not stay red for ever.
    is_gone = nights and _is_long_before(latest.started, nights[-1].started)
    return "" if is_gone else latest.stopped


def _is_long_before(moment: str, latest: str) -> bool:
    return datetime.fromisoformat(latest) - datetime.fromisoformat(moment) > _GONE_AFTER


def _is_gone(last: Night, newest: Night, invocations: list[Roster]) -> bool:
    """Another suite's invocation, or one that was cut short, says nothing of a test that it lacks."""
    companions: set[str] = set()
    is_gone = _is_long_before(last.started, newest.started)
    for roster in invocations if last.invocation else ():
        if roster.started == last.invocation:
            companions = set(roster.tests)
            # It was skipped after its run.
            is_gone |= last.name in roster.skipped
        elif roster.started > last.invocation and not roster.stopped:
            is_gone |= last.name in roster.skipped or (
                last.name not in roster.tests and not companions.isdisjoint(roster.tests)
            )
    return is_gone
