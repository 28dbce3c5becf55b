"""The fault plans that a correct job should survive: kind × phase × role × overlap."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from trainquake.scenario.faults import KINDS, Fault
from trainquake.scenario.faults.base import BUILT_IN
from trainquake.scenario.faults.network import SIDES
from trainquake.scenario.faults.trigger import AFTER_RECOVERY, DURING_RECOVERY
from trainquake.scenario.models import Job
from trainquake.scenario.timeouts import resolve_timeouts
from trainquake.stacks import STACKS
from trainquake.stacks.search import Variant

#: Picks one of its options. They come simplest first.
Choose = Callable[[Sequence[Any]], Any]

OVERLAPS = ("alone", "second", "forever")
#: Silent corruption is not something to survive, a mix is no kind of its own, and a command is the user's.
#: Many a job leaves power losses and damaged files to its storage. Only a run shows whether it uses RDMA.
_LEFT_OUT = ("bit-flip", "mix", "command", "power-loss", "corrupt-checkpoint", "rdma-error")
#: The keys that change what a kind does, each with the values to try.
_VARIED = {"cut_from": SIDES, "group": ("replicas", "ranks")}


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
        self._stack = STACKS[job.stack]
        self._rules = self._stack.search_rules(job)
        self._terms = terms = job.terms
        self._recovery_phases = [phase.name for phase in terms.recovery_phases]
        #: The roles that have a phase of their own.
        self._roles = [phase.role for phase in terms.recovery_phases if phase.role]
        self._timeouts = resolve_timeouts(job)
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
        return self._rules.openings(cell.variant, cell.role, cell.phase)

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
                        for at in self._rules.phases(variant, role, name)
                    )
                    yield from (cell for cell in cells if cell.overlap != "second" or self._openings(cell))

    def _can_be_aimed(self, variant: Variant, role: str) -> bool:
        if self._job.replicas < 2 and dict(variant.settings).get("cut_from") == "peers":
            return False
        if role in self._terms.services and (
            variant.model.in_rank or dict(variant.settings).get("cut_from", "all") != "all"
        ):
            return False
        # A job that does not need checkpoints may write none at all.
        if variant.model.needs == "storage" and not self._stack.needs_checkpoints:
            return False
        fault = variant.fault(target=self._target(role), at_step=1)
        return self._rules.is_worth_trying(variant, role, fault) and self._allowed(fault)

    def _is_survivable(self, variant: Variant, role: str, overlap: str) -> bool:
        if variant.deadly and not self._job.restart_policy.restarts:
            return False
        return self._rules.is_survivable(variant, role, overlap)
