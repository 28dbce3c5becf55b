"""Finds, as a command starts, that it is not the job which its scenario was written for."""

from __future__ import annotations

from trainquake.controller.hosts.network import Refused
from trainquake.history.events import Event, Ready
from trainquake.history.records import Records
from trainquake.words import counted


def refuse_another_job(records: Records, event: Event) -> None:
    plan = records.plan
    if not isinstance(event, Ready) or not plan.job.command or plan.job.terms.is_one_group or records.ending:
        return
    if plan.job.sync not in (None, event.sync):
        fix = f'put sync = "{event.sync}" beside the command'
        raise Refused("job.sync", f"is {plan.job.sync}, and the command trains with {event.sync}; {fix}")
    ranks = records.attempt(event.replica, event.attempt).ranks[event.rank].joined.ranks
    for _, fault in plan.kinds():
        if (fault.aim.rank or 0) >= ranks:
            raise Refused(
                fault.kind, f"is aimed at {fault.target}, and a replica has {counted(ranks, 'rank')}"
            )
