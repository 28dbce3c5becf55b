"""A torchft job survives whatever leaves it enough replicas and one copy of the weights."""

from __future__ import annotations

from trainquake.scenario.faults import Fault
from trainquake.scenario.models import Job
from trainquake.stacks.search import Variant


class TorchftSearch:
    def __init__(self, job: Job) -> None:
        self._job, self._terms = job, job.terms
        #: Victims that hold no copy of the weights that the job needs.
        self._dispensable = (*job.terms.services, *job.terms.roles_behind)
        self._spare_replicas = job.replicas - (job.min_replicas or job.replicas // 2 + 1)

    def is_worth_trying(self, variant: Variant, role: str, fault: Fault) -> bool:
        return True

    def is_survivable(self, variant: Variant, role: str, overlap: str) -> bool:
        if overlap == "forever":
            can_be_left_out = role in ("first", "other") and self._spare_replicas > 0
            return variant.lasts and variant.model.blocks and can_be_left_out
        if self._job.replicas < 2:
            return overlap == "alone" and (role in self._terms.services or not variant.deadly)
        return overlap == "alone" or self._leaves_the_weights(variant, role)

    def phases(self, variant: Variant, role: str, overlap: str) -> list[str | None]:
        terms = self._terms
        own_phases = [phase.name for phase in terms.recovery_phases if phase.role == role]
        found: list[str | None] = [] if own_phases else [*terms.step_phases, None]
        # The phases of a recovery are reached only while a replica rejoins.
        if overlap == "second" and role not in terms.services:
            found += own_phases
            if not own_phases or role in terms.roles_behind:
                found += [phase.name for phase in terms.recovery_phases if not phase.role]
        return found

    def openings(self, variant: Variant, role: str, phase: str | None) -> list[str]:
        kinds = []
        if self._job.restart_policy.restarts and self._leaves_the_weights(variant, role):
            kinds.append("kill")
        # If the others have to wait for a frozen replica, it never rejoins.
        needs_a_rejoin = any(phase == recovery.name for recovery in self._terms.recovery_phases)
        if self._spare_replicas > 0 or not needs_a_rejoin:
            kinds.append("freeze")
        return kinds

    def _leaves_the_weights(self, variant: Variant, role: str) -> bool:
        """Whether a copy of the weights outlives this fault, if it comes while one replica is behind."""
        return not variant.deadly or self._job.replicas > 2 or role in self._dispensable
