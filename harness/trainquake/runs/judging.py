"""Runs every check that applies to a run, and makes its result."""

from __future__ import annotations

import itertools

from trainquake.history.goodput import goodput
from trainquake.history.heals import describe_repeats, repeated_heals
from trainquake.history.recoveries import Recovery
from trainquake.history.timeline import Timeline
from trainquake.judge import COMMON, facts
from trainquake.judge.faults.cuts import went_around
from trainquake.judge.faults.faults_landed import unproven
from trainquake.judge.finding import Finding
from trainquake.judge.proof import Proof, proof_of
from trainquake.judge.result import FaultResult, RecoveryResult, Result, causes_first
from trainquake.judge.running import run_check
from trainquake.judge.verdict import RunVerdict, overall
from trainquake.judge.wording import joined
from trainquake.scenario.plan import Plan
from trainquake.stacks import known_defects, stack_of
from trainquake.stacks.hangs import hangs
from trainquake.words import counted, listed, seconds


def check_names(plan: Plan) -> list[str]:
    built_in = sorted([*COMMON, *stack_of(plan).checks], key=lambda each: each.order)
    return [*(each.name for each in built_in), *(each.name for each in plan.plugins.checks)]


def judge(run: Timeline) -> Result:
    checks = [run_check(name, run) for name in check_names(run.plan)]
    proof = proof_of(checks)
    if run.baseline and run.baseline.left_out and overall(check.verdict for check in checks) == "pass":
        # A stored run had failed, so no baseline was made, and it now has a wider budget.
        checks[[check.name for check in checks].index("loss-parity")].verdict = "inconclusive"
    if _has_proved_nothing(run, checks, proof):
        summary = (
            "neither the job's updates nor its data could be compared; call trainquake.record(samples=...)"
        )
        checks.append(Finding(name="proof", verdict="inconclusive", summary=summary))
    if run.test_failure is not None:
        message = run.test_failure.message or run.test_failure.problem
        summary = f"its test failed: {message.partition(chr(10))[0]}"
        checks.append(Finding(name="test", verdict="fail", summary=summary, evidence=message.splitlines()))
    verdict = overall(check.verdict for check in checks)
    missed = [
        FaultResult(
            kind=fault.kind, target=fault.target, landed=False, phase=fault.firing_phase, proof=reason
        )
        for entry, reason in unproven(run)
        for fault in [run.plan.faults[entry]]
    ]
    warned = [
        f"the channel to {drop.host} was down for {seconds(drop.t - drop.since)}; no event was lost"
        for drop in run.records.reattached[:5]
    ]
    warned += [text for check in checks for text in check.figures.get("warnings", ())]
    if not any(anomaly.facts.get("heals_again") for check in checks for anomaly in check.anomalies):
        warned += [describe_repeats(run, each) for each in itertools.islice(repeated_heals(run), 3)]
    result = Result(
        name=run.plan.name,
        verdict=verdict,
        summary=_summary(run, verdict, checks, proof),
        proof=proof,
        checks=checks,
        faults=[*(_fault(each) for each in run.recoveries if not went_around(run, each.injection)), *missed],
        steps=run.last_step,
        seconds=run.end,
        seed=run.plan.seed,
        time_scale=run.plan.time_scale,
        warnings=list(
            dict.fromkeys(
                [
                    *run.plan.warnings,
                    *run.records.warnings,
                    *stack_of(run.plan).warnings(run.records),
                    *warned,
                ]
            )
        ),
        log_tail=run.records.ending.tail if run.records.ending else [],
        repeat=run.plan.repeat,
        started=run.records.started.started if run.records.started else "",
        orchestrator=run.plan.job.orchestrator,
        goodput=goodput(run),
        quorums=facts.quorums(run),
        heals=facts.heals(run),
        deaths=facts.crashes(run),
        disk_reads=facts.disk_reads(run),
        hosts=facts.hosts(run),
        device=listed(sorted({rank.ready.device for rank in run.records.ranks if rank.ready})),
        process_group=run.process_group,
        metrics=facts.metrics(run),
        outside=facts.outside(run),
        plugins=run.plan.plugins.files,
        command=list(run.plan.job.command or ()),
        workload=run.plan.job.workload or "",
        profile=run.plan.profile_file,
        commit=run.plan.commit,
        label=run.plan.label,
        version=run.records.started.version if run.records.started else "",
        start_seconds=facts.start_seconds(run),
        loss_by_step=facts.loss_by_step(run),
    )
    if verdict != "pass":
        result.hangs = hangs(run)
        result.known_defects = known_defects.in_run(run, result)
    return result


def _has_proved_nothing(run: Timeline, checks: list[Finding], proof: Proof) -> bool:
    """Of a run that would pass. A scenario may leave those checks out on purpose."""
    would_pass = overall(check.verdict for check in checks) == "pass"
    is_left_out = "data-accounting" in run.plan.expect.skip
    return (
        would_pass
        and bool(run.recoveries)
        and not (proof.level or is_left_out or run.is_of_an_earlier_format)
    )


def _summary(run: Timeline, verdict: RunVerdict, checks: list[Finding], proof: Proof) -> str:
    if verdict == "pass":
        passed = counted(sum(check.verdict == "pass" for check in checks), "check")
        faults = counted(len(run.recoveries), "fault")
        summary = f"{counted(run.last_step, 'step')} through {faults}; {passed} passed"
        return f"{summary}; {proof}" if run.recoveries and not run.is_of_an_earlier_format else summary
    decisive = [check for check in checks if check.verdict == verdict]
    if verdict == "fail":
        # Two checks may have found one thing.
        causes = {check.cause or check.name: check for check in reversed(causes_first(decisive))}
        decisive = [check for check in causes_first(decisive) if check in causes.values()]
    elif run.gaps:
        return run.gaps[0]
    shown = decisive[: 2 if verdict == "fail" else 1]
    return joined(f"{check.name}: {check.summary}" if check.plugin else check.summary for check in shown)


def _fault(recovery: Recovery) -> FaultResult:
    injection = recovery.injection
    assert injection.landed is not None
    return FaultResult(
        kind=injection.fault.kind,
        target=injection.fault.target,
        landed=True,
        victim=injection.victim,
        phase=injection.fault.firing_phase,
        step=injection.fired.step,
        at=injection.start,
        mechanism=injection.landed.mechanism,
        proof="; ".join(
            event.proof for event in (injection.landed, injection.ended) if event and event.proof
        ),
        recovery=RecoveryResult(
            recovery.status,
            recovery.seconds,
            recovery.phases,
            recovery.start,
            recovery.queued,
            recovery.noticed_after,
        ),
    )
