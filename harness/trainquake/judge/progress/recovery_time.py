"""Soon enough after each fault, a surviving commit includes the victim's own gradient."""

from __future__ import annotations

from typing import Any

from trainquake.history.heals import repeats_between, slowest_heal
from trainquake.history.recoveries import Recovery
from trainquake.history.timeline import Timeline
from trainquake.host.plugins import check
from trainquake.judge.finding import Finding, Problem, finding, first_of
from trainquake.words import counted, seconds


@check("recovery-time", order=3, diagnosis_order=7)
def recovery_time(run: Timeline) -> Finding:
    if not run.plan.faults:
        return finding("skipped", "no fault was planned")
    if not run.recoveries:
        return finding("inconclusive", "no fault landed, so there was nothing to recover from")
    budget = run.plan.expect.max_recovery
    evidence = [_describe(run, recovery) for recovery in run.recoveries]
    times = [recovery.seconds for recovery in run.recoveries if recovery.seconds is not None]
    figures: dict[str, Any] = {"slowest": max(times, default=None), "recoveries": len(times)}
    missed = [each for each in run.recoveries if each.status in ("late", "never")]
    if failed := [each for each in missed if not run.was_held_up(each.injection.start, each.until)]:
        cause = _where_it_stopped(run, failed[0]).cause if failed[0].status == "never" else ""
        return finding(
            "fail", first_of([_describe(run, each) for each in failed]), evidence, cause=cause, **figures
        )
    doubts = [
        f"{_describe(run, each)}, but {run.was_held_up(each.injection.start, each.until)}" for each in missed
    ]
    if doubts := doubts + [_describe(run, each) for each in run.recoveries if each.status == "undecided"]:
        return finding("inconclusive", first_of(doubts), evidence, **figures)
    if not times:
        return finding(
            "skipped",
            "no recovery was expected: no fault ended with its victim alive or restartable",
            evidence,
        )
    slowest = max(run.recoveries, key=lambda recovery: recovery.seconds or 0)
    start = f" ({slowest.start} restart)" if slowest.start else ""
    count = counted(len(times), "recovery", "recoveries")
    summary = f"{count}; the slowest took {seconds(max(times))}{start}, of {seconds(budget)} allowed"
    heal = slowest_heal(run, slowest.injection.start, slowest.until, slowest.injection.component)
    if heal and heal.total > max(1.0, max(times) / 4):
        summary += f"; its heal took {heal.describe()}"
    return finding("pass", summary, evidence, **figures)


def _describe(run: Timeline, recovery: Recovery) -> str:
    injection, budget = recovery.injection, seconds(run.plan.expect.max_recovery)
    fault = f"{injection.label} at step {injection.fired.step}"
    if recovery.seconds is not None:
        split = ", ".join(f"{name} {length:.2f}" for name, length in recovery.phases.items())
        start = f"{recovery.start} restart: " if recovery.start else ""
        over = f", over the limit of {budget}" if recovery.status == "late" else ""
        queue = f", besides {seconds(recovery.queued)} waiting for a host" * (recovery.queued > 0.05)
        if recovery.noticed_after is not None:
            queue += f"; Monarch noticed after {seconds(recovery.noticed_after)}"
        return (
            f"recovery from {fault} took {seconds(recovery.seconds)}{over} ({start}{split}){queue}"
            + _heals(run, recovery)
        )
    if recovery.status == "never":
        return f"no recovery from {fault} within {budget}: {_where_it_stopped(run, recovery).text}"
    if recovery.status == "undecided":
        when = f"{seconds(run.end - injection.end)} after" if injection.ended else "during"
        return f"the job ended {when} {fault}, before the victim was back or its {budget} were up"
    if recovery.status == "superseded":
        return f"{fault}: another fault hit the same victim, and its recovery is timed from that one"
    return f"{fault}: no recovery is expected, since it never ends or nothing restarts its victim"


def _heals(run: Timeline, recovery: Recovery) -> str:
    injection = recovery.injection
    if repeats := repeats_between(run, injection.start, recovery.until, injection.component):
        return f"; {repeats}"
    heal = slowest_heal(run, injection.start, recovery.until, injection.component)
    return f"; the heal took {heal.describe()}" if heal else ""


def _where_it_stopped(run: Timeline, recovery: Recovery) -> Problem:
    injection = recovery.injection
    ranks_so_far = run.records.first_ranks.get(injection.component)
    if not ranks_so_far:
        return Problem("", "nothing was committed afterwards")
    rounds = [round_ for round_ in ranks_so_far[-1].rounds if round_.started.t > injection.end]
    if (
        not ranks_so_far[-1].running
        and ranks_so_far[-1].joined.t < injection.start
        and any(d.aimed is injection for d in run.crashes)
    ):
        return Problem("no restart", "it never started up again")
    if not rounds:
        return Problem("never rejoined", "it never rejoined the other replicas")
    if repeats := repeats_between(run, injection.start, run.end, injection.component):
        return Problem("heals again and again", repeats)
    if rounds[-1].started.peer and not rounds[-1].healed:
        return Problem("never healed", "it rejoined, but never finished healing" + _heals(run, recovery))
    return Problem("", "it rejoined, but no surviving commit has its gradient" + _heals(run, recovery))
