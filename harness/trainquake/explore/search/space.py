"""The fault plans that a correct job should survive: kind × phase × role × overlap."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from trainquake.host.protocol.terms import LOADING, SAVING
from trainquake.scenario.faults import KINDS, Fault
from trainquake.scenario.faults.base import BUILT_IN
from trainquake.scenario.faults.network import SIDES
from trainquake.scenario.faults.trigger import AFTER_RECOVERY, DURING_RECOVERY
from trainquake.scenario.models import Job
from trainquake.scenario.timeouts import resolve_timeouts
from trainquake.scenario.validation import misaimed

#: Picks one of its options. They come simplest first.
Choose = Callable[[Sequence[Any]], Any]

OVERLAPS = ("alone", "second", "forever")
#: Silent corruption is not something to survive, a mix is no kind of its own, and a command is the user's.
#: Many a job leaves power losses and damaged files to its storage. Only a run shows whether it uses RDMA.
_LEFT_OUT = ("bit-flip", "mix", "command", "power-loss", "corrupt-checkpoint", "rdma-error")
#: The keys that change what a kind does, each with the values to try.
_VARIED = {"cut_from": SIDES, "group": ("replicas", "ranks")}


@dataclass(frozen=True)
class Variant:
    kind: str
    settings: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        return self.kind + "".join(f"[{value}]" for _, value in self.settings)

    @property
    def model(self) -> type[Fault]:
        return KINDS[self.kind]

    @property
    def lasts(self) -> bool:
        return "duration" in self.model.model_fields

    @property
    def deadly(self) -> bool:
        """It may cost the victim its state, as whatever is raised inside a rank may."""
        raised = self.model.in_rank and not self.lasts
        return self.model.fatal or raised or ("group", "ranks") in self.settings

    def fault(self, **keys: Any) -> Fault:
        keys.update(self.settings)
        return self.model(**keys)


@dataclass(frozen=True)
class Cell:
    variant: Variant
    phase: str | None
    #: "first" is replica 0, which hosts the store and is the first donor. "other" is the last replica.
    role: str
    overlap: str

    @property
    def features(self) -> tuple[str, ...]:
        return (
            f"kind {self.variant}",
            f"phase {self.phase or 'any'}",
            f"role {self.role}",
            f"overlap {self.overlap}",
        )


@dataclass(frozen=True)
class Episode:
    """Faults that begin once the job has recovered from all others. The cell describes the last of them."""

    cell: Cell
    faults: tuple[Fault, ...]


def variants() -> Iterator[Variant]:
    for kind, model in BUILT_IN.items():
        keys = [key for key in _VARIED if key in model.model_fields]
        # Which side a slow link is on makes no difference worth a run.
        if kind not in _LEFT_OUT:
            yield from (
                (Variant(kind, ((keys[0], value),)) for value in _VARIED[keys[0]])
                if keys and model.blocks
                else [Variant(kind)]
            )


class Space:
    def __init__(self, job: Job, allowed: Callable[[Fault], bool] = lambda fault: not fault.needs) -> None:
        self._job = job
        self._terms = terms = job.terms
        self._recovery_phases = [phase.name for phase in terms.recovery_phases]
        #: The roles that have a phase of their own.
        self._roles = [phase.role for phase in terms.recovery_phases if phase.role]
        #: Victims that hold no copy of the weights that the job needs.
        self._dispensable = (*terms.services, *terms.roles_behind)
        self._timeouts = resolve_timeouts(job)
        self._spare = job.replicas - (job.min_replicas or job.replicas // 2 + 1)
        self._allowed = allowed
        self.cells = list(self._cells())
        self._by_overlap = {name: [cell for cell in self.cells if cell.overlap == name] for name in OVERLAPS}

    @property
    def lengths(self) -> list[float]:
        """Too short to be noticed, long enough for an eviction, and longer than any wait for it."""
        heartbeat, join = self._timeouts["heartbeat"], self._timeouts["join"]
        return [
            round(length, 3) for length in (heartbeat / 2, 1.5 * heartbeat, max(1.5 * join, 3 * heartbeat))
        ]

    def cells_for(self, last: bool) -> list[Cell]:
        """Nothing comes after a fault that never ends, since the job never recovers from it."""
        return [cell for name in OVERLAPS if last or name != "forever" for cell in self._by_overlap[name]]

    def episode(self, cell: Cell, choose: Choose, at_step: int = 1) -> Episode:
        keys: dict[str, Any] = {"target": self._target(cell.role), "phase": cell.phase, "at_step": at_step}
        if cell.variant.lasts:
            keys["duration"] = "forever" if cell.overlap == "forever" else choose(self.lengths)
        if cell.overlap != "second":
            return Episode(cell, (cell.variant.fault(**keys, when=AFTER_RECOVERY),))
        return Episode(
            cell, (self._opening(cell, choose, at_step), cell.variant.fault(**keys, when=DURING_RECOVERY))
        )

    def _opening(self, cell: Cell, choose: Choose, at_step: int) -> Fault:
        """The fault during whose recovery the cell's own one lands."""
        victims = [role for role in ("other", "first") if role != cell.role]
        kind = choose(self._openings(cell))
        _, evicted, longest = self.lengths
        lengths = [longest] if cell.phase in self._recovery_phases else [evicted, longest]
        keys = {"duration": choose(lengths)} if kind == "freeze" else {}
        return KINDS[kind](
            target=self._target(choose(victims)),
            at_step=at_step,
            phase=self._terms.after_commit,
            when=AFTER_RECOVERY,
            **keys,
        )

    def _openings(self, cell: Cell) -> list[str]:
        if self._terms.is_one_group:
            return ["kill"] * self._restarts
        # Between them, the two must leave one copy of the weights.
        may_lose_two = self._job.replicas > 2 or cell.role in self._dispensable
        may_kill = self._restarts and (may_lose_two or not cell.variant.deadly)
        # If the others wait for a frozen replica, it never has to rejoin.
        may_freeze = self._spare > 0 or cell.phase not in self._recovery_phases
        return ["kill"] * may_kill + ["freeze"] * may_freeze

    def is_survivable(self, faults: Sequence[Fault]) -> bool:
        """For a plan that was made by changing one of this space's."""
        for fault in faults:
            variant = Variant(fault.kind, tuple((k, v) for k, v in fault.given().items() if k in _VARIED))
            role = "first" if fault.aim.replicas else fault.target
            overlap = (
                "forever"
                if math.isinf(fault.lasts)
                else "second"
                if fault.when == DURING_RECOVERY
                else "alone"
            )
            if not self._is_survivable(variant, role, overlap):
                return False
        return True

    @property
    def _restarts(self) -> bool:
        return self._job.restart_policy.restarts

    def _target(self, role: str) -> str:
        noun = self._terms.replica
        return {"first": f"{noun}:0", "other": f"{noun}:{self._job.replicas - 1}"}.get(role, role)

    def _cells(self) -> Iterator[Cell]:
        for variant in variants():
            for role in ("other", "first", *self._terms.services, *self._roles):
                if self._can_be_aimed(variant, role):
                    overlaps = [name for name in OVERLAPS if self._is_survivable(variant, role, name)]
                    cells = (
                        Cell(variant, at, role, name)
                        for name in overlaps
                        for at in self._phases(variant, role, name)
                    )
                    yield from (cell for cell in cells if cell.overlap != "second" or self._openings(cell))

    def _can_be_aimed(self, variant: Variant, role: str) -> bool:
        if self._job.replicas < 2 and dict(variant.settings).get("cut_from") == "peers":
            return False
        if role in self._terms.services and (
            variant.model.in_rank or dict(variant.settings).get("cut_from", "all") != "all"
        ):
            return False
        # A torchft job may write no checkpoints at all.
        if variant.model.needs == "storage" and not self._terms.is_one_group:
            return False
        fault = variant.fault(target=self._target(role), at_step=1)
        if not self._terms.is_one_group:
            return self._allowed(fault)
        is_needless = (role == "other" and self._job.replicas == 1) or ("group", "ranks") in variant.settings
        return not (is_needless or any(misaimed(fault, self._job, None))) and self._allowed(fault)

    def _is_survivable(self, variant: Variant, role: str, overlap: str) -> bool:
        model, replicas, deadly = variant.model, self._job.replicas, variant.deadly
        if deadly and not self._restarts:
            return False
        if self._terms.is_one_group:
            # Its state is on disk, and it cannot go on without any rank.
            return overlap == "alone" or (
                overlap == "second" and not model.in_rank and variant.kind != "disk-full"
            )
        if overlap == "forever":
            return variant.lasts and model.blocks and role in ("first", "other") and self._spare > 0
        if replicas < 2:
            return overlap == "alone" and (role in self._terms.services or not deadly)
        # With two replicas, the one that is not behind has the only copy of the weights.
        return overlap == "alone" or not deadly or replicas > 2 or role in self._dispensable

    def _phases(self, variant: Variant, role: str, overlap: str) -> list[str | None]:
        if self._terms.is_one_group:
            in_a_step: list[str | None] = [*self._terms.step_phases, None]
            return [LOADING] if overlap == "second" else in_a_step + [SAVING] * (not variant.model.in_rank)
        found: list[str | None] = [] if role in self._roles else [*self._terms.step_phases, None]
        # These come only while somebody rejoins.
        if overlap == "second" and role not in self._terms.services:
            found += [phase.name for phase in self._terms.recovery_phases if phase.role == role]
            if role not in self._roles or role in self._terms.roles_behind:
                found += [phase.name for phase in self._terms.recovery_phases if not phase.role]
        return found
