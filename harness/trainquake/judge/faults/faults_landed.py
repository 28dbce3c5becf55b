"""Every entry of `faults` landed at least once, and every occurrence that fell due has proof."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from trainquake.history.model import InjectionRecord
from trainquake.history.timeline import Timeline
from trainquake.host.plugins import check
from trainquake.host.protocol import Component
from trainquake.host.protocol.terms import FILE_PHASES
from trainquake.judge.faults.cuts import went_around
from trainquake.judge.finding import Finding, finding, first_of
from trainquake.scenario.faults import Fault
from trainquake.scenario.faults.trigger import DURING_RECOVERY
from trainquake.words import counted, listed, seconds


@check("faults-landed", order=1)
def faults_landed(run: Timeline) -> Finding:
    proofs = [
        f"{injection.label} at {injection.start:.2f} s, step {injection.fired.step}: {injection.landed.proof}"
        + (f"; {injection.ended.proof}" if injection.ended and injection.ended.proof else "")
        for injection in run.records.injections.values()
        if injection.landed and not went_around(run, injection)
    ]
    if problems := [*(reason for _, reason in unproven(run)), *_restarts_not_made(run)]:
        return finding("inconclusive", first_of(problems), problems + proofs, landed=len(proofs))
    summary = f"{counted(len(proofs), 'fault')} landed, with proof" if proofs else "no fault was planned"
    return finding("pass", summary, proofs, landed=len(proofs))


def unproven(run: Timeline) -> Iterator[tuple[int, str]]:
    """For each fault that should have landed and has no proof: its entry, and why."""
    plan, records = run.plan, run.records
    injections: dict[int, list[InjectionRecord]] = defaultdict(list)
    for injection in records.injections.values():
        injections[injection.fired.occurrence].append(injection)
    # A timed fault is sent a little ahead, so the job may have ended before its time.
    due = {index for index in (*records.due, *injections) if records.due.get(index, 0) <= run.end}
    if (
        records.clock is not None
        and records.ending
        and records.ending.reason == "completed"
        and not plan.job.steps
    ):
        # Not taken on the controller's word alone.
        length = plan.job.duration or 0
        due |= {
            index for index, each in enumerate(plan.occurrences) if each.at is not None and each.at < length
        }
    for occurrence in sorted(due):
        fault, tries = plan.fault_of(occurrence), injections[occurrence]
        for injection in tries:
            if why := went_around(run, injection):
                yield plan.occurrences[occurrence].entry, f"{injection.label} did not land: {why}"
        victims: set[Component] = {injection.component for injection in tries if injection.landed}
        if victims and (fault.hits_writers or victims >= fault.aim.group(plan.job.replicas)):
            continue
        last = next((injection for injection in reversed(tries) if injection.component not in victims), None)
        if last is None:
            reason = (
                f"{fault.label()} fell due, but {_no_stage(run, fault) or _never_ready(fault.firing_phase)}"
            )
        else:
            why = last.missed.reason if last.missed else "it met nothing to act on"
            if fault.needs == "rccl" and not last.missed:
                why = f"the rank made no such call of RCCL or NCCL; the replicas use {run.process_group}"
            reason = f"{last.label} did not land: {why}"
        yield plan.occurrences[occurrence].entry, reason
    for entry in sorted(set(range(len(plan.faults))) - {plan.occurrences[index].entry for index in due}):
        yield entry, f"{plan.faults[entry].label()} never fired: {_why_not(run, entry)}"


def _restarts_not_made(run: Timeline) -> Iterator[str]:
    job, ending = run.plan.job, run.records.ending
    if ending is None or ending.reason not in ("completed", "job-ended"):
        return
    if job.restart_when_finished and not run.records.restarted_when_finished:
        yield "the job was stopped before it had finished, so it was not started again; remove job.steps"
    worlds = {rank.joined.world for rank in run.records.ranks}
    if len(worlds) < len(set(job.ranks)):
        yield (
            f"job.ranks has {listed(job.ranks)}, and the job trained only on {listed(sorted(worlds))};"
            " each number needs a restart with steps left to make, and the command has to act on {ranks}"
        )


def _never_ready(phase: str | None) -> str:
    return f"its target never reached {phase}" if phase else "its target was never there to hit"


def _no_stage(run: Timeline, fault: Fault) -> str:
    held = {stage for rank in run.records.ranks if rank.ready for stage in rank.ready.stages}
    if fault.aim.stage is None or fault.aim.stage in held:
        return ""
    if held:
        return f"the pipeline has only stages 0 to {max(held)}"
    return "no rank has built a stage with torch.distributed.pipelining; aim at a rank"


def _why_not(run: Timeline, entry: int) -> str:
    fault = run.plan.faults[entry]
    if why := _no_stage(run, fault):
        return why
    if fault.when is not None:
        turn = (
            "the job had recovered from the fault above before this one could land"
            if fault.when == DURING_RECOVERY
            else "the job never recovered from the faults above"
        )
        return f"{turn}, or {_never_ready(fault.firing_phase)}"
    if fault.at_step is not None:
        if fault.at_step > run.last_step:
            return f"it was aimed at step {fault.at_step}, and the job ended at step {run.last_step}"
        if fault.phase in FILE_PHASES:
            number = f"file operation {fault.file_operation}" if fault.file_operation else "a file operation"
            where = f"{number} under the checkpoint folder, while {fault.phase}"
            return f"from step {fault.at_step} on, its target never reached {where}"
        return f"from step {fault.at_step} on, {_never_ready(fault.firing_phase)}"
    if run.records.clock is None:
        return "the fault clock never started, since the replicas never all committed a step together"
    if run.plan.job.steps and run.last_step >= run.plan.job.steps:
        made = counted(run.plan.job.steps, "step")
        return f"it had not fallen due when the job had made its {made}; raise job.steps"
    return f"it had not fallen due when the job ended, after {seconds(run.end - run.records.clock)}"
