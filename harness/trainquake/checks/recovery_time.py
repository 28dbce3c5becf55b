"""Soon enough after each fault, a surviving commit includes the victim's own gradient."""

from __future__ import annotations

from trainquake.checks.finding import Finding, finding, first_of
from trainquake.history.recoveries import Recovery
from trainquake.history.timeline import Timeline
from trainquake.words import counted, seconds


def check(run: Timeline) -> Finding:
    if not run.plan.faults:
        return finding("skipped", "no fault was planned")
    if not run.recoveries:
        return finding("inconclusive", "no fault landed, so there was nothing to recover from")
    budget = run.plan.expect.max_recovery
    evidence = [_describe(run, recovery) for recovery in run.recoveries]
    times = [recovery.seconds for recovery in run.recoveries if recovery.seconds is not None]
    figures = {"slowest": max(times, default=None), "recoveries": len(times)}
    missed = [each for each in run.recoveries if each.status in ("late", "never")]
    if problems := [
        _describe(run, each) for each in missed if not run.was_held_up(each.hit.start, each.until)
    ]:
        return finding("fail", first_of(problems), evidence, **figures)
    doubts = [f"{_describe(run, each)}, but {run.was_held_up(each.hit.start, each.until)}" for each in missed]
    if doubts := doubts + [_describe(run, each) for each in run.recoveries if each.status == "undecided"]:
        return finding("inconclusive", first_of(doubts), evidence, **figures)
    if not times:
        return finding(
            "skipped", "none was owed: no fault ended with a victim alive or restartable", evidence
        )
    slowest = max(run.recoveries, key=lambda recovery: recovery.seconds or 0)
    start = f" ({slowest.start} restart)" if slowest.start else ""
    count = counted(len(times), "recovery", "recoveries")
    summary = f"{count}; the slowest took {seconds(max(times))}{start}, of {seconds(budget)} allowed"
    return finding("pass", summary, evidence, **figures)


def _describe(run: Timeline, recovery: Recovery) -> str:
    hit, budget = recovery.hit, seconds(run.plan.expect.max_recovery)
    fault = f"{hit.label} at step {hit.fired.step}"
    if recovery.seconds is not None:
        split = ", ".join(f"{name} {length:.2f}" for name, length in recovery.phases.items())
        start = f"{recovery.start} restart: " if recovery.start else ""
        over = f", over the limit of {budget}" if recovery.status == "late" else ""
        queue = f", besides {seconds(recovery.queued)} waiting for a host" * (recovery.queued > 0.05)
        if recovery.noticed_after is not None:
            queue += f"; Monarch noticed after {seconds(recovery.noticed_after)}"
        return f"recovery from {fault} took {seconds(recovery.seconds)}{over} ({start}{split}){queue}"
    if recovery.status == "never":
        return f"no recovery from {fault} within {budget}: {_where_it_stopped(run, recovery)}"
    if recovery.status == "undecided":
        when = f"{seconds(run.end - hit.end)} after" if hit.ended else "during"
        return f"the job ended {when} {fault}, before the victim was back or its {budget} were up"
    if recovery.status == "superseded":
        return f"{fault}: another hit on the victim restarted the clock"
    return f"{fault}: no recovery is owed"


def _where_it_stopped(run: Timeline, recovery: Recovery) -> str:
    hit = recovery.hit
    lives = run.records.leaders.get(hit.replica)
    if not lives:
        return "nothing was committed afterwards"
    rounds = [attempt for attempt in lives[-1].rounds if attempt.quorum.t > hit.end]
    if not lives[-1].running and lives[-1].joined.t < hit.start and any(d.aimed is hit for d in run.deaths):
        return "it never started up again"
    if not rounds:
        return "it never joined a quorum again"
    if rounds[-1].quorum.donor and not rounds[-1].healed:
        return "it rejoined, but never finished healing"
    return "it rejoined, but no surviving commit has its gradient"
