"""What the search asks a stack, to learn which faults a correct job of it should survive."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

from trainquake.scenario.faults import KINDS, Fault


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


class SearchRules(Protocol):
    """For one job.

    A `role` is "first" or "other" for a replica, or else a service or a role of the stack's. An `overlap` is
    "alone", "second" for a fault during another's recovery, or "forever".
    """

    def is_worth_trying(self, variant: Variant, role: str, fault: Fault) -> bool:
        """`fault` is the variant, aimed at that role."""

    def is_survivable(self, variant: Variant, role: str, overlap: str) -> bool:
        """Given that the job is restarted if the fault kills it."""

    def phases(self, variant: Variant, role: str, overlap: str) -> list[str | None]:
        """Where the fault can land. None is any moment."""

    def openings(self, variant: Variant, role: str, phase: str | None) -> list[str]:
        """The kinds of fault during whose recovery this one can come second."""
