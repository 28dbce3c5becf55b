"""The loss along the surviving lineage follows the same-seed baseline, window by window."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence

from trainquake.checks.finding import Finding, finding
from trainquake.history.store import Curve
from trainquake.history.timeline import Timeline
from trainquake.words import counted

#: `auto` is never tighter than this. A replica that sits out moves a healthy job's loss by a few percent.
FLOOR = 0.05
DEVIATIONS = 3
WINDOWS = 10
SMALLEST_WINDOW = 5
#: A baseline whose loss fell by less than this did not learn.
LEAST_LEARNING = 0.02


def check(run: Timeline) -> Finding:
    curve = run.curve()
    for name, losses in (("loss", curve.loss), ("held-out loss", curve.held_out)):
        if bad := next(
            (commit for commit in run.surviving if not math.isfinite(losses.get(commit.step, 0))), None
        ):
            return finding(
                "fail", f"the {name} is NaN or infinite at step {bad.step}{run.since_fault(bad.t)}"
            )
    if doubt := _doubt(run, curve):
        return finding("inconclusive", doubt)
    assert run.baseline is not None
    reference = run.baseline.curves[0]
    windows = split(sorted(curve.loss.keys() & reference.loss.keys()))
    own, expected = means(curve, windows), means(reference, windows)
    learned = _drop(expected)
    if learned < LEAST_LEARNING:
        change = f"its loss went from {expected[0]:.4g} to {expected[-1]:.4g}"
        return finding(
            "inconclusive", f"the baseline did not learn ({change}), so following it shows nothing"
        )

    tolerance, origin = _tolerance(run, windows)
    gaps = [_gap(mine, theirs) for mine, theirs in zip(own, expected, strict=True)]
    lines = [
        f"steps {window[0]} to {window[-1]}: {mine:.4g} against {theirs:.4g} ({gap:+.1%})"
        for window, mine, theirs, gap in zip(windows, own, expected, gaps, strict=True)
    ]
    evidence = [f"baseline: {run.baseline.source}", f"tolerance: {tolerance:.1%}, {origin}", *lines]
    if shared := sorted(curve.held_out.keys() & reference.held_out.keys())[-1:]:
        step = shared[0]
        evidence.append(
            f"held-out loss at step {step}: {curve.held_out[step]:.4g} against {reference.held_out[step]:.4g}"
        )
    label = "the loss (inferred from backward calls)" if curve.inferred else "the loss"
    widest = max(map(abs, gaps))
    figures = {"widest_gap": widest, "tolerance": tolerance, "drop": _drop(own), "inferred": curve.inferred}
    if widest > tolerance:
        first = next(line for line, gap in zip(lines, gaps, strict=True) if abs(gap) > tolerance)
        return finding(
            "fail", f"{label} left the baseline's {tolerance:.1%} band at {first}", evidence, **figures
        )
    if (least := run.plan.expect.min_loss_drop) is not None and _drop(own) < least:
        summary = f"{label} fell by {_drop(own):.1%}, and min_loss_drop is {least:.1%}"
        return finding("fail", summary, evidence, **figures)
    if tolerance >= abs(_gap(expected[0], expected[-1])):
        summary = (
            f"the baseline fell by only {learned:.1%}, so a job that learned nothing would be within"
            f" the tolerance of {tolerance:.1%}; run longer, or set expect.loss_tolerance"
        )
        return finding("inconclusive", summary, evidence, **figures)
    summary = f"{label} stayed within {widest:.1%} of the baseline, of {tolerance:.1%} allowed"
    return finding("pass", summary, evidence, **figures)


def _doubt(run: Timeline, curve: Curve) -> str:
    if not curve.loss:
        return "no loss was seen; call trainquake.record(loss=...) in the trainer"
    # A step in which every rank healed or stood by has no loss of its own.
    if blank := [
        commit.step for commit in run.surviving if commit.contributors and commit.step not in curve.loss
    ]:
        if len(blank) > len(curve.loss) * 20 or max(blank) - max(curve.loss) > len(run.surviving) / WINDOWS:
            return f"no loss was seen at {counted(len(blank), 'step')}, from step {blank[0]} to {blank[-1]}"
    if len(curve.loss) < 2 * SMALLEST_WINDOW:
        return f"{counted(len(curve.loss), 'step')} are too few to compare; it takes {2 * SMALLEST_WINDOW}"
    if run.baseline is None:
        return "no baseline was run"
    if not run.baseline.curves:
        return f"there is no baseline: {run.baseline.problem}"
    reference = run.baseline.curves[0]
    if reference.inferred != curve.inferred:
        return "one of the run and its baseline recorded its loss, and the other's was inferred"
    if beyond := sorted(curve.loss.keys() - reference.loss.keys()):
        # A job that ends by itself may get a step or two further when a fault has cost it none.
        if (
            len(beyond) > max(2, len(curve.loss) // 100)
            or len(beyond) > len(curve.loss) - 2 * SMALLEST_WINDOW
        ):
            return f"the baseline has no loss for {counted(len(beyond), 'step')} of this run, from step {beyond[0]}"
    return ""


def split(steps: Sequence[int]) -> list[Sequence[int]]:
    """Up to ten windows of nearly equal length, which between them hold every step."""
    count = max(1, min(WINDOWS, len(steps) // SMALLEST_WINDOW))
    edges = [len(steps) * index // count for index in range(count + 1)]
    return [steps[start:end] for start, end in itertools.pairwise(edges)]


def means(curve: Curve, windows: list[Sequence[int]]) -> list[float]:
    return [statistics.fmean(curve.loss[step] for step in window) for window in windows]


def _gap(value: float, reference: float) -> float:
    return (value - reference) / max(abs(reference), 1e-12)


def _drop(window_means: list[float]) -> float:
    return -_gap(window_means[-1], window_means[0])


def _tolerance(run: Timeline, windows: list[Sequence[int]]) -> tuple[float, str]:
    assert run.baseline is not None
    if (given := run.plan.expect.loss_tolerance) != "auto":
        return given, "from expect.loss_tolerance"
    steps = {step for window in windows for step in window}
    curves = [curve for curve in run.baseline.curves if steps <= curve.loss.keys()]
    if len(curves) < 2:
        return FLOOR, "the floor, since one baseline has no spread"
    by_window = zip(*(means(curve, windows) for curve in curves), strict=True)
    spreads = [statistics.stdev(values) / max(abs(statistics.fmean(values)), 1e-12) for values in by_window]
    wide = DEVIATIONS * math.sqrt(statistics.fmean(spread**2 for spread in spreads))
    measured = f"{DEVIATIONS} standard deviations over {len(curves)} seeds"
    return (wide, measured) if wide > FLOOR else (FLOOR, f"the floor; {measured} are {wide:.1%}")
