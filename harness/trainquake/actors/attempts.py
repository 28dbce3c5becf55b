"""Decides what each report of a failure leads to."""

from __future__ import annotations

import re


class Attempts:
    """Monarch reports one death two to four times, some of them long after the restart."""

    def __init__(self, replica: int, in_place: int) -> None:
        self.incarnation = -1
        self._replica = replica
        self._in_place = in_place
        self._failures_here = 0
        self._failed = False

    def begin(self) -> str:
        """The name of the next incarnation's mesh, by which its reports are known."""
        self.incarnation += 1
        self._failed = False
        return f"{name_of(self._replica)}_incarnation{self.incarnation}"

    def is_news(self, incarnation: int) -> bool:
        """True once for the present incarnation, and never for an earlier one."""
        if incarnation != self.incarnation or self._failed:
            return False
        self._failed = True
        self._failures_here += 1
        return True

    def finished(self) -> None:
        self._failed = True

    def moved(self) -> None:
        self._failures_here = 0

    @property
    def used_up(self) -> bool:
        return self._failures_here > self._in_place


def name_of(replica: int) -> str:
    return "lighthouse" if replica < 0 else f"replica{replica}"


def incarnation_in(report: str) -> int | None:
    """None for a report on one of Monarch's own actors, of which the trainers' report follows."""
    return int(match[1]) if (match := re.search(r"_incarnation(\d+)", report)) else None
