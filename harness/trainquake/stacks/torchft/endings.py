"""torchft's replicas end one by one, and the job lives while any of them does."""

from __future__ import annotations

from collections.abc import Sequence

from trainquake.history.events import Exited
from trainquake.history.model import Attempt
from trainquake.history.records import Records
from trainquake.scenario.models import Job
from trainquake.stacks.base import JobDeath


class TorchftEndings:
    leaves_replicas_behind = True

    def was_killed(self, records: Records, ended: Exited) -> bool:
        return any(
            injection.fault.fatal
            and (injection.component, injection.fired.attempt) == (ended.component, ended.attempt)
            for injection in records.injections.values()
        )

    def has_finished(self, attempt: Attempt) -> bool:
        return any(rank.rounds for rank in attempt.ranks.values())

    def death(self, attempts: Sequence[Attempt], step: int) -> JobDeath:
        return JobDeath(f"no replica was left after step {step}", attempts[0])

    def may_pause(self, job: Job) -> bool:
        return job.steps is None and job.duration is None
