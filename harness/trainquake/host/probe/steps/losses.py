"""Gathers the losses of one round."""

from __future__ import annotations

import copy
import math
from typing import Any

from trainquake.host.probe.tensors.device import Number, arrived, number
from trainquake.host.protocol import Fields


class Losses:
    def __init__(self) -> None:
        self.recording = False
        self._values: list[Any] = []
        self._updates = 0
        self._open_update = False
        self._has_scaler = False
        self._unscaled: Any = None

    def recorded(self, value: Any) -> None:
        if not self.recording:
            self.recording = True
            self.clear()
        self._values.append(number(value))

    def scaled(self, value: Any) -> None:
        self._has_scaler, self._unscaled = True, number(value)

    def backward(self, value: Any) -> None:
        unscaled, self._unscaled = self._unscaled, None
        if not self.recording:
            self._values.append(number(value) if unscaled is None else unscaled)
            self._updates += not self._open_update
            self._open_update = True

    def updated(self) -> None:
        self._open_update = False

    def so_far(self) -> Fields:
        """The mean of what was recorded; or else the sum over each update's micro-batches, averaged."""
        if not self._values:
            return {}
        count = len(self._values) if self.recording else self._updates
        loss = sum(map(arrived, self._values)) / count
        # A scaler skips a step that overflows. If it does not, the weights show that.
        if self._has_scaler and not math.isfinite(loss):
            return {}
        return loss_fields(loss) | {"inferred": not self.recording}

    @property
    def must_wait(self) -> bool:
        """Whether `so_far` would wait for a device."""
        return Number in map(type, self._values)

    def take(self) -> Losses:
        """Those so far. This one starts afresh."""
        taken = copy.copy(self)
        self.clear()
        return taken

    def clear(self) -> None:
        self._values, self._updates, self._open_update = [], 0, False


def loss_fields(value: float) -> Fields:
    """JSON has no NaN."""
    return {"loss": value} if math.isfinite(value) else {"finite": False}
