"""The geometry of a run's charts, which share one time axis. The template draws it as SVG."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from trainquake.history.records import Incarnation
from trainquake.history.timeline import Timeline
from trainquake.wire import LIGHTHOUSE
from trainquake.words import seconds

WIDTH, LEFT, RIGHT = 1000, 86, 985
_MOST_POINTS = 900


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
    deaths: list[Bar] = field(default_factory=list)


@dataclass
class Plot:
    height: int
    ticks: list[tuple[float, str]]
    #: SVG points, by style.
    lines: dict[str, str]
    dots: list[tuple[float, float, str]] = field(default_factory=list)


class Scale:
    def __init__(self, low: float, high: float, start: float, end: float) -> None:
        self.low, self.high = low, high if high > low else low + 1
        self._start, self._end = start, end

    def __call__(self, value: float) -> float:
        share = (min(max(value, self.low), self.high) - self.low) / (self.high - self.low)
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self, about: int, least: float = 0) -> list[float]:
        rough = (self.high - self.low) / about
        unit = 10 ** math.floor(math.log10(rough))
        step = max(least, next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough))
        return [step * n for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


class Charts:
    def __init__(self, run: Timeline) -> None:
        self._run = run
        # Start-up can take far longer than the part worth seeing.
        moments = [each.t for each in run.lineage.commits[:1]] + [
            each.hit.start for each in run.recoveries[:1]
        ]
        first = min(moments, default=0.0)
        self.x = Scale(max(0.0, first - 0.04 * (run.end - first)), run.end, LEFT, RIGHT)
        self.time_ticks = [(self.x(t), seconds(t)) for t in self.x.ticks(9)]
        self.fault_lines = sorted({self.x(recovery.hit.start) for recovery in run.recoveries})
        self.lanes = [self._lane(replica) for replica in range(LIGHTHOUSE, run.plan.job.replicas)]
        self.lane_height = 26 if len(self.lanes) <= 10 else 16
        self.participants = self._participants()
        self.loss = self._loss()

    def _bar(self, style: str, start: float, end: float, title: str = "") -> Bar:
        return Bar(style, self.x(start), round(max(self.x(end) - self.x(start), 0.6), 1), title)

    def _lane(self, replica: int) -> Lane:
        run = self._run
        lane = Lane("lighthouse" if replica == LIGHTHOUSE else f"replica {replica}")
        for incarnation in run.records.incarnations[replica].values():
            lane.bars += self._life(incarnation)
        lane.bars += self._steps(replica)
        for recovery in (each for each in run.recoveries if each.hit.replica == replica):
            hit, reached = recovery.hit, recovery.hit.end
            title = f"{hit.label} at step {hit.fired.step}, {hit.start:.2f} s"
            lane.faults.append(self._bar("fault", hit.start, hit.end, title))
            for name, length in recovery.phases.items():
                if length > 0:
                    style = name.replace(" ", "-")
                    lane.bars.append(
                        self._bar(style, reached, reached + length, f"{name}: {seconds(length)}")
                    )
                reached += length
        for death in (each for each in run.deaths if each.replica == replica and each.aimed is None):
            lane.deaths.append(self._bar("death", death.t, death.t, f"died: {death.cause}"))
        return lane

    def _life(self, incarnation: Incarnation) -> Iterator[Bar]:
        if incarnation.spawned:
            end = min((each.t for each in incarnation.exits), default=self._run.end)
            style = "training" if incarnation.replica == LIGHTHOUSE else "waiting"
            yield self._bar(style, incarnation.spawned[0].t, end, f"incarnation {incarnation.number}")

    def _steps(self, replica: int) -> Iterator[Bar]:
        """Stretches of commits, merged until something interrupts them."""
        run = self._run
        reach = 3 * run.usual_interval
        stretches: list[tuple[str, float, float, int, int]] = []
        for rank in run.records.leaders[replica]:
            for attempt in rank.rounds:
                commit = run.lineage.by_key.get(attempt.key)
                if commit is None or not attempt.committed:
                    continue
                style = "training" if commit.survived else "discarded"
                start, first = max(attempt.began, commit.t - run.usual_interval), commit.step
                if stretches and stretches[-1][0] == style and commit.t - stretches[-1][2] <= reach:
                    _, start, _, first, _ = stretches.pop()
                stretches.append((style, start, commit.t, first, commit.step))
        for style, start, end, first, last in stretches:
            yield self._bar(
                style, start, end, f"steps {first} to {last}" + ", discarded" * (style != "training")
            )

    def _participants(self) -> Plot:
        run, height = self._run, 90
        y = Scale(0, run.plan.job.replicas, height - 6, 8)
        points: list[tuple[float, float]] = []
        for commit in run.surviving:
            level = y(commit.participants)
            if not points or level != points[-1][1]:
                points += [(self.x(commit.t), points[-1][1])] if points else []
                points.append((self.x(commit.t), level))
        points += [(RIGHT, level) for _, level in points[-1:]]
        floor = y(run.plan.expect.min_participants or run.plan.min_replicas)
        lines = {"floor": _points([(LEFT, floor), (RIGHT, floor)]), "own": _points(points)}
        return Plot(height, [(y(tick), f"{tick:g}") for tick in y.ticks(4, least=1)], lines)

    def _loss(self) -> Plot | None:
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
        margin = 0.05 * (top - min(values))
        y = Scale(min(values) - margin, top + margin, height - 6, 8)
        lines = {
            style: _points([(self.x(t), y(loss)) for t, loss in points]) for style, points in series.items()
        }
        held_out = list(curve.held_out.items())[:: max(1, len(curve.held_out) // 60)]
        dots = [
            (self.x(when[step]), y(loss), f"held-out loss {loss:.4g} at step {step}")
            for step, loss in held_out
            if math.isfinite(loss)
        ]
        return Plot(height, [(y(tick), f"{tick:.4g}") for tick in y.ticks(5)], lines, dots)


def _thinned(losses: dict[int, float], when: dict[int, float], size: int) -> list[tuple[float, float]]:
    steps = sorted(losses)
    groups = (steps[start : start + size] for start in range(0, len(steps), size))
    return [(when[group[-1]], statistics.fmean(losses[step] for step in group)) for group in groups]


def _points(points: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in points)
