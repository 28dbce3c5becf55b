"""The fault plans that a correct job should survive: kind × phase × role × overlap."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from trainquake.scenario.faults import KINDS, Fault
from trainquake.scenario.faults.base import PHASES
from trainquake.scenario.models import Job
from trainquake.scenario.timeouts import resolve_timeouts

#: Picks one of its options. They come simplest first.
Choose = Callable[[Sequence[Any]], Any]

OVERLAPS = ("alone", "second", "forever")
#: Silent corruption is not something to survive, and a mix is no kind of its own.
_LEFT_OUT = ("bit-flip", "mix")
#: The keys that change what a kind does, each with the values to try.
_VARIED = {"cut_from": ("all", "peers", "lighthouse"), "group": ("replicas", "ranks")}
_STEP_PHASES = (*PHASES[:4], None)
#: They come only while somebody rejoins.
_RECOVERY_PHASES = {
    "first": ["reconfigure"],
    "other": ["reconfigure"],
    "donor": [PHASES[5]],
    "healer": [PHASES[6], "reconfigure"],
}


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
    """Faults that begin when the job is calm. The cell describes the last of them."""

    cell: Cell
    faults: tuple[Fault, ...]


def variants() -> Iterator[Variant]:
    for kind, model in KINDS.items():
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
        """Nothing comes after a fault that never ends, since the job is never calm again."""
        return [cell for name in OVERLAPS[: 2 + last] for cell in self._by_overlap[name]]

    def episode(self, cell: Cell, choose: Choose, at_step: int = 1) -> Episode:
        keys: dict[str, Any] = {"target": self._target(cell.role), "phase": cell.phase, "at_step": at_step}
        if cell.variant.lasts:
            keys["duration"] = "forever" if cell.overlap == "forever" else choose(self.lengths)
        if cell.overlap != "second":
            return Episode(cell, (cell.variant.fault(**keys, when="calm"),))
        return Episode(
            cell, (self._opening(cell, choose, at_step), cell.variant.fault(**keys, when="trouble"))
        )

    def _opening(self, cell: Cell, choose: Choose, at_step: int) -> Fault:
        """The fault during whose recovery the cell's own one lands."""
        victims = [role for role in ("other", "first") if role != cell.role]
        kind = choose(self._openings(cell))
        lengths = self.lengths[2 if cell.phase in PHASES[4:] else 1 :]
        keys = {"duration": choose(lengths)} if kind == "freeze" else {}
        return KINDS[kind](
            target=self._target(choose(victims)), at_step=at_step, phase="after-commit", when="calm", **keys
        )

    def _openings(self, cell: Cell) -> list[str]:
        # Between them, the two must leave one copy of the weights.
        may_lose_two = self._job.replicas > 2 or cell.role in ("healer", "lighthouse")
        may_kill = self._restarts and (may_lose_two or not cell.variant.deadly)
        # If the others wait for a frozen replica, it never has to rejoin.
        may_freeze = self._spare > 0 or cell.phase not in PHASES[4:]
        return ["kill"] * may_kill + ["freeze"] * may_freeze

    def is_survivable(self, faults: Sequence[Fault]) -> bool:
        """For a plan that was made by changing one of this space's."""
        for fault in faults:
            variant = Variant(fault.kind, tuple((k, v) for k, v in fault.given().items() if k in _VARIED))
            role = "first" if fault.aim.replicas else fault.target
            overlap = (
                "forever" if math.isinf(fault.lasts) else "second" if fault.when == "trouble" else "alone"
            )
            if not self._is_survivable(variant, role, overlap):
                return False
        return True

    @property
    def _restarts(self) -> bool:
        return self._job.orchestrator != "none"

    def _target(self, role: str) -> str:
        return {"first": "replica:0", "other": f"replica:{self._job.replicas - 1}"}.get(role, role)

    def _cells(self) -> Iterator[Cell]:
        for variant in variants():
            for role in ("other", "first", "lighthouse", "donor", "healer"):
                if self._can_be_aimed(variant, role):
                    overlaps = [name for name in OVERLAPS if self._is_survivable(variant, role, name)]
                    cells = (Cell(variant, at, role, name) for name in overlaps for at in _phases(role, name))
                    yield from (cell for cell in cells if cell.overlap != "second" or self._openings(cell))

    def _can_be_aimed(self, variant: Variant, role: str) -> bool:
        if self._job.replicas < 2 and dict(variant.settings).get("cut_from") == "peers":
            return False
        if role == "lighthouse" and (
            variant.model.in_rank or dict(variant.settings).get("cut_from", "all") != "all"
        ):
            return False
        return self._allowed(variant.fault(target=self._target(role), at_step=1))

    def _is_survivable(self, variant: Variant, role: str, overlap: str) -> bool:
        model, replicas, deadly = variant.model, self._job.replicas, variant.deadly
        if deadly and not self._restarts:
            return False
        if overlap == "forever":
            return variant.lasts and model.blocks and role in ("first", "other") and self._spare > 0
        if replicas < 2:
            return overlap == "alone" and (role == "lighthouse" or not deadly)
        # With two replicas, the one that is not behind has the only copy of the weights.
        return overlap == "alone" or not deadly or replicas > 2 or role in ("healer", "lighthouse")


def _phases(role: str, overlap: str) -> list[str | None]:
    during = list(_RECOVERY_PHASES.get(role, ())) if overlap == "second" else []
    return [*(() if role in ("donor", "healer") else _STEP_PHASES), *during]
