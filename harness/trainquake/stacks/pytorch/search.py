"""A plain job cannot go on without any rank, and its state is on disk. It survives whatever ends."""

from __future__ import annotations

from trainquake.host.protocol.terms import LOADING, SAVING
from trainquake.scenario.faults import Fault
from trainquake.scenario.models import Job
from trainquake.scenario.validation import misaimed
from trainquake.stacks.search import Variant


class PytorchSearch:
    def __init__(self, job: Job) -> None:
        self._job = job

    def is_worth_trying(self, variant: Variant, role: str, fault: Fault) -> bool:
        # The only node is the first too, and all ranks share one process group.
        is_a_repeat = (role == "other" and self._job.replicas == 1) or ("group", "ranks") in variant.settings
        return not is_a_repeat and not any(misaimed(fault, self._job, None))

    def is_survivable(self, variant: Variant, role: str, overlap: str) -> bool:
        can_land_in_a_load = not variant.model.in_rank and variant.kind != "disk-full"
        return overlap == "alone" or (overlap == "second" and can_land_in_a_load)

    def phases(self, variant: Variant, role: str, overlap: str) -> list[str | None]:
        if overlap == "second":
            return [LOADING]
        in_a_step = [*self._job.terms.step_phases, None]
        return in_a_step if variant.model.in_rank else [*in_a_step, SAVING]

    def openings(self, variant: Variant, role: str, phase: str | None) -> list[str]:
        return ["kill"] if self._job.restart_policy.restarts else []
