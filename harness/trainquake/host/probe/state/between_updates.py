"""Reports an optimizer whose state has been touched between two of its updates."""

from __future__ import annotations

from typing import Any

from trainquake.host.probe.agent_link.link import Link
from trainquake.host.probe.state.parts import parameters_of
from trainquake.host.probe.state.readings import Readings

#: A job that offloads its optimizer touches it at every step, and each reading takes time.
_MOST_IN_A_ROW = 4


class BetweenUpdates:
    def __init__(self, link: Link, readings: Readings) -> None:
        self._link, self._readings = link, readings
        self._after_update: dict[int, list[tuple[int, int]]] = {}
        self._in_a_row = 0

    def updated(self) -> None:
        self._after_update = self._versions() if self._in_a_row < _MOST_IN_A_ROW else {}

    def about_to_update(self, step: int) -> None:
        before, self._after_update = self._after_update, {}
        if not before:
            return
        now = self._versions()
        if all(now.get(weight) == versions for weight, versions in before.items() if versions):
            self._in_a_row = 0
            return
        self._in_a_row += 1
        state = self._readings.take().fields()["state"]
        emptied = any(versions and now.get(weight) == [] for weight, versions in before.items())
        self._link.event("optimizer-touched", step=step, state=state, emptied=emptied)

    def _versions(self) -> dict[int, list[tuple[int, int]]]:
        """For each weight, which objects its newest optimizer holds, and how often each has been written."""
        return {
            id(weight): [_version(value) for value in optimizer.state.get(weight, {}).values()]
            for optimizer in self._readings.inventory.optimizers.inner()
            for weight in parameters_of(optimizer)
        }


def _version(value: Any) -> tuple[int, int]:
    return id(value), getattr(value, "_version", 0)
