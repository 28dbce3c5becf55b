"""Turns a fault's trigger into the times at which it falls due."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator

from trainquake.scenario.faults import Fault


def due_times(fault: Fault, rng: random.Random, time_scale: float, horizon: float) -> Iterator[float]:
    """Seconds on the fault clock, in order. A repeating fault stops short of `horizon`."""
    if fault.at is not None:
        return iter([fault.at / time_scale])
    if fault.every is not None:
        times: Iterator[float] = (number * fault.every for number in itertools.count(1))
    else:
        assert fault.mtbf is not None
        rate = 1 / fault.mtbf
        times = itertools.accumulate(rng.expovariate(rate) for _ in itertools.count())
    scaled = (time / time_scale for time in times)
    return itertools.islice(itertools.takewhile(lambda time: time < horizon, scaled), fault.count)
