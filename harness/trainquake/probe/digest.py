"""Digests over the bits of tensors. A sum of floats would miss small differences, and NaNs."""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Iterable
from typing import Any

import torch

_CHUNK = 1 << 24
_ROW = 1024


def digest(values: Iterable[Any]) -> str:
    """Eight hex digits for tensors and plain values, in order. A sharded tensor gives its local shard."""
    crc = 0
    on_device = []
    for value in values:
        if not isinstance(value, torch.Tensor):
            crc = zlib.crc32(repr(value).encode(), crc)
            continue
        tensor = getattr(value, "_local_tensor", value)
        if tensor.is_sparse:
            tensor = tensor.to_dense()
        if not tensor.is_cpu:
            on_device.append(fold(tensor))
        elif size := tensor.nbytes:
            # The name keeps a copy alive while its memory is read.
            tensor = tensor if tensor.is_contiguous() else tensor.detach().contiguous()
            crc = zlib.crc32((ctypes.c_char * size).from_address(tensor.data_ptr()), crc)
    if on_device:
        sums = torch.stack([total.to(on_device[0].device) for total in on_device])
        crc = zlib.crc32(repr(sums.tolist()).encode(), crc)
    return f"{crc:08x}"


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
