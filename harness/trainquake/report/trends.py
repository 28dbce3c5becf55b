"""Sets stored runs beside each other: night after night, or one orchestrator against another."""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from trainquake.checks.result import Result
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
    results: list[Result]
    trends: list[Trend] = field(default_factory=list)
    #: For each run, what differs from the one before it.
    changes: list[list[str]] = field(default_factory=list)
    regressions: list[str] = field(default_factory=list)


@dataclass
class Comparison:
    series: list[Series]
    #: For each scenario that was run under several orchestrators, the latest run of each.
    rivals: dict[str, list[Result]]

    @property
    def regressions(self) -> list[str]:
        return [f"{each.name}: {text}" for each in self.series for text in each.regressions]


def compare(results: Sequence[tuple[str, Result]]) -> Comparison:
    """Each result comes with the name that its scenario has from night to night."""
    groups: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for name, result in sorted(results, key=lambda each: each[1].started):
        groups[name][result.orchestrator].append(result)
    series = [
        _series(name + f" ({orchestrator})" * (len(group) > 1), runs)
        for name, group in sorted(groups.items())
        for orchestrator, runs in group.items()
        if len(runs) > 1
    ]
    rivals = {name: [runs[-1] for runs in group.values()] for name, group in groups.items() if len(group) > 1}
    return Comparison(sorted(series, key=lambda each: not each.regressions), rivals)


def _series(name: str, results: list[Result]) -> Series:
    *earlier, last = results
    series = Series(
        name,
        results,
        changes=[[], *(list(_changes(a, b)) for a, b in itertools.pairwise(results))],
    )
    if last.verdict != "pass" and any(each.verdict == "pass" for each in earlier):
        series.regressions.append(f"it has passed before, and now is {last.verdict}: {last.summary}")
    for measure in MEASURES:
        series.trends.append(trend := Trend(measure, [measure.of(each) for each in results]))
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


def _changes(before: Result, after: Result) -> Iterator[str]:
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
