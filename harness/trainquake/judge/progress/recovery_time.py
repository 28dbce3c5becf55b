"""Soon enough after each fault, a surviving commit includes the victim's own gradient."""

from __future__ import annotations

from typing import Any

from trainquake.history.heals import repeats_between, slowest_heal
from trainquake.history.recoveries import Recovery
from trainquake.history.timeline import Timeline
from trainquake.host.plugins import check
from trainquake.judge import wording
from trainquake.judge.anomaly import Anomaly
from trainquake.judge.finding import Finding, failure, finding, first_of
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
        return failure(run, [_anomaly(run, recovery) for recovery in failed], evidence, **figures)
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
    if recovery.status in ("late", "never"):
        return wording.say(run, _anomaly(run, recovery))
    if recovery.seconds is not None:
        return f"recovery from {fault} took {seconds(recovery.seconds)}{_details(run, recovery)}"
    if recovery.status == "undecided":
        when = f"{seconds(run.end - injection.end)} after" if injection.ended else "during"
        return f"the job ended {when} {fault}, before the victim was back or its {budget} were up"
    if recovery.status == "superseded":
        return f"{fault}: another fault hit the same victim, and its recovery is timed from that one"
    return f"{fault}: no recovery is expected, since it never ends or nothing restarts its victim"


def _details(run: Timeline, recovery: Recovery) -> str:
    split = ", ".join(f"{name} {length:.2f}" for name, length in recovery.phases.items())
    text = f" ({recovery.start} restart: {split})" if recovery.start else f" ({split})"
    if recovery.queued > 0.05:
        text += f", besides {seconds(recovery.queued)} waiting for a host"
    if recovery.noticed_after is not None:
        text += f"; Monarch noticed after {seconds(recovery.noticed_after)}"
    return text + _heals(run, recovery)


def _anomaly(run: Timeline, recovery: Recovery) -> Anomaly:
    injection, budget = recovery.injection, run.plan.expect.max_recovery
    facts: dict[str, Any] = {
        "fault": f"{injection.label} at step {injection.fired.step}",
        "budget": seconds(budget),
    }
    facts["heals_again"] = bool(repeats_between(run, injection.start, recovery.until, injection.component))
    if recovery.seconds is not None:
        kind = "late recovery"
        facts |= {"took": seconds(recovery.seconds), "details": _details(run, recovery)}
    else:
        kind, waited = _where_it_stopped(run, recovery), seconds(run.end - injection.end - recovery.queued)
        facts |= {
            "waited": f"within {seconds(budget)}, nor in the {waited} until the run ended",
            "details": _heals(run, recovery),
        }
    return Anomaly(kind, injection.end + recovery.queued + budget, who=injection.victim, facts=facts)


def _heals(run: Timeline, recovery: Recovery) -> str:
    injection = recovery.injection
    if repeats := repeats_between(run, injection.start, recovery.until, injection.component):
        return f"; {repeats}"
    heal = slowest_heal(run, injection.start, recovery.until, injection.component)
    return f"; the heal took {heal.describe()}" if heal else ""


def _where_it_stopped(run: Timeline, recovery: Recovery) -> str:
    """The kind of its anomaly."""
    injection = recovery.injection
    if not (ranks_so_far := run.records.first_ranks.get(injection.component)):
        return "no recovery"
    last = ranks_so_far[-1]
    rounds = [round_ for round_ in last.rounds if round_.started.t > injection.end]
    has_crashed = any(crash.aimed is injection for crash in run.crashes)
    if has_crashed and not last.running and last.joined.t < injection.start:
        return "no restart"
    if not rounds:
        return "never rejoined"
    if repeats_between(run, injection.start, run.end, injection.component):
        return "heals again and again"
    return "never healed" if rounds[-1].started.peer and not rounds[-1].healed else "never contributed"
