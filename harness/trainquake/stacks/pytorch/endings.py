"""A plain job's nodes end together."""

from __future__ import annotations

import math
from collections.abc import Sequence

from trainquake.history.events import Exited
from trainquake.history.model import Attempt
from trainquake.history.records import Records
from trainquake.scenario.models import Job
from trainquake.stacks.base import JobDeath


class PytorchEndings:
    leaves_replicas_behind = False

    def was_killed(self, records: Records, ended: Exited) -> bool:
        # If its launcher has started new ranks since a fault, the job has outlived that fault.
        ranks = records.attempt(ended.component, ended.attempt).ranks.values()
        last_start = max((rank.joined.t for rank in ranks), default=0.0)
        return any(
            injection.fault.fatal
            and injection.fired.attempt == ended.attempt
            and last_start <= injection.fired.t
            for injection in records.injections.values()
        )

    def has_finished(self, attempt: Attempt) -> bool:
        # After a resume from its last checkpoint, a job has no step left to make.
        return True

    def death(self, attempts: Sequence[Attempt], step: int) -> JobDeath:
        return JobDeath(f"the job was down for good after step {step}", min(attempts, key=_first_exit))

    def may_pause(self, job: Job) -> bool:
        return True


def _first_exit(attempt: Attempt) -> tuple[bool, float]:
    """Sorts the nodes that ended by themselves before those that were stopped."""
    return min(((ended.requested, ended.t) for ended in attempt.exits), default=(True, math.inf))
