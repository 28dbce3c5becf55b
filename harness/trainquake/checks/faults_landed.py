"""Every entry of `faults` landed at least once, and every occurrence that fell due has proof."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from trainquake.checks.finding import Finding, finding, first_of
from trainquake.history.subjects import Hit
from trainquake.history.timeline import Timeline
from trainquake.words import counted, seconds


def check(run: Timeline) -> Finding:
    proofs = [
        f"{hit.label} at {hit.start:.2f} s, step {hit.fired.step}: {hit.landed.proof}"
        + (f"; {hit.ended.proof}" if hit.ended and hit.ended.proof else "")
        for hit in run.records.hits.values()
        if hit.landed
    ]
    if problems := [reason for _, reason in unproven(run)]:
        return finding("inconclusive", first_of(problems), problems + proofs, landed=len(proofs))
    summary = f"{counted(len(proofs), 'fault')} landed, with proof" if proofs else "no fault was planned"
    return finding("pass", summary, proofs, landed=len(proofs))


def unproven(run: Timeline) -> Iterator[tuple[int, str]]:
    """For each fault that should have landed and has no proof: its entry, and why."""
    plan, records = run.plan, run.records
    hits: dict[int, list[Hit]] = defaultdict(list)
    for hit in records.hits.values():
        hits[hit.fired.occurrence].append(hit)
    # A timed fault is sent a little ahead, so the job may have ended before its time.
    owed = {index for index in (*records.due, *hits) if records.due.get(index, 0) <= run.end}
    if (
        records.clock is not None
        and records.ending
        and records.ending.reason == "completed"
        and not plan.job.steps
    ):
        # Not taken on the runner's word alone.
        length = plan.job.duration or 0
        owed |= {
            index for index, each in enumerate(plan.occurrences) if each.at is not None and each.at < length
        }
    for occurrence in sorted(owed):
        fault, tries = plan.fault_of(occurrence), hits[occurrence]
        victims = {hit.replica for hit in tries if hit.landed}
        if victims and victims >= fault.aim.group(plan.job.replicas):
            continue
        last = next((hit for hit in reversed(tries) if hit.replica not in victims), None)
        if last is None:
            reason = f"{fault.label()} fell due, but {_never_ready(fault.firing_phase)}"
        else:
            why = last.missed.reason if last.missed else "it met nothing to act on"
            if fault.needs == "rccl" and not last.missed:
                why = f"the rank made no such call of RCCL or NCCL; the replicas use {run.process_group}"
            reason = f"{last.label} did not land: {why}"
        yield plan.occurrences[occurrence].entry, reason
    for entry in sorted(set(range(len(plan.faults))) - {plan.occurrences[index].entry for index in owed}):
        yield entry, f"{plan.faults[entry].label()} never fired: {_why_not(run, entry)}"


def _never_ready(phase: str | None) -> str:
    return f"its target never reached {phase}" if phase else "its target was never there to hit"


def _why_not(run: Timeline, entry: int) -> str:
    fault = run.plan.faults[entry]
    if fault.when is not None:
        turn = "the trouble was over first" if fault.when == "trouble" else "the job was never calm"
        return f"{turn}, or {_never_ready(fault.firing_phase)}"
    if fault.at_step is not None:
        if fault.at_step > run.last_step:
            return f"it was aimed at step {fault.at_step}, and the job ended at step {run.last_step}"
        return f"from step {fault.at_step} on, {_never_ready(fault.firing_phase)}"
    if run.records.clock is None:
        return "the fault clock never started, since the replicas never all committed a step together"
    return f"it had not fallen due when the job ended, after {seconds(run.end - run.records.clock)}"
