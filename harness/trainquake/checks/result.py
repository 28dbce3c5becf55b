"""The verdict on a whole run, as `result.json` stores it."""

from __future__ import annotations

from typing import Literal

import msgspec

from trainquake.checks import CHECKS, run_check, story
from trainquake.checks.faults_landed import unproven
from trainquake.checks.finding import Finding
from trainquake.history.cautions import cautions
from trainquake.history.events import FORMAT
from trainquake.history.goodput import Goodput, goodput
from trainquake.history.recoveries import Recovery
from trainquake.history.timeline import Timeline
from trainquake.words import counted, listed

RunVerdict = Literal["pass", "fail", "inconclusive"]
#: A diagnosis starts with causes and goes on to their effects.
_TELLING_ORDER = (
    "blast-radius",
    "quorum-continuity",
    "resume-parity",
    "peer-heal",
    "replica-agreement",
    "exact-replay",
    "recovery-time",
)


class RecoveryResult(msgspec.Struct):
    status: str
    seconds: float | None
    phases: dict[str, float]
    restart: str | None
    #: The wait for a new host, which `seconds` leaves out.
    queued: float = 0.0
    #: From the fault's landing until Monarch noticed, if it did.
    noticed_after: float | None = None


class FaultResult(msgspec.Struct, kw_only=True):
    kind: str
    #: As the scenario wrote it.
    target: str
    landed: bool
    victim: str | None = None
    phase: str | None = None
    step: int | None = None
    #: Seconds since the run began.
    at: float | None = None
    #: What shows that it landed, or why it did not.
    proof: str = ""
    recovery: RecoveryResult | None = None


class Result(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    name: str
    verdict: RunVerdict
    summary: str
    checks: list[Finding]
    faults: list[FaultResult]
    steps: int
    seconds: float
    seed: int
    time_scale: float
    warnings: list[str]
    #: The end of the log of a job that never trained, or that hung.
    log_tail: list[str]
    repeat: str
    started: str
    orchestrator: str
    goodput: Goodput
    quorums: list[story.QuorumResult]
    heals: list[story.HealResult]
    deaths: list[story.DeathResult]
    disk_reads: list[story.DiskReadResult]
    hosts: list[story.HostResult]
    #: What the ranks ran on, and torchft's class of the group between the replicas.
    device: str = ""
    process_group: str = ""

    @property
    def ran_on(self) -> str:
        return self.device and f"on {self.device}, with {self.process_group} between the replicas"


def judge(run: Timeline) -> Result:
    checks = [run_check(name, run) for name in CHECKS]
    verdicts = {check.verdict for check in checks}
    verdict: RunVerdict = (
        "fail" if "fail" in verdicts else "inconclusive" if "inconclusive" in verdicts else "pass"
    )
    missed = [
        FaultResult(
            kind=fault.kind, target=fault.target, landed=False, phase=fault.firing_phase, proof=reason
        )
        for entry, reason in unproven(run)
        for fault in [run.plan.faults[entry]]
    ]
    warned = [text for check in checks for text in check.figures.get("warnings", ())]
    return Result(
        name=run.plan.name,
        verdict=verdict,
        summary=_summary(run, verdict, checks),
        checks=checks,
        faults=[*map(_fault, run.recoveries), *missed],
        steps=run.last_step,
        seconds=run.end,
        seed=run.plan.seed,
        time_scale=run.plan.time_scale,
        warnings=list(
            dict.fromkeys([*run.plan.warnings, *run.records.warnings, *cautions(run.records), *warned])
        ),
        log_tail=run.records.ending.tail if run.records.ending else [],
        repeat=run.plan.repeat,
        started=run.records.started.started if run.records.started else "",
        orchestrator=run.plan.job.orchestrator,
        goodput=goodput(run),
        quorums=story.quorums(run),
        heals=story.heals(run),
        deaths=story.deaths(run),
        disk_reads=story.disk_reads(run),
        hosts=story.hosts(run),
        device=listed(sorted({rank.ready.device for rank in run.records.ranks if rank.ready})),
        process_group=run.process_group,
    )


def in_telling_order(checks: list[Finding]) -> list[Finding]:
    order = {name: place for place, name in enumerate(_TELLING_ORDER)}
    return sorted(checks, key=lambda check: order.get(check.name, len(order)))


def _summary(run: Timeline, verdict: RunVerdict, checks: list[Finding]) -> str:
    if verdict == "pass":
        passed = counted(sum(check.verdict == "pass" for check in checks), "check")
        faults = counted(len(run.recoveries), "fault")
        return f"{counted(run.last_step, 'step')} through {faults}; {passed} passed"
    decisive = [check for check in checks if check.verdict == verdict]
    if verdict == "fail":
        decisive = in_telling_order(decisive)
    elif run.gaps:
        return run.gaps[0]
    return "; ".join(check.summary for check in decisive[: 2 if verdict == "fail" else 1])


def _fault(recovery: Recovery) -> FaultResult:
    hit = recovery.hit
    assert hit.landed is not None
    return FaultResult(
        kind=hit.fault.kind,
        target=hit.fault.target,
        landed=True,
        victim=hit.victim,
        phase=hit.fault.firing_phase,
        step=hit.fired.step,
        at=hit.start,
        proof="; ".join(event.proof for event in (hit.landed, hit.ended) if event and event.proof),
        recovery=RecoveryResult(
            recovery.status,
            recovery.seconds,
            recovery.phases,
            recovery.start,
            recovery.queued,
            recovery.noticed_after,
        ),
    )
