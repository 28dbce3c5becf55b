"""Assigns the numbers that a trainer records to their steps."""

from __future__ import annotations

import math
from typing import Any

from trainquake.host.probe.agent_link.link import Link
from trainquake.host.probe.tensors.device import Number, arrived, number
from trainquake.host.protocol import Fields


class MetricRecorder:
    def __init__(self, link: Link) -> None:
        self._link = link
        #: Whether a step has ended, and the work of the next has not begun.
        self.between_steps = False
        self._pending: dict[str, Any] = {}

    def record(self, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items():
            try:
                if isinstance(value, str):
                    raise TypeError
                self._pending[name] = number(value)
            except (TypeError, ValueError, RuntimeError):
                self._link.fail(f"record({name}=...) takes a number or a scalar tensor, not {value!r:.60}")
        if self.between_steps:
            self.send()

    def send(self) -> None:
        pending, self._pending = self._pending, {}
        if pending:
            self._link.round_event("metrics", lambda: _fields(pending), Number in map(type, pending.values()))


def _fields(metrics: dict[str, Any]) -> Fields:
    values = {name: arrived(value) for name, value in metrics.items()}
    # JSON has no NaN.
    return {"values": {name: value if math.isfinite(value) else str(value) for name, value in values.items()}}
