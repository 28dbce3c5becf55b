"""How much a pass has proved."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec

from trainquake.judge.finding import Finding
from trainquake.words import listed

#: The strongest comes first.
LEVELS = ("exact", "exact but for the noise", "by a replay", "by relations")


class Proof(msgspec.Struct):
    #: How the job's updates and its data were compared: one of `LEVELS`, or empty if they were not.
    updates: str = ""
    data: str = ""
    not_checked: list[str] = []

    @property
    def level(self) -> str:
        """Equal updates come only from equal data."""
        return self.updates or ("by relations" if self.data else "")

    @property
    def left_out(self) -> list[str]:
        is_exact = self.level in LEVELS[:2]
        missing = [f"the {name}" for name in ("updates", "data") if not (getattr(self, name) or is_exact)]
        return list(dict.fromkeys([*missing, *self.not_checked]))

    def __str__(self) -> str:
        proved = f"proved {self.level}" if self.level else "nothing was proved of the training"
        return proved + (f"; not checked: {listed(self.left_out)}" if self.left_out else "")


def proof_of(findings: Iterable[Finding]) -> Proof:
    findings = list(findings)

    def best(name: str) -> str:
        levels = [found.compared[name] for found in findings if name in found.compared]
        return min(levels, key=LEVELS.index, default="")

    return Proof(best("updates"), best("data"), [text for found in findings for text in found.not_checked])
