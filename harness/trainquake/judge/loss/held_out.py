"""For `loss-parity`: each replica's held-out loss follows that of the same replica in the baseline."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from trainquake.history.store import Curve
from trainquake.history.timeline import Timeline

_DEVIATIONS = 3


def held_out_gaps(
    run: Timeline, windows: list[Sequence[int]], shifts: list[tuple[int, int]], tolerance: float
) -> list[tuple[str, bool]]:
    """For each replica, a line about its worst window, and whether that is outside the band."""
    assert run.baseline is not None
    curve, (reference, *_) = run.curve(), run.baseline.curves
    if run.plan.expect.loss_tolerance == "auto":
        tolerance = max(tolerance, _DEVIATIONS * _spread(run.baseline.curves))
    found = []
    for replica in range(run.plan.job.replicas):
        own, expected, gaps = _of(curve, replica), _of(reference, replica), []
        for window, (behind, ahead) in zip(windows, shifts, strict=True):
            if steps := [step for step in window if step in own and step in expected]:
                mine = statistics.fmean(own[step] for step in steps)
                ranges = [_range(expected, step - behind, step + ahead) for step in steps]
                least, most = map(statistics.fmean, zip(*ranges, strict=True))
                target = min(max(mine, least), most)
                gaps.append(((mine - target) / max(abs(target), 1e-12), mine, target, steps))
        if gaps:
            gap, mine, target, steps = max(gaps, key=lambda each: abs(each[0]))
            span = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
            figures = f"{mine:.4g} against {target:.4g} ({gap:+.1%}, of {tolerance:.1%} allowed)"
            found.append(
                (f"the held-out loss of replica {replica} at {span} is {figures}", abs(gap) > tolerance)
            )
    return found


def _of(curve: Curve, replica: int) -> dict[int, float]:
    """A baseline of format 1 has only the mean over its replicas, and nothing is held to that."""
    return {step: losses[replica] for step, losses in curve.held_out_by_replica.items() if replica in losses}


def _range(losses: dict[int, float], first: int, last: int) -> tuple[float, float]:
    """Aborted steps can put a job between two of the baseline's evaluations, so both count."""
    if first == last:
        return losses[first], losses[first]
    before = max((step for step in losses if step <= first), default=None)
    after = min((step for step in losses if step >= last), default=None)
    between = [loss for step, loss in losses.items() if (before or first) <= step <= (after or last)]
    # Nothing is known of how high it was before the first, or how low after the last.
    return -math.inf if after is None else min(between), math.inf if before is None else max(between)


def _spread(curves: list[Curve]) -> float:
    """Over the seeds, as a share, pooled over the steps."""
    steps = set.intersection(*(set(curve.held_out) for curve in curves))
    if len(curves) < 2 or not steps:
        return 0.0
    by_step = ([curve.held_out[step] for curve in curves] for step in steps)
    shares = (statistics.stdev(each) / max(abs(statistics.fmean(each)), 1e-12) for each in by_step)
    return math.sqrt(statistics.fmean(share**2 for share in shares))
