"""The geometry of a run's charts, which share one time axis. The template draws it as SVG."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy

from trainquake.history.model import Commit
from trainquake.history.recoveries import Recovery
from trainquake.history.timeline import Timeline
from trainquake.history.view import metric_series
from trainquake.host.protocol import Component
from trainquake.judge.result import Result
from trainquake.report import activity
from trainquake.words import counted, seconds

#: Marks are drawn from 0 to SPAN, in a frame of their own that zooming stretches.
WIDTH, LEFT, SPAN = 1000, 86, 900
_MOST_POINTS = 900
_MOST_MARKS = 2000
_MOST_METRICS = 12


@dataclass
class Bar:
    style: str
    x: float
    width: float
    title: str = ""


@dataclass
class Lane:
    name: str
    bars: list[Bar] = field(default_factory=list)
    faults: list[Bar] = field(default_factory=list)
    crashes: list[Bar] = field(default_factory=list)


@dataclass
class Plot:
    height: int
    ticks: list[tuple[float, str]]
    #: SVG points, by style.
    lines: dict[str, str]
    dots: list[tuple[float, float, str]] = field(default_factory=list)
    band: str = ""
    #: The same for each stretch of steps that was discarded.
    discarded: list[str] = field(default_factory=list)


class Scale:
    def __init__(self, low: float, high: float, start: float, end: float) -> None:
        self.low, self.high = low, high if high > low else low + 1
        self._start, self._end = start, end

    def __call__(self, value: float) -> float:
        share = (min(max(value, self.low), self.high) - self.low) / (self.high - self.low)
        return round(self._start + share * (self._end - self._start), 3)

    def ticks(self, about: int, least: float = 0) -> list[float]:
        rough = (self.high - self.low) / about
        unit = 10 ** math.floor(math.log10(rough))
        step = max(least, next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough))
        return [step * n for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


class Charts:
    def __init__(self, run: Timeline, result: Result) -> None:
        self._run = run
        # Start-up can take far longer than the part worth seeing.
        moments = [each.t for each in run.lineage.commits[:1]] + [
            each.injection.start for each in run.recoveries[:1]
        ]
        first = min(moments, default=0.0)
        self.x = Scale(max(0.0, first - 0.04 * (run.end - first)), run.end, 0, SPAN)
        # Round numbers of hours or minutes, where the run is that long.
        unit = next(unit for unit in (3600, 60, 1) if unit == 1 or self.x.high - self.x.low > 10 * unit)
        ticks = Scale(self.x.low / unit, self.x.high / unit, 0, SPAN).ticks(9)
        self.time_ticks = [(self.x(tick * unit), seconds(tick * unit)) for tick in ticks]
        self.fault_lines = sorted({self.x(recovery.injection.start) for recovery in run.recoveries})
        self.lanes = [self._lane(replica) for replica in run.plan.components]
        self.lane_height = 26 if len(self.lanes) <= 10 else 16
        self.transfers = [
            (donor + len(run.plan.services), healer + len(run.plan.services), self._bar(span))
            for donor, healer, span in activity.transfers(run)
        ]
        self.quorums = [
            (
                self.x(each.at),
                f"quorum {each.id} from step {each.first_step}: {counted(len(each.replicas), 'replica')}",
            )
            for each in result.quorums[:: max(1, len(result.quorums) // _MOST_MARKS)]
        ]
        #: The steps that were committed and later given up, in unbroken stretches.
        self._discarded = _stretches(run)
        self.participants = self._participants()
        self.throughput = self._throughput()
        series = itertools.islice(metric_series(run).items(), _MOST_METRICS)
        self.metrics = {name: plot for name, by_step in series if (plot := self._metric(name, by_step))}
        parity = next(check for check in result.checks if check.name == "loss-parity")
        self.loss = self._loss(parity.figures.get("tolerance", 0.0))

    def _metric(self, name: str, by_step: dict[int, float]) -> Plot | None:
        height, when = 90, {commit.step: commit.t for commit in self._run.surviving}
        # A mean of larger ones could overflow.
        finite = {step: value for step, value in by_step.items() if abs(value) < 1e300}
        if not (points := _thinned(finite, when, max(1, len(finite) // _MOST_POINTS))):
            return None
        lost = self._lost(lambda commit: _mean_of(commit, name))
        values = [value for line in (points, *lost) for _, value in line]
        low, high = min(values), max(values)
        margin = max(0.05 * (high - low), 1e-3 * abs(high), 1e-12)
        y = Scale(low - margin, high + margin, height - 6, 8)
        marks = [
            (self.x(when[step]), 8.0, f"{value} at step {step}")
            for step, value in by_step.items()
            if step not in finite
        ]
        line = _points([(self.x(t), y(value)) for t, value in points])
        return Plot(
            height,
            [(y(tick), f"{tick:.4g}") for tick in y.ticks(3)],
            {"own": line},
            marks[:: max(1, len(marks) // 60)],
            discarded=self._drawn(lost, y),
        )

    def _lost(self, value_of: Callable[[Commit], float | None]) -> list[list[tuple[float, float]]]:
        lines = (
            [
                (each.t, value)
                for each in stretch
                if (value := value_of(each)) is not None and abs(value) < 1e300
            ]
            for stretch in self._discarded
        )
        return [line for line in lines if line]

    def _drawn(self, lines: list[list[tuple[float, float]]], y: Scale) -> list[str]:
        return [_points([(self.x(t), y(value)) for t, value in line]) for line in lines]

    def _bar(self, span: activity.Span) -> Bar:
        start = self.x(span.start)
        return Bar(span.style, start, round(max(self.x(span.end) - start, 0.001), 3), span.title)

    def _lane(self, replica: Component) -> Lane:
        run = self._run
        own = [recovery for recovery in run.recoveries if recovery.injection.component == replica]
        recovering = (span for recovery in own for span in activity.phases(recovery))
        bystanders = (each for each in run.crashes if each.component == replica and each.aimed is None)
        saves = list(activity.saves(run, replica))
        spans = (
            *activity.attempts(run, replica),
            *activity.steps(run, replica),
            *recovering,
            *(each for each in activity.downtimes(run, replica) if not _is_explained(each, own)),
            *saves[:: 1 + len(saves) * run.plan.job.replicas // _MOST_MARKS],
        )
        return Lane(
            activity.name_of(run, replica),
            list(map(self._bar, spans)),
            [self._bar(activity.fault(run, recovery)) for recovery in own],
            [
                self._bar(activity.Span("death", each.t, each.t, f"crashed: {each.cause}"))
                for each in bystanders
            ],
        )

    def _throughput(self) -> Plot | None:
        """Contributions to surviving steps a second.

        Each is spread over the time since the commit before it.
        """
        run, height = self._run, 90
        if len(run.surviving) < 2:
            return None
        times = [commit.t for commit in run.surviving]
        done = numpy.cumsum([len(commit.contributors) for commit in run.surviving])
        edges = numpy.linspace(times[0], run.end, min(_MOST_POINTS, max(20, len(times))) + 1)
        rates = numpy.diff(numpy.interp(edges, times, done)) / max(edges[1] - edges[0], 1e-9)
        lost = [
            [
                (later.t, len(later.contributors) * (later.step - each.step) / max(later.t - each.t, 1e-9))
                for each, later in itertools.pairwise(stretch[:: max(1, len(stretch) // 20)])
            ]
            for stretch in self._discarded
            if stretch[1:]
        ]
        top = max([float(rates.max()), *(statistics.median(rate for _, rate in line) for line in lost)])
        y = Scale(0, top * 1.05, height - 6, 8)
        points = [
            (self.x(float(t)), y(float(rate)))
            for pair, rate in zip(itertools.pairwise(edges), rates, strict=True)
            for t in pair
        ]
        return Plot(
            height,
            [(y(tick), f"{tick:.4g}") for tick in y.ticks(3)],
            {"own": _points(points)},
            discarded=self._drawn(lost, y),
        )

    def _participants(self) -> Plot:
        run, height = self._run, 90
        least = run.plan.expect.min_participants or run.plan.min_replicas
        lowest = min([least, *(commit.participants for commit in run.surviving)])
        y = Scale(max(0, lowest - 2), run.plan.job.replicas, height - 6, 8)
        points: list[tuple[float, float]] = []
        for commit in run.surviving:
            level = y(commit.participants)
            if not points or level != points[-1][1]:
                points += [(self.x(commit.t), points[-1][1])] if points else []
                points.append((self.x(commit.t), level))
        points += [(SPAN, level) for _, level in points[-1:]]
        floor = y(least)
        lines = {"floor": _points([(0, floor), (SPAN, floor)]), "own": _points(points)}
        return Plot(
            height,
            [(y(tick), f"{tick:g}") for tick in y.ticks(4, least=1)],
            lines,
            discarded=self._drawn(self._lost(lambda commit: commit.participants), y),
        )

    def _loss(self, tolerance: float) -> Plot | None:
        run, height = self._run, 220
        curve, when = run.curve(), {commit.step: commit.t for commit in run.surviving}
        own = {step: loss for step, loss in curve.loss.items() if math.isfinite(loss)}
        if not own:
            return None
        reference = run.baseline.curves[0].loss if run.baseline and run.baseline.curves else {}
        reference = {step: loss for step, loss in reference.items() if step in own}
        size = max(1, len(own) // _MOST_POINTS)
        series = {"baseline": _thinned(reference, when, size), "own": _thinned(own, when, size)}
        values = [loss for points in series.values() for _, loss in points]
        # One spike must not flatten the rest.
        top = (
            min(max(values), 3 * max(values[0], statistics.median(values)))
            if min(values) > 0
            else max(values)
        )
        lost = self._lost(lambda commit: commit.loss)
        held_out = [each for each in curve.held_out.items() if abs(each[1]) < 1e300]
        held_out = held_out[:: max(1, len(held_out) // 60)]
        top = max([top, *(line[0][1] for line in lost), *(loss for _, loss in held_out)])
        low = min([*values, *(loss for line in lost for _, loss in line), *(loss for _, loss in held_out)])
        margin = 0.05 * (top - low)
        y = Scale(low - margin, top + margin, height - 6, 8)
        lines = {
            style: _points([(self.x(t), y(loss)) for t, loss in points]) for style, points in series.items()
        }
        dots = [
            (self.x(when[step]), y(loss), f"held-out loss {loss:.4g} at step {step}")
            for step, loss in held_out
        ]
        upper, lower = (
            [(self.x(t), y(loss * (1 + side * tolerance))) for t, loss in series["baseline"]]
            for side in (1, -1)
        )
        band = _points(upper + lower[::-1]) if tolerance else ""
        return Plot(
            height, [(y(tick), f"{tick:.4g}") for tick in y.ticks(5)], lines, dots, band, self._drawn(lost, y)
        )


def _stretches(run: Timeline) -> list[list[Commit]]:
    found: list[list[Commit]] = []
    for commit in (each for each in run.lineage.commits if not each.survived):
        if not (found and found[-1][-1] in commit.parents):
            found.append([])
        found[-1].append(commit)
    size = max(1, sum(map(len, found)) // _MOST_POINTS)
    return [each[::size] for each in found[:_MOST_MARKS]]


def _mean_of(commit: Commit, metric: str) -> float | None:
    values = [
        each.metrics[metric] for each in commit.rounds if metric in (each.metrics or ()) and each.metrics
    ]
    return sum(values) / len(values) if values else None


def _is_explained(down: activity.Span, recoveries: list[Recovery]) -> bool:
    """Whether a recovery's phases show that time as the detection and the restart."""
    restarted = (each for each in recoveries if each.start)
    return any(each.injection.start <= down.start and down.end <= each.until for each in restarted)


def _thinned(losses: dict[int, float], when: dict[int, float], size: int) -> list[tuple[float, float]]:
    steps = sorted(losses)
    groups = (steps[start : start + size] for start in range(0, len(steps), size))
    return [(when[group[-1]], statistics.fmean(losses[step] for step in group)) for group in groups]


def _points(points: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x:.7g},{y:.4g}" for x, y in points)
