"""Digests over the bits of tensors. A sum of floats would miss small differences, and NaNs."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Iterable
from typing import Any

import torch

try:
    # The same sums, many times as fast. A user's image may not have it.
    from zlib_ng.zlib_ng import crc32
except ImportError:
    from zlib import crc32

_CHUNK = 1 << 24
_ROW = 1024
_PLAIN = (torch.Tensor, torch.nn.Parameter)
#: All memory, from address 1. A view of its own for each tensor would cost more than most tensors' digests.
_MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(1))


class Digest:
    """Eight hex digits for tensors and plain values, in order. A sharded tensor gives its local shard.

    What is on a device is folded there, in its stream's order. Only `result` waits for that.
    """

    def __init__(self, values: Iterable[Any]) -> None:
        self._crc = 0
        self._sums: torch.Tensor | None = None
        self._copied: Any = None
        on_device = []
        values = list(values)
        wait_for_copies(values)
        for value in values:
            if type(value) in _PLAIN:
                tensor = value
            elif isinstance(value, torch.Tensor):
                tensor = getattr(value, "_local_tensor", value)
            else:
                self._crc = crc32(repr(value).encode(), self._crc)
                continue
            if tensor.is_sparse:
                tensor = tensor.to_dense()
            if is_on_a_device(tensor):
                on_device.append(fold(tensor))
            elif size := tensor.nbytes:
                # The name keeps a copy alive while its memory is read.
                tensor = tensor if tensor.is_contiguous() else tensor.detach().contiguous()
                if (start := tensor.data_ptr() - 1) < 0:
                    raise TypeError(f"cannot read the bits of a {type(tensor).__name__}")
                self._crc = crc32(_MEMORY[start : start + size], self._crc)
        if on_device:
            sums = torch.stack([total.to(on_device[0].device) for total in on_device])
            self._sums = sums.to("cpu", non_blocking=True)
            if sums.is_cuda:
                self._copied = torch.cuda.current_stream(sums.device).record_event()

    @property
    def must_wait(self) -> bool:
        return self._sums is not None

    def result(self) -> str:
        while self._copied is not None and not self._copied.query():
            time.sleep(0.001)
        crc = self._crc if self._sums is None else crc32(repr(self._sums.tolist()).encode(), self._crc)
        return f"{crc:08x}"


def digest(values: Iterable[Any]) -> str:
    return Digest(values).result()


def wait_for_copies(values: Iterable[Any]) -> None:
    """A GPU may still be writing to pinned memory: DiLoCo starts such a copy after each sync, and goes on."""
    if torch.cuda.is_initialized():
        tensors = (getattr(each, "_local_tensor", each) for each in values if isinstance(each, torch.Tensor))
        if any(tensor.is_cpu and not tensor.is_sparse and tensor.is_pinned() for tensor in tensors):
            torch.cuda.current_stream().synchronize()


def is_on_a_device(tensor: Any) -> bool:
    return not tensor.is_cpu


def fold(tensor: torch.Tensor) -> torch.Tensor:
    """One integer, computed where the tensor lives, that changes with any bit and with its position."""
    raw = tensor.detach().contiguous().view(-1).view(torch.uint8)
    aligned = len(raw) % 4 == 0 and raw.storage_offset() % 4 == 0
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for words in (raw.view(torch.int32) if aligned else raw).split(_CHUNK):
        whole = len(words) // _ROW * _ROW
        grid = words[:whole].view(-1, _ROW)
        sums = torch.cat(
            [grid.sum(0, dtype=torch.int64), grid.sum(1, dtype=torch.int64), words[whole:].long()]
        )
        # Integer sums wrap, so they do not depend on the order in which a device adds.
        weights = torch.arange(1, 2 * len(sums), 2, device=tensor.device)
        total = total * 1_000_003 + (sums * weights).sum()
    return total
