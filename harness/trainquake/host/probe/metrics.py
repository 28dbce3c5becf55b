"""Assigns the numbers that a trainer records to their steps."""

from __future__ import annotations

import math
from typing import Any

from trainquake.host.probe.link import Link
from trainquake.host.probe.losses import detached, number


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
                self._pending[name] = detached(value)
            except (TypeError, ValueError, RuntimeError):
                self._link.fail(f"record({name}=...) takes a number or a scalar tensor, not {value!r:.60}")
        if self.between_steps:
            self.send()

    def send(self) -> None:
        """Those of a step under way wait for its end, since reading a GPU's number holds up the trainer."""
        pending, self._pending = self._pending, {}
        if values := {name: number(value) for name, value in pending.items()}:
            # JSON has no NaN.
            exact = {name: value if math.isfinite(value) else str(value) for name, value in values.items()}
            self._link.event("metrics", values=exact)
