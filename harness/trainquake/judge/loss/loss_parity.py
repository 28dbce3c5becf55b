"""The loss along the surviving lineage follows the same-seed baseline, window by window."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Collection, Sequence
from typing import Any

from trainquake.history.store import Curve
from trainquake.history.timeline import Timeline
from trainquake.host.plugins import check
from trainquake.judge.anomaly import Anomaly
from trainquake.judge.finding import Finding, failure, finding
from trainquake.judge.loss.held_out import held_out_gaps
from trainquake.judge.outcome.assessment import assess
from trainquake.scenario.models import Expect
from trainquake.words import counted

#: `auto` is never tighter than this. A healthy job learns a little less while a replica sits out.
FLOOR = 0.05
DEVIATIONS = 3
WINDOWS = 10
#: A baseline whose loss fell by less than this did not learn.
LEAST_LEARNING = 0.02
_TOO_FLAT = "the baseline learns too little"

Window = Sequence[int]


def weights_not_finite(run: Timeline) -> Finding | None:
    for commit in run.lineage.commits:
        for round_ in commit.rounds:
            if round_.digest and round_.digest.not_finite:
                name = round_.digest.not_finite
                return failure(
                    run, [Anomaly("weights not finite", commit.t, commit.step, round_.rank.label, name)]
                )
    return None


@check("loss-parity", order=4, never_skipped=weights_not_finite)
def loss_parity(run: Timeline) -> Finding:
    curve = run.curve()
    for name, losses in (("loss", curve.loss), ("held-out loss", curve.held_out)):
        for commit in run.surviving:
            if not math.isfinite(losses.get(commit.step, 0)):
                return failure(run, [Anomaly("loss not finite", commit.t, commit.step, part=name)])
    if has_other_batches(run):
        skipped = finding("skipped", "on another number of ranks, a step need not have the baseline's batch")
        skipped.not_checked.append("the loss")
        return skipped
    if is_settled_by_the_outcome(run):
        return finding("pass", "the updates are the fault-free run's, which says more than the loss could")
    found = _against_the_baseline(run, curve)
    says_nothing = found.verdict == "inconclusive" and (found.cause == _TOO_FLAT or not run.plan.faults)
    if says_nothing and run.plan.job.terms.continuity_check == "lost-work":
        # Such a job is judged by its resumes, and need not learn.
        found.verdict = "skipped"
        found.not_checked.append("the loss")
    return found


def has_other_batches(run: Timeline) -> bool:
    """As it may on another number of ranks. A scenario that asks about the loss knows better."""
    return run.records.changes_ranks and not asks_about_the_loss(run.plan.expect)


def is_settled_by_the_outcome(run: Timeline) -> bool:
    """Unless the scenario asks for more of the loss than that it is the fault-free run's."""
    twin = run.references.twin
    if twin is None or asks_about_the_loss(run.plan.expect):
        return False
    return twin.last_step >= run.last_step and assess(run).is_exact


def asks_about_the_loss(expect: Expect) -> bool:
    return expect.loss_tolerance != "auto" or bool(expect.baseline) or expect.min_loss_drop is not None


def _against_the_baseline(run: Timeline, curve: Curve) -> Finding:
    if run.baseline is not None and run.baseline.left_out:
        return finding("skipped", "no baseline was run, since the run had failed already")
    if run.baseline is not None and run.baseline.not_needed:
        passed_over = finding(
            "skipped", 'relations proved the updates and the data, and expect.run_baseline is "if-needed"'
        )
        passed_over.not_checked.append("the loss against a fault-free run")
        return passed_over
    if doubt := too_little_loss(run, curve) or _unfit_baseline(run, curve):
        return finding("inconclusive", doubt)
    assert run.baseline is not None
    reference = run.baseline.curves[0]
    windows = _split(sorted(curve.loss.keys() & reference.loss.keys()), _smallest_window(run))
    own, expected = _means(curve, windows), _means(reference, windows)
    if _drop(expected) < LEAST_LEARNING:
        change = f"its loss went from {expected[0]:.4g} to {expected[-1]:.4g}"
        return finding(
            "inconclusive", f"the baseline did not learn ({change}), so it shows nothing", cause=_TOO_FLAT
        )

    tolerance, origin = _tolerance(run, windows)
    shifts = _shifts(run, windows)
    targets = [
        _nearest(shift, curve, reference, window, mine)
        for window, shift, mine in zip(windows, shifts, own, strict=True)
    ]
    gaps = list(map(_gap, own, targets))
    # A loss is often far noisier in some windows than in the rest.
    spreads = _spreads(run, windows) if run.plan.expect.loss_tolerance == "auto" else []
    limits = [max(tolerance, DEVIATIONS * spread) for spread in spreads] or [tolerance] * len(windows)
    apart = DEVIATIONS * _gap_before_the_faults(run, curve, reference)
    if is_widened := any(limit < abs(gap) <= apart for gap, limit in zip(gaps, limits, strict=True)):
        tolerance, origin = apart, f"{DEVIATIONS} times the widest gap before the first fault"
        limits = [max(limit, apart) for limit in limits]
    lines = [
        f"steps {window[0]} to {window[-1]}: {mine:.4g} against {target:.4g} ({gap:+.1%})"
        for window, mine, target, gap in zip(windows, own, targets, gaps, strict=True)
    ]
    evidence = [f"baseline: {run.baseline.source}", f"tolerance: {tolerance:.1%}, {origin}", *lines]
    if any(behind or ahead for behind, ahead in shifts):
        evidence.append("each is held against the nearest mean of the baseline within its allowed shift")
    held_out = held_out_gaps(run, windows, shifts, tolerance)
    evidence += [line for line, _ in held_out]
    label = "the loss (inferred from backward calls)" if curve.inferred else "the loss"
    widest = max(map(abs, gaps))
    figures: dict[str, Any] = {
        "widest_gap": widest,
        "tolerance": tolerance,
        "drop": _drop(own),
        "inferred": curve.inferred,
        "widened": is_widened,
    }
    if beyond := [index for index, gap in enumerate(gaps) if abs(gap) > limits[index]]:
        first, outside = lines[beyond[0]], windows[beyond[0]][0]
        step = windows[0][0]
        is_unseeded = (
            run.surviving[0].t < run.first_fault and abs(_gap(curve.loss[step], reference.loss[step])) > 1e-3
        )
        hint = (
            "; its very first loss differs too, so is the job seeded from the clock?" if is_unseeded else ""
        )
        facts = {"loss": label, "tolerance": limits[beyond[0]], "window": first, "hint": hint}
        t = next(commit.t for commit in run.surviving if commit.step == outside)
        return failure(
            run,
            [Anomaly("loss outside the band", t, outside, facts=facts)],
            evidence,
            outside=True,
            **figures,
        )
    for line in (line for line, is_outside in held_out if is_outside):
        return failure(
            run,
            [Anomaly("held-out loss", run.end, facts={"window": line})],
            evidence,
            outside=True,
            **figures,
        )
    if (least := run.plan.expect.min_loss_drop) is not None and _drop(own) < least:
        facts = {"loss": label, "drop": _drop(own), "least": least}
        return failure(run, [Anomaly("loss fell too little", run.end, facts=facts)], evidence, **figures)
    if run.plan.expect.loss_tolerance == "auto" and tolerance >= abs(_gap(expected[0], expected[-1])):
        summary = (
            f"the baseline fell by only {_drop(expected):.1%}, so a job that learned nothing would be within"
            f" the tolerance of {tolerance:.1%}; run longer, or set expect.loss_tolerance"
        )
        return finding("inconclusive", summary, evidence, cause=_TOO_FLAT, **figures)
    allowed = max(tolerance, limits[max(range(len(gaps)), key=lambda index: abs(gaps[index]))])
    summary = f"{label} stayed within {widest:.1%} of the baseline, of {allowed:.1%} allowed"
    summary += "; each replica's held-out loss was within its band too" * bool(held_out)
    return finding("pass", summary, evidence, **figures)


def too_little_loss(run: Timeline, curve: Curve) -> str:
    """Why this run cannot be compared with any baseline, or nothing if it can."""
    if not curve.loss:
        return "no loss was seen; call trainquake.record(loss=...) in the trainer"
    # A trainer may record only now and then, but not stop.
    seen = [run.surviving[0].step - 1, *sorted(curve.loss), run.last_step + 1]
    start, end = max(itertools.pairwise(seen), key=lambda pair: pair[1] - pair[0])
    if end - start - 1 > max(2, len(run.surviving) // WINDOWS):
        return f"no loss was seen from step {start + 1} to {end - 1}"
    if len(curve.loss) < (least := 2 * _smallest_window(run)):
        return f"the job made {counted(len(curve.loss), 'step')}, and a comparison takes {least}"
    return ""


def _unfit_baseline(run: Timeline, curve: Curve) -> str:
    if run.baseline is None:
        return "no baseline is stored with the run, as when it is interrupted before they are all done"
    if not run.baseline.curves:
        return f"there is no baseline: {run.baseline.problem}"
    reference = run.baseline.curves[0]
    if reference.inferred != curve.inferred:
        return "one of the run and its baseline recorded its loss, and the other's was inferred"
    ending, furthest = run.records.ending, max(reference.loss, default=0)
    # A trainer that counts attempts loses one to each aborted step. One that swallows an error loses more.
    if (
        ending
        and ending.reason == "job-ended"
        and furthest > run.last_step + len(run.lineage.aborted_steps) + 2
    ):
        return f"the job ended by itself at step {run.last_step}, while its baseline got to step {furthest}"
    beyond = sorted(curve.loss.keys() - reference.loss.keys())
    # A job that counts its own attempts may get a step or two further than its baseline.
    if len(beyond) > min(2, len(curve.loss) - 2 * _smallest_window(run)):
        return (
            f"the baseline has no loss for {counted(len(beyond), 'step')} of this run, from step {beyond[0]}"
        )
    return ""


def _smallest_window(run: Timeline) -> int:
    """Five steps, or two where each step is already a mean over five updates."""
    ends = (round_.ended for round_ in run.surviving[-1].rounds)
    return 2 if all(end.updates >= 5 for end in ends if end) else 5


def _split(steps: Sequence[int], smallest: int) -> list[Window]:
    """Up to ten windows of nearly equal length, which between them hold every step."""
    count = max(1, min(WINDOWS, len(steps) // smallest))
    edges = [len(steps) * index // count for index in range(count + 1)]
    return [steps[start:end] for start, end in itertools.pairwise(edges)]


def _means(curve: Curve, windows: list[Window]) -> list[float]:
    return [statistics.fmean(curve.loss[step] for step in window) for window in windows]


def _head_starts(run: Timeline) -> list[int]:
    if run.sync != "ddp":
        return run.lineage.aborted_steps
    pairs = (
        pair
        for ranks in run.records.first_ranks.values()
        for rank in ranks
        for pair in itertools.pairwise(rank.rounds)
    )
    moved = {
        aborted.key
        for aborted, following in pairs
        if not (aborted.committed or following.healed)
        and aborted.ended
        and following.ended
        and aborted.ended.learning_rates != following.ended.learning_rates
    }
    return [key[2] for key in moved if key not in run.lineage.by_key]


def _shifts(run: Timeline, windows: list[Window]) -> list[tuple[int, int]]:
    """For each window, how many steps behind its baseline a correct job may be, and how many ahead.

    An aborted step can put it one step ahead: DiLoCo and LocalSGD keep some of its local training, and
    TorchTitan's schedule moves on. While fragments stream it can also put it a step behind, since the aborted
    fragment goes back further than the one step that is redone. And it is behind by the batches of absent
    replicas, which it has not learnt from.
    """
    head_starts, replicas = _head_starts(run), run.plan.job.replicas
    streams = any(rank.ready and rank.ready.fragments > 1 for rank in run.records.ranks)
    found = []
    for window in windows:
        lead = sum(step <= window[-1] for step in head_starts)
        absences = sum(replicas - len(each.contributors) for each in run.surviving if each.step < window[0])
        found.append((lead * streams + absences // replicas, lead))
    return found


def _nearest(shifts: tuple[int, int], curve: Curve, reference: Curve, window: Window, own: float) -> float:
    """The nearest mean that the baseline has over the window, moved by up to that many steps either way."""
    behind, ahead = shifts
    means = [
        statistics.fmean(_loss_of(curve.by_replica[step], reference, step + shift) for step in window)
        for shift in {0, -behind, *range(-behind, ahead + 1, max(1, (behind + ahead) // 10))}
        if all(step + shift in reference.loss for step in window)
    ]
    return min(max(own, min(means)), max(means))


def _loss_of(contributors: Collection[int], reference: Curve, step: int) -> float:
    """Like with like: an absent replica's batches may be easier or harder than the rest."""
    losses = reference.by_replica.get(step, {})
    if not all(replica in losses for replica in contributors):
        return reference.loss[step]
    return statistics.fmean(losses[replica] for replica in contributors)


def _gap(value: float, reference: float) -> float:
    return (value - reference) / max(abs(reference), 1e-12)


def _drop(window_means: list[float]) -> float:
    return -_gap(window_means[-1], window_means[0])


def _gap_before_the_faults(run: Timeline, curve: Curve, reference: Curve) -> float:
    """How far two runs with no fault are apart, as those of a job that is seeded from the clock are."""
    expect = run.plan.expect
    if (
        expect.loss_tolerance != "auto"
        or expect.baseline
        or not run.recoveries
        or run.is_of_an_earlier_format
    ):
        return 0
    steps = {commit.step for commit in run.surviving if commit.t < run.first_fault}
    gaps = (
        _gap(curve.loss[step], _loss_of(curve.by_replica[step], reference, step))
        for step in steps & curve.loss.keys() & reference.loss.keys()
    )
    return max(map(abs, gaps), default=0)


def _spreads(run: Timeline, windows: list[Window]) -> list[float]:
    """Of each window's mean over the baselines, as a share of that mean. Empty with only one baseline."""
    assert run.baseline is not None
    steps = {step for window in windows for step in window}
    curves = [curve for curve in run.baseline.curves if steps <= curve.loss.keys()]
    by_window = zip(*(_means(curve, windows) for curve in curves), strict=True) if curves[1:] else ()
    return [statistics.stdev(means) / max(abs(statistics.fmean(means)), 1e-12) for means in by_window]


def _tolerance(run: Timeline, windows: list[Window]) -> tuple[float, str]:
    if (given := run.plan.expect.loss_tolerance) != "auto":
        return given, "from expect.loss_tolerance"
    if not (spreads := _spreads(run, windows)):
        return FLOOR, "the floor, since one baseline has no spread"
    wide = DEVIATIONS * math.sqrt(statistics.fmean(spread**2 for spread in spreads))
    measured = f"{DEVIATIONS} standard deviations over the baselines' seeds"
    return (wide, measured) if wide > FLOOR else (FLOOR, f"the floor; {measured} are {wide:.1%}")
