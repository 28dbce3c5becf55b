"""Sets stored runs beside each other: night after night, or one orchestrator against another."""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from trainquake.judge.result import Result
from trainquake.judge.verdict import RunVerdict
from trainquake.report.text import what_was_tested
from trainquake.words import seconds

#: A change counts if it is beyond this many standard deviations of the earlier runs, and beyond a floor.
DEVIATIONS = 3


def _recovery(result: Result) -> float | None:
    times = [
        each.recovery.seconds for each in result.faults if each.recovery and each.recovery.seconds is not None
    ]
    return statistics.median(times) if times else None


def _stall(result: Result) -> float | None:
    return next(
        (check.figures["longest_stall"] for check in result.checks if "longest_stall" in check.figures),
        None,
    )


@dataclass(frozen=True)
class Measure:
    name: str
    of: Callable[[Result], float | None]
    show: Callable[[float], str]
    #: 1 if more is worse, and -1 if less is.
    worse: int
    #: The least change that counts, given the usual value.
    floor: Callable[[float], float]


MEASURES = (
    Measure("median recovery", _recovery, seconds, 1, lambda usual: max(0.5, 0.25 * usual)),
    Measure("longest stall", _stall, seconds, 1, lambda usual: max(0.5, 0.25 * usual)),
    Measure(
        "goodput",
        lambda result: result.goodput.share if result.steps else None,
        "{:.1%}".format,
        -1,
        lambda _: 0.05,
    ),
)


@dataclass
class Night:
    """What became of one scenario, or of one test, on one occasion."""

    #: The same from night to night.
    name: str
    started: str
    verdict: RunVerdict
    summary: str
    #: None for `resume`, which has no figures, and for a test that got no run as far as a result.
    result: Result | None = None
    #: Whether its test passed, where that is known. A test may expect a failure, or fail a run that passed.
    test_passed: bool | None = None
    #: What became of its test, if that did not pass.
    test_problem: str = ""

    @classmethod
    def of(cls, name: str, result: Result) -> Night:
        return cls(name, result.started, result.verdict, result.summary, result)


@dataclass
class Trend:
    measure: Measure
    values: list[float | None]
    #: The median of the earlier runs that passed, and how far from it the last may be.
    usual: float | None = None
    noise: float = 0.0
    regressed: bool = False


@dataclass
class Series:
    """The runs of one scenario under one orchestrator, oldest first."""

    name: str
    nights: list[Night]
    trends: list[Trend] = field(default_factory=list)
    #: For each run, what differs from the one before it.
    changes: list[list[str]] = field(default_factory=list)
    regressions: list[str] = field(default_factory=list)


@dataclass
class Comparison:
    series: list[Series]
    #: For each scenario that was run under several orchestrators, the latest run of each.
    rivals: dict[str, list[Result]]
    #: Why the latest pytest invocation did not run all its tests, if it did not.
    stopped: str = ""

    @property
    def regressions(self) -> list[str]:
        found = [f"{each.name}: {text}" for each in self.series for text in each.regressions]
        return [f"the latest pytest invocation: {self.stopped}", *found] if self.stopped else found


def compare(nights: Sequence[Night], stopped: str = "") -> Comparison:
    groups: dict[str, dict[str, list[Night]]] = defaultdict(lambda: defaultdict(list))
    in_order = sorted(nights, key=lambda night: night.started)
    # A night with no result belongs with the latest run of its name.
    usual = {night.name: night.result.orchestrator for night in in_order if night.result}
    for night in in_order:
        orchestrator = night.result.orchestrator if night.result else usual.get(night.name, "")
        groups[night.name][orchestrator].append(night)
    series, rivals = [], {}
    for name, group in sorted(groups.items()):
        for orchestrator, runs in group.items():
            if len(runs) > 1:
                series.append(_series(f"{name} ({orchestrator})" if len(group) > 1 else name, runs))
        if len(group) > 1:
            rivals[name] = [[run.result for run in runs if run.result][-1] for runs in group.values()]
    return Comparison(sorted(series, key=lambda each: not each.regressions), rivals, stopped)


def _series(name: str, nights: list[Night]) -> Series:
    *earlier, last = nights
    changes = [list(_changes(before.result, after.result)) for before, after in itertools.pairwise(nights)]
    series = Series(name, nights, changes=[[], *changes])
    has_passed = any(night.verdict == "pass" for night in earlier)
    if last.verdict != "pass" and has_passed:
        series.regressions.append(f"it has passed before, and now is {last.verdict}: {last.summary}")
    elif last.test_passed is False and any(_was_good(night) for night in earlier):
        series.regressions.append(f"it has passed before, and now {last.test_problem}")
    if not any(night.result for night in nights):
        return series
    for measure in MEASURES:
        values = [measure.of(night.result) if night.result else None for night in nights]
        series.trends.append(trend := Trend(measure, values))
        known = [
            value
            for value, each in zip(trend.values, earlier, strict=False)
            if value is not None and each.verdict == "pass"
        ]
        if not known or (value := trend.values[-1]) is None:
            continue
        trend.usual = statistics.median(known)
        # Few runs say little about the noise, so the floor is wider until there are three.
        floor = measure.floor(trend.usual) * (1 if len(known) > 2 else 2)
        trend.noise = max(floor, DEVIATIONS * statistics.stdev(known) if len(known) > 1 else 0.0)
        if (value - trend.usual) * measure.worse > trend.noise:
            trend.regressed, show = True, measure.show
            series.regressions.append(
                f"{measure.name} is {show(value)},"
                f" against the usual {show(trend.usual)} ± {show(trend.noise)}"
            )
    return series


def _was_good(night: Night) -> bool:
    return night.verdict == "pass" if night.test_passed is None else night.test_passed


def _changes(before: Result | None, after: Result | None) -> Iterator[str]:
    if before is None or after is None:
        return
    was, now = (what_was_tested(result).get("trainer") for result in (before, after))
    if was and now and was != now:
        yield f"trainer {was} → {now}"
    old, new = _versions(before), _versions(after)
    for name in sorted(old.keys() | new.keys()):
        if old[name] != new[name]:
            yield f"{name} {'/'.join(sorted(old[name])) or 'none'} → {'/'.join(sorted(new[name])) or 'none'}"


def _versions(result: Result) -> dict[str, set[str]]:
    found = defaultdict(set)
    for host in result.hosts:
        for name, version in (*host.versions.items(), *(("GPU", gpu) for gpu in host.gpus)):
            found[name].add(version)
    return found
