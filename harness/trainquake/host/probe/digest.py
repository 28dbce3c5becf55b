"""Digests over the bits of tensors. A sum of floats would miss small differences, and NaNs."""

from __future__ import annotations

import ctypes
import struct
import time
from collections.abc import Iterable
from typing import Any

import torch

from trainquake.host.protocol import combined

try:
    # The same sums, many times as fast. A user's image may not have it.
    from zlib_ng.zlib_ng import crc32
except ImportError:
    from zlib import crc32

_CHUNK = 1 << 24
_ROW = 1024
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NO_DISPATCH = torch.Tensor.__torch_dispatch__
#: All memory, from address 1. A view of its own for each tensor would cost more than most tensors' digests.
_MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(1))


class TensorDigest:
    """Eight hex digits for each tensor or plain value. A sharded tensor gives its local shard.

    What is on a device is folded there, in its stream's order. Only reading the result waits for that.
    With `device`, every tensor is folded on that one, so that its digest does not depend on where it lives.
    """

    def __init__(self, values: Iterable[Any], device: str | None = None) -> None:
        self._crcs: list[int] = []
        self._folded: list[int] = []
        sums = []
        values = list(values)
        wait_for_copies(values)
        for value in values:
            if type(value) in _PLAIN:
                tensor = value
            elif isinstance(value, torch.Tensor):
                tensor = local(value)
            else:
                self._crcs.append(crc32(value if type(value) is bytes else repr(value).encode()))
                continue
            if tensor.is_sparse:
                tensor = tensor.to_dense()
            crc = 0
            if device or is_on_a_device(tensor):
                self._folded.append(len(self._crcs))
                sums.append(fold(tensor, device))
            elif size := tensor.nbytes:
                # The name keeps a copy alive while its memory is read.
                tensor = tensor if tensor.is_contiguous() else tensor.detach().contiguous()
                if (start := tensor.data_ptr() - 1) < 0:
                    raise TypeError(f"cannot read the bits of a {type(tensor).__name__}")
                crc = crc32(_MEMORY[start : start + size])
            self._crcs.append(crc)
        self._sums = Pending(sums)
        self.must_wait = bool(sums)

    def each(self) -> str:
        for place, total in zip(self._folded, self._sums.result(), strict=True):
            self._crcs[place] = crc32(repr(total).encode())
        return struct.pack(f">{len(self._crcs)}I", *self._crcs).hex()

    def result(self) -> str:
        """One digest for them all."""
        return combined(self.each())


class Pending:
    """Scalars that a device may still be computing."""

    def __init__(self, scalars: list[torch.Tensor]) -> None:
        self._values = self._copied = None
        if scalars:
            device = scalars[0].device
            stacked = torch.stack([each if each.device == device else each.to(device) for each in scalars])
            self._values = stacked.to("cpu", non_blocking=True)
            if stacked.is_cuda:
                self._copied = torch.cuda.current_stream(device).record_event()

    def result(self) -> list[Any]:
        while self._copied is not None and not self._copied.query():
            time.sleep(0.001)
        return [] if self._values is None else self._values.tolist()


def local(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def is_readable(tensor: Any) -> bool:
    """Not so a placeholder, a freed tensor, or a subclass that only wraps others."""
    if type(tensor) not in _PLAIN:
        tensor = local(tensor)
        if torch.nn.parameter.is_lazy(tensor) or type(tensor).__torch_dispatch__ is not _NO_DISPATCH:
            return False
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.layout is not torch.strided:
        return bool(tensor.is_sparse)
    return bool(tensor.untyped_storage().nbytes() or not tensor.numel())


def digest(values: Iterable[Any]) -> str:
    return TensorDigest(values).result()


def wait_for_copies(values: Iterable[Any]) -> None:
    """A GPU may still be writing to pinned memory: DiLoCo starts such a copy after each sync, and goes on."""
    if torch.cuda.is_initialized():
        tensors = (local(each) for each in values if isinstance(each, torch.Tensor))
        if any(tensor.is_cpu and not tensor.is_sparse and tensor.is_pinned() for tensor in tensors):
            torch.cuda.current_stream().synchronize()


def is_on_a_device(tensor: Any) -> bool:
    return not tensor.is_cpu


def fold(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    """One integer that changes with any bit and its position. It is computed on `device`, or in place."""
    flat = tensor.detach().contiguous().view(-1)
    # With fewer than two elements, it counts as contiguous whatever its stride.
    raw = (flat if flat.stride(0) == 1 else flat.new_empty(len(flat)).copy_(flat)).view(torch.uint8)
    if len(raw) % 4 == 0:
        raw = (raw.clone() if raw.storage_offset() % 4 else raw).view(torch.int32)
    total = torch.zeros((), dtype=torch.int64, device=device or tensor.device)
    for chunk in raw.split(_CHUNK):
        words = chunk.to(total.device)
        whole = len(words) // _ROW * _ROW
        grid = words[:whole].view(-1, _ROW)
        sums = torch.cat(
            [grid.sum(0, dtype=torch.int64), grid.sum(1, dtype=torch.int64), words[whole:].long()]
        )
        # Integer sums wrap, so they do not depend on the order in which a device adds.
        weights = torch.arange(1, 2 * len(sums), 2, device=total.device)
        total = total * 1_000_003 + (sums * weights).sum()
    return total
