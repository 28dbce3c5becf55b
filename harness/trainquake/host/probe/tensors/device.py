"""Reads from a GPU without waiting for it.

A wait of the probe's would finish the job's own copies too, and so hide a job that uses one too early.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

#: The GPUs that the trainer's tensors have been seen on. Asking about another would take memory on it.
_in_use: set[Any] = set()


def is_on_a_device(tensor: Any) -> bool:
    return not tensor.is_cpu


def has_streams(tensor: Any) -> bool:
    return bool(tensor.is_cuda)


def busy_device() -> Any:
    """One on which the trainer's stream has work left. With none, waiting for our own work hides nothing."""
    cuda = sys.modules["torch"].cuda
    if not _in_use or cuda.is_current_stream_capturing():
        return None
    return next((device for device in list(_in_use) if not cuda.current_stream(device).query()), None)


def local(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


class Copies:
    """Tensors on their way to the CPU, with the values that they have at this point of their streams."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._copies, devices = [], set()
        for tensor in tensors:
            self._copies.append(tensor.detach().to("cpu", non_blocking=has_streams(tensor), copy=True))
            if has_streams(tensor):
                devices.add(tensor.device)
        _in_use.update(devices)
        self._events = [sys.modules["torch"].cuda.current_stream(device).record_event() for device in devices]

    def result(self) -> list[Any]:
        while not all(event.query() for event in self._events):
            time.sleep(0.0005)
        return self._copies


class Number:
    """A scalar on its way to the CPU."""

    def __init__(self, tensor: Any, kind: Callable[[Any], Any]) -> None:
        self._copy, self._kind = Copies([tensor.reshape(())]), kind

    def result(self) -> Any:
        return self._kind(self._copy.result()[0].item())


def number(value: Any, kind: Callable[[Any], Any] = float) -> Any:
    """A plain number, or a `Number` if it is on a device."""
    if not hasattr(value, "detach"):
        return kind(value)
    # A sharded tensor's own conversion could run a collective.
    tensor = local(value)
    return Number(tensor, kind) if is_on_a_device(tensor) else kind(tensor.item())


def arrived(value: Any) -> Any:
    """Waits for a `Number`, and returns anything else as it is."""
    return value.result() if type(value) is Number else value
