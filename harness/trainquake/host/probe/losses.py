"""Gathers the losses of one round."""

from __future__ import annotations

import math
from typing import Any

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
        self._values.append(detached(value))

    def scaled(self, value: Any) -> None:
        self._has_scaler, self._unscaled = True, detached(value)

    def backward(self, value: Any) -> None:
        unscaled, self._unscaled = self._unscaled, None
        if not self.recording:
            self._values.append(detached(value) if unscaled is None else unscaled)
            self._updates += not self._open_update
            self._open_update = True

    def updated(self) -> None:
        self._open_update = False

    def so_far(self) -> Fields:
        """The mean of what was recorded; or else the sum over each update's micro-batches, averaged."""
        if not self._values:
            return {}
        count = len(self._values) if self.recording else self._updates
        loss = sum(map(number, self._values)) / count
        # A scaler skips a step that overflows. If it does not, the weights show that.
        if self._has_scaler and not math.isfinite(loss):
            return {}
        return loss_fields(loss) | {"inferred": not self.recording}

    def if_at_hand(self) -> Fields:
        """Reading a GPU's number would make the trainer wait. By the commit, it has waited anyway."""
        return self.so_far() if all(getattr(value, "is_cpu", True) for value in self._values) else {}

    def clear(self) -> None:
        self._values, self._updates, self._open_update = [], 0, False


def detached(value: Any) -> Any:
    if not hasattr(value, "detach"):
        return float(value)
    return value.item() if value.is_cpu and not hasattr(value, "_local_tensor") else value.detach().clone()


def number(value: Any) -> float:
    if type(value) is float:
        return value
    # A sharded tensor's own conversion could run a collective.
    return float(detached(getattr(value, "_local_tensor", value)))


def loss_fields(value: float) -> Fields:
    """JSON has no NaN."""
    return {"loss": value} if math.isfinite(value) else {"finite": False}
