"""A comparison in words and in rows, for the terminal, the page and the Markdown alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from trainquake.report.trends.comparison import Comparison
from trainquake.report.trends.figures import MEASURES
from trainquake.report.trends.night import ChangedCondition
from trainquake.report.trends.series import Series
from trainquake.words import counted, listed

GOODPUT = "goodput at the best pace"
HOW_TO_ACCEPT = (
    "if a change is meant, accept it with --accept TEST, or add its entry to the file of acceptances"
)
_MOST_DIFFERENCES = 12


def describe(changed: Sequence[ChangedCondition]) -> str:
    shown = [str(difference) for difference in changed[:_MOST_DIFFERENCES]]
    if rest := changed[_MOST_DIFFERENCES:]:
        shown.append(f"and {counted(len(rest), 'other')}")
    return "; ".join(shown)


def change_points(series: Series) -> Iterator[str]:
    """Figures that changed together share a line."""
    figures: dict[tuple[str, bool, str], list[str]] = {}
    for regression in series.regressions:
        for point in regression.change_points:
            key = point.night, point.is_gradual, describe(point.changed)
            figures.setdefault(key, []).append(regression.figure)
    for (night, is_gradual, changed), names in sorted(figures.items()):
        when = f"crept up from about {night}" if is_gradual else f"changed on {night}"
        yield f"{listed(names)} {when}, with {changed or 'no change that was recorded'}"


def notes(comparison: Comparison) -> Iterator[str]:
    """What a reader should know, though it is not red."""
    yield from (f"warning: {warning}" for warning in comparison.warnings)
    for series in comparison.series:
        if not series.is_gone:
            yield from (f"watch: {series.name}: {text}" for text in series.suspicions)
        elif series.regressions:
            figures = listed(regression.figure for regression in series.regressions)
            last = series.nights[-1].started
            yield f"gone: {series.name} has not run since {last}, when its {figures} had regressed"


def overview(comparison: Comparison) -> list[list[str]]:
    """A heading, and the latest figures of each test."""
    rows = [["test", "status", "nights", *(measure.title for measure in MEASURES), GOODPUT]]
    for series in comparison.series:
        values = {trend.measure: trend.values[-1] for trend in series.trends}
        shown = (
            "" if (value := values.get(measure)) is None else measure.show(value) for measure in MEASURES
        )
        rows.append(
            [series.name, series.status, str(len(series.nights)), *shown, percent(series.goodput[-1])]
        )
    return rows


def latest_nights(series: Series, most: int) -> list[list[str]]:
    """A heading, and a row for each night."""
    rows = [["started", "verdict", *(trend.title for trend in series.trends), GOODPUT, "what changed"]]
    for index, night in list(enumerate(series.nights))[-most:]:
        values = ((trend.measure, trend.values[index]) for trend in series.trends)
        shown = ("" if value is None else measure.show(value) for measure, value in values)
        changed = describe(series.changed_on(index))
        rows.append([night.started, night.outcome, *shown, percent(series.goodput[index]), changed])
    return rows


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"
