"""Finds, as a command starts, that it is not the job which its scenario was written for."""

from __future__ import annotations

from trainquake.controller.hosts.network import Refused
from trainquake.history.events import Event, Ready
from trainquake.history.records import Records
from trainquake.stacks import stack_of


def refuse_another_job(records: Records, event: Event) -> None:
    if not isinstance(event, Ready) or not records.plan.job.command or records.ending:
        return
    if mismatch := stack_of(records.plan).mismatch(records, event):
        raise Refused(mismatch.key, mismatch.problem)
