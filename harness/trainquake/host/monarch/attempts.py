"""Decides what each report of a failure leads to."""

from __future__ import annotations

import re

from trainquake.host.protocol import Component


class Attempts:
    """Monarch reports one death two to four times, some of them long after the restart."""

    def __init__(self, component: Component, in_place: int) -> None:
        self.attempt = -1
        self._component = component
        self._in_place = in_place
        self._failures_here = 0
        self._failed = False

    def begin(self) -> str:
        """The name of the next attempt's mesh, by which its reports are known."""
        self.attempt += 1
        self._failed = False
        return f"{name_of(self._component)}_attempt{self.attempt}"

    def is_news(self, attempt: int) -> bool:
        """True once for the present attempt, and never for an earlier one."""
        if attempt != self.attempt or self._failed:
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


def name_of(component: Component) -> str:
    return component if isinstance(component, str) else f"replica{component}"


def attempt_in(report: str) -> int | None:
    """None for a report on one of Monarch's own actors, of which the trainers' report follows."""
    return int(match[1]) if (match := re.search(r"_attempt(\d+)", report)) else None
