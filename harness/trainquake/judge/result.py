"""The verdict on a whole run, as `result.json` stores it."""

from __future__ import annotations

import msgspec

from trainquake.history.events import FORMAT
from trainquake.history.goodput import Goodput
from trainquake.host.plugins.registry import IMPORTED, Check
from trainquake.host.protocol import Mechanism
from trainquake.judge import facts
from trainquake.judge.finding import Finding
from trainquake.judge.proof import Proof
from trainquake.judge.verdict import RunVerdict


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
    #: What applied a network fault.
    mechanism: Mechanism | None = None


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
    quorums: list[facts.QuorumResult]
    heals: list[facts.HealResult]
    deaths: list[facts.CrashResult]
    disk_reads: list[facts.DiskReadResult]
    hosts: list[facts.HostResult]
    #: What the ranks ran on, and the class of the process group between the replicas.
    device: str = ""
    process_group: str = ""
    metrics: dict[str, facts.MetricResult] = {}
    #: The files of the plug-ins that were used.
    plugins: list[str] = []
    hangs: list[facts.HangResult] = []
    known_defects: list[facts.DefectResult] = []
    outside: facts.OutsideResult = msgspec.field(default_factory=facts.OutsideResult)
    #: What was tested: the user's command, or else a built-in workload. And the profile's file, if any.
    command: list[str] = []
    workload: str = ""
    profile: str = ""
    #: The trainer's git commit, the user's label, and the version of trainquake that made the run.
    commit: str = ""
    label: str = ""
    version: str = ""
    #: From the start of the first replica until its first step was committed.
    start_seconds: float | None = None
    #: For some steps, the mean loss over the second half of the way to each.
    loss_by_step: dict[int, float] = {}
    #: How much its checks have proved.
    proof: Proof = msgspec.field(default_factory=Proof)

    @property
    def diagnosis(self) -> list[str]:
        """Why it did not pass, and what to do, as far as that is known."""
        lines = []
        for hang in self.hangs:
            lines.append(f"hang: {hang.summary}")
            for group in [each for each in hang.groups if not each.is_waiting][:2]:
                lines += [f"    {line}" for frame in group.stack[-6:] for line in frame.splitlines()]
        return lines + [line for defect in self.known_defects for line in defect.lines()]

    @property
    def ran_on(self) -> str:
        between = f", with {self.process_group} between the replicas" if self.process_group else ""
        return self.device and f"on {self.device}{between}"


def causes_first(checks: list[Finding]) -> list[Finding]:
    """In the order of a diagnosis, which starts with causes and goes on to their effects."""
    return sorted(
        checks,
        key=lambda each: (Check if each.plugin else IMPORTED.checks.get(each.name, Check)).diagnosis_order,
    )


def by_cause(checks: list[Finding]) -> list[list[Finding]]:
    """In their order, but with those together that did not pass and say the same."""
    groups: dict[object, list[Finding]] = {}
    for each in checks:
        is_bad = each.verdict in ("fail", "inconclusive")
        groups.setdefault((each.verdict, each.summary) if is_bad else each.name, []).append(each)
    return list(groups.values())
