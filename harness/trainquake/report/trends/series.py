"""One test's nights: each figure's trend, and what has regressed."""

from __future__ import annotations

import bisect
import functools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

import msgspec

from trainquake.history.goodput import share_at_pace
from trainquake.report.trends.accepted import VERDICT, Acceptance, matches
from trainquake.report.trends.detection import Detector
from trainquake.report.trends.figures import LOSS, LOST, MEASURES, STEP, WORK, Measure
from trainquake.report.trends.night import ChangedCondition, Night, differences
from trainquake.words import counted

#: A red figure's level is the median of this many nights at most.
_LATEST = 5


class ChangePoint(msgspec.Struct):
    #: When the first run that it affected started. For a creep, that is an estimate.
    night: str
    is_gradual: bool
    #: What differs from the run before. For a creep, up to the night on which it turned red.
    changed: list[ChangedCondition]


class Regression(msgspec.Struct, kw_only=True):
    test: str
    #: A figure's name, or "verdict".
    figure: str
    summary: str
    usual: float | None = None
    latest: float | None = None
    #: The night on which it began, and any on which it got worse still.
    change_points: list[ChangePoint]
    #: The `since` that accepts it.
    accept_since: str


@dataclass
class Trend:
    measure: Measure
    title: str
    #: For each night of the series.
    values: list[float | None]
    #: The nights that the detector was given.
    judged: list[int]
    detector: Detector

    @property
    def red_from(self) -> int | None:
        return self.judged[self.detector.shift.began] if self.detector.shift else None


class Series:
    """The runs of one test or scenario under one orchestrator, oldest first."""

    def __init__(
        self, name: str, nights: list[Night], accepted: Sequence[Acceptance], confirms: bool
    ) -> None:
        self.name, self.nights, self._confirms = name, nights, confirms
        self._started = [datetime.fromisoformat(night.started).timestamp() for night in nights]
        self.accepted = [entry for entry in accepted if self.is_called(entry.test)]
        self.trends = [trend for measure in MEASURES if (trend := self._trend(measure))]
        #: Whether it has left the suite, or is skipped on purpose.
        self.is_gone = False
        found = [self._failure(), *map(self._worse, self.trends)]
        #: Even if it is gone.
        self.regressions = [] if nights[-1].is_expected_to_fail else [each for each in found if each]

    @property
    def status(self) -> str:
        if self.is_gone:
            return "gone"
        return "regressed" if self.regressions else self.nights[-1].outcome

    def is_called(self, pattern: str) -> bool:
        # Its name gains the orchestrator as soon as another one has run it too.
        latest = self.nights[-1]
        return any(matches(pattern, name) for name in (latest.name, f"{latest.name} ({latest.orchestrator})"))

    @property
    def suspicions(self) -> Iterator[str]:
        for trend in self.trends:
            if trend.judged[-1:] == [len(self.nights) - 1] and trend.detector.suspect_from is not None:
                yield f"{_against_the_usual(trend)}; it turns red if that lasts"

    def acceptances(self, reason: str = "") -> list[Acceptance]:
        """For its regressions, and for the figures that the same change is about to turn red."""
        since = {regression.figure: regression.accept_since for regression in self.regressions}
        nights = {point.night for regression in self.regressions for point in regression.change_points}
        for trend in self.trends:
            suspect = trend.detector.suspect_from
            if suspect is not None and (started := self.nights[trend.judged[suspect]].started) in nights:
                since[trend.measure.name] = started
        return [
            Acceptance(test=self.name, figure=figure, since=datetime.fromisoformat(started), reason=reason)
            for figure, started in since.items()
        ]

    @functools.cached_property
    def goodput(self) -> list[float | None]:
        """With every step worth the quickest night's, and with the usual number of steps."""
        known = [
            night.figures for night in self.nights if night.has_sound_figures and night.figures.get(STEP.name)
        ]
        if not known:
            return [None] * len(self.nights)
        steps, best = statistics.median(own[WORK] for own in known), min(own[STEP.name] for own in known)
        return [
            share_at_pace(steps, best, night.figures[STEP.name], night.figures[LOST.name])
            if night.has_sound_figures and night.figures.get(STEP.name)
            else None
            for night in self.nights
        ]

    def changed_on(self, index: int, until: int | None = None) -> list[ChangedCondition]:
        """Since the last night before it whose conditions are known."""
        earlier = (self.nights[before] for before in reversed(range(index)))
        before = next((night for night in earlier if night.conditions), None)
        return differences(before, self.nights[until or index]) if before else []

    @property
    def evidence(self) -> set[int]:
        """The nights that its verdicts rest on, however old they are."""
        good = [index for index, night in enumerate(self.nights) if night.is_good]
        found = {*good[-1:], *(index + 1 for index in good[-1:]), *self._accepted_nights(VERDICT)}
        for trend in self.trends:
            found.update(
                trend.judged[index] for index in trend.detector.evidence if index < len(trend.judged)
            )
        return found

    def _accepted_nights(self, figure: str) -> list[int]:
        """An acceptance does nothing until a night has come after it, so a wrong date hides no regression."""
        starts = (
            bisect.bisect_left(self._started, entry.since.timestamp())
            for entry in self.accepted
            if entry.figure in (None, figure)
        )
        return [start for start in starts if start < len(self.nights)]

    def _trend(self, measure: Measure) -> Trend | None:
        first, title = max(self._accepted_nights(measure.name), default=0), measure.title
        if measure is LOSS:
            step = _common_step(self.nights[first:])
            values, title = (
                [night.loss_by_step.get(step) for night in self.nights],
                f"{title} at step {step:,}",
            )
        else:
            values = [night.figures.get(measure.name) for night in self.nights]
        if all(value is None for value in values):
            return None
        judged = {
            index: value
            for index, value in enumerate(values)
            if index >= first and value is not None and self.nights[index].has_sound_figures
        }
        return Trend(
            measure, title, values, list(judged), Detector(measure.margins, judged.values(), self._confirms)
        )

    def _failure(self) -> Regression | None:
        latest = self.nights[-1]
        last_good = max((index for index, night in enumerate(self.nights) if night.is_good), default=None)
        if latest.is_good or last_good is None:
            return None
        accepted = [index for index in self._accepted_nights(VERDICT) if index > last_good]
        if not (new := latest.problems.difference(*(self.nights[index].problems for index in accepted))):
            return None
        first_new = next(
            index for index in range(last_good + 1, len(self.nights)) if new <= self.nights[index].problems
        )
        changed = [first_new] if accepted else sorted({last_good + 1, first_new})
        # A run that was meant to fail does not explain why its test has.
        is_the_run = (
            latest.verdict != "pass" and latest.summary and not self.nights[last_good].is_expected_to_fail
        )
        problem = (
            f"{'fails' if latest.verdict == 'fail' else 'is inconclusive'}: {latest.summary}"
            if is_the_run or not latest.test_problem
            else latest.test_problem
        )
        return Regression(
            test=self.name,
            figure=VERDICT,
            summary=f"it has passed before, and now {problem}",
            change_points=[
                ChangePoint(self.nights[index].started, False, self.changed_on(index)) for index in changed
            ],
            accept_since=self.nights[first_new].started,
        )

    def _worse(self, trend: Trend) -> Regression | None:
        detector = trend.detector
        shifts = detector.shifts()
        if not shifts:
            return None
        points = []
        for shift in shifts:
            began, until = (
                trend.judged[shift.began],
                trend.judged[shift.noticed if shift.is_gradual else shift.began],
            )
            # The runs in between have failed, and have no figures.
            changed = differences(self.nights[trend.judged[shift.began - 1]], self.nights[until])
            points.append(ChangePoint(self.nights[began].started, shift.is_gradual, changed))
        red = detector.values[shifts[0].began :]
        summary = f"{_against_the_usual(trend)}, and has been worse for {counted(len(red), 'night')}"
        if red[-1] <= detector.limit:
            level = trend.measure.show(statistics.median(red[-_LATEST:]))
            summary = (
                f"{_against_the_usual(trend)}, but the latest nights are at {level};"
                " more good ones have to show that it is back"
            )
        return Regression(
            test=self.name,
            figure=trend.measure.name,
            summary=summary,
            usual=detector.usual,
            latest=red[-1],
            change_points=points,
            accept_since=self.nights[trend.judged[detector.settled_from(shifts[-1])]].started,
        )


def _against_the_usual(trend: Trend) -> str:
    show, detector = trend.measure.show, trend.detector
    return f"{trend.title} is {show(detector.values[-1])}, against the usual {show(detector.usual)}"


def _common_step(nights: Sequence[Night]) -> int:
    """The last step at which the first run and the latest both have a loss, or else the latest one's last."""
    runs = [night.loss_by_step for night in nights if night.has_sound_figures and night.loss_by_step]
    return max(runs[0].keys() & runs[-1].keys() or runs[-1]) if runs else 0
