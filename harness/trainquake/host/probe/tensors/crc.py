"""A tensor's CRC-32, computed mostly on its device, and equal to what the CPU computes from the same bytes.

A CRC is the remainder of a division of polynomials, so adding a multiple of the divisor does not change it.
One multiple has three terms, x^91639 + x^41678 + 1, and so have its square, its fourth power and so on. With
those, two XORs cancel a block at the front of the data. What is left is short enough to finish on the CPU.
"""

from __future__ import annotations

from typing import Any

import torch

try:
    # The same sums, many times as fast. A user's image may not have it.
    from zlib_ng.zlib_ng import crc32
except ImportError:
    from zlib import crc32

__all__ = ["LENGTH", "crc32", "shortened"]

#: In bytes, of what is left. It is the degree of that multiple.
LENGTH = 91639
_TO_THE_MIDDLE_TERM = LENGTH - 41678
#: Bounds the device's memory that is needed.
_CHUNK = 1 << 27
#: zlib inverts the first four bytes.
_INVERTED = 4


def shortened(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    """At most `LENGTH` bytes that have the tensor's CRC. They are computed on `device`, or in place."""
    flat = tensor.detach().contiguous().view(-1)
    # With fewer than two elements, it counts as contiguous whatever its stride.
    raw = (flat if flat.stride(0) == 1 else flat.new_empty(len(flat)).copy_(flat)).view(torch.uint8)
    device = device or raw.device
    if len(raw) <= LENGTH:
        return raw.to(device, non_blocking=True)
    rest = raw.new_empty(0, device=device)
    for index, chunk in enumerate(raw.split(_CHUNK)):
        rest = torch.cat([rest, chunk.to(device, non_blocking=True)])
        if index == 0:
            rest[:_INVERTED].bitwise_not_()
        # Eight bytes at a time are quicker.
        words = rest[: len(rest) // 8 * 8].view(torch.int64)
        rest = rest[8 * _cancel_front(words) :]
    rest = rest[_cancel_front(rest) :]
    rest[:_INVERTED].bitwise_not_()
    return rest


def _cancel_front(data: torch.Tensor) -> int:
    """Changes the last `LENGTH` elements so that they stand for all. Returns how many come before them."""
    start = 0
    while (left := len(data) - start) > LENGTH:
        power = 1 << (((left - 1) // LENGTH).bit_length() - 1)
        # A longer block would overlap the place that it is added to.
        size = min(left - power * LENGTH, power * _TO_THE_MIDDLE_TERM)
        block = data.narrow(0, start, size)
        for distance in (_TO_THE_MIDDLE_TERM, LENGTH):
            data.narrow(0, start + power * distance, size).bitwise_xor_(block)
        start += size
    return start
