"""Whether a job's collectives went around a cut, by a path that the fault does not reach."""

from __future__ import annotations

from trainquake.history.model import InjectionRecord
from trainquake.history.timeline import Timeline
from trainquake.scenario.faults.network import NetworkFault
from trainquake.words import counted


def went_around(run: Timeline, injection: InjectionRecord) -> str:
    """What shows that they did, or nothing."""
    fault, job = injection.fault, run.plan.job
    if not (injection.landed and isinstance(fault, NetworkFault) and fault.is_a_full_cut):
        return ""
    far = set(fault.others(injection.component, job.replicas, run.plan.services))
    # By the victim's own clock, and only steps that began and ended inside the cut.
    until = min(injection.end, injection.start + fault.lasts, run.end)
    steps = [
        (each.work_began, each.ended.t, each.step)
        for rank in run.records.first_ranks.get(injection.component, ())
        for each in rank.rounds
        if each.committed and each.ended and injection.start < each.work_began and each.ended.t < until
        if each.commit and each.commit.committers & far
    ]
    if not steps:
        return ""
    # Ranks that have no commit protocol may go on alone for some steps. If they then waited, it was felt.
    if job.restart_policy.spreads_crashes and until - steps[-1][1] > 2 * max(
        end - start for start, end, _ in steps
    ):
        return ""
    return (
        f"the job's collectives went around it: from step {steps[0][2]} on, the two sides made"
        f" {counted(len(steps), 'step')} together during the cut. They may use shared memory, a GPU link,"
        " or a network that it does not reach"
    )
