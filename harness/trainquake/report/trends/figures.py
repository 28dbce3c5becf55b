"""The figures that are followed, and how much worse each has to be."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from trainquake.judge.result import Result
from trainquake.report.trends.detection import Margins
from trainquake.words import seconds, step_time


@dataclass(frozen=True)
class Measure:
    #: As users and stored files give it.
    name: str
    title: str
    margins: Margins
    show: Callable[[float], str] = seconds


def _of_a_time(floor: float) -> Margins:
    return Margins(once=2.0, in_a_row=0.4, lasting=0.25, beyond_the_best=2.6, floor=floor)


RECOVERY = Measure("recovery", "median recovery", _of_a_time(0.1))
STALL = Measure("stall", "longest stall", _of_a_time(0.5))
# Not goodput, which is a share: slower steps raise it. These two are its parts, and each only gets worse.
LOST = Measure("lost-time", "lost time per fault", _of_a_time(0.5))
STEP = Measure(
    "step",
    "step time",
    Margins(once=1.0, in_a_row=0.3, lasting=0.15, beyond_the_best=1.4, floor=0.015),
    step_time,
)
START = Measure("start", "start time", _of_a_time(1.0))
LOSS = Measure(
    "loss",
    "loss",
    Margins(once=0.1, in_a_row=0.05, lasting=0.03, beyond_the_best=0.1, floor=1e-3, headroom=10.0),
    "{:.4g}".format,
)
MEASURES = (RECOVERY, STALL, LOST, STEP, START, LOSS)
#: What goodput needs besides: the useful steps per fault.
WORK = "work"


def figures_of(result: Result) -> dict[str, float]:
    """All but the loss, whose step depends on the other nights."""
    if not result.steps:
        return {}
    recoveries = (fault.recovery.seconds for fault in result.faults if fault.recovery)
    times = [time for time in recoveries if time is not None]
    stalls = (check.figures["longest_stall"] for check in result.checks if "longest_stall" in check.figures)
    faults = max(1, sum(fault.landed for fault in result.faults))
    found = {
        RECOVERY.name: statistics.median(times) if times else None,
        STALL.name: next(stalls, None),
        LOST.name: result.goodput.lost_in_training / faults,
        STEP.name: result.goodput.step_seconds,
        START.name: result.start_seconds,
        WORK: result.goodput.useful_steps / faults,
    }
    return {name: rounded(value) for name, value in found.items() if value is not None}


def rounded(value: float) -> float:
    """More digits would only make the kept nights larger."""
    return float(f"{value:.5g}")
