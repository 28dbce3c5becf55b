"""Digests over the bits of tensors. A sum of floats would miss small differences, and NaNs."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterable
from typing import Any

import torch

from trainquake.host.probe.tensors.crc import crc32, shortened
from trainquake.host.probe.tensors.device import Copies, Number, busy_device, is_on_a_device, local
from trainquake.host.protocol import combined

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NO_DISPATCH = torch.Tensor.__torch_dispatch__
#: All memory, from address 1. A view of its own for each tensor would cost more than most tensors' digests.
_MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(1))


class TensorDigest:
    """Eight hex digits for each tensor or plain value. A sharded tensor gives its local shard.

    Equal bits have the same digest wherever they are. What is on a device is read there, in its stream's
    order, and only reading the result waits for that. So is pinned memory, which a copy may still be filling,
    as after DiLoCo's sync. With `as_it_is`, that is read at once, as a save would read it.
    """

    def __init__(self, values: Iterable[Any], as_it_is: bool = False) -> None:
        self._crcs: list[int] = []
        self._numbers: dict[int, Number] = {}
        on_device: dict[int, torch.Tensor] = {}
        filling = None if as_it_is else busy_device()
        for value in values:
            if type(value) in _PLAIN:
                tensor = value
            elif isinstance(value, torch.Tensor):
                tensor = local(value)
            else:
                if type(value) is Number:
                    self._numbers[len(self._crcs)] = value
                self._crcs.append(crc32(value if type(value) is bytes else repr(value).encode()))
                continue
            if tensor.is_sparse:
                tensor = tensor.to_dense()
            crc = 0
            if is_on_a_device(tensor) or (filling is not None and tensor.is_pinned()):
                on_device[len(self._crcs)] = tensor
            elif size := tensor.nbytes:
                # The name keeps a copy alive while its memory is read.
                tensor = tensor if tensor.is_contiguous() else tensor.detach().contiguous()
                crc = crc32(_memory(tensor, size))
            self._crcs.append(crc)
        self._copied = list(on_device)
        short = (shortened(tensor, filling if tensor.is_cpu else None) for tensor in on_device.values())
        self._copies = Copies(short) if on_device else None
        self.must_wait = bool(on_device or self._numbers)

    def each(self) -> str:
        if self._copies is not None:
            for index, copy in zip(self._copied, self._copies.result(), strict=True):
                self._crcs[index] = crc32(_memory(copy, copy.nbytes)) if copy.nbytes else 0
            self._copies = None
        for index, number in self._numbers.items():
            self._crcs[index] = crc32(repr(number.result()).encode())
        return struct.pack(f">{len(self._crcs)}I", *self._crcs).hex()

    def result(self) -> str:
        """One digest for them all."""
        return combined(self.each())


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Of a contiguous tensor on the CPU, which the caller keeps alive."""
    return _memory(tensor, tensor.nbytes)


def _memory(tensor: torch.Tensor, size: int) -> memoryview:
    if (start := tensor.data_ptr() - 1) < 0:
        raise TypeError(f"cannot read the bits of a {type(tensor).__name__}")
    return _MEMORY[start : start + size]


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
