"""Checksums that add up: those of a tensor's shards give the whole tensor's, however it was cut.

A zero adds nothing, so padding does not count.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from trainquake.host.probe.tensors.device import local

_AS_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
#: Odd numbers that spread each bit of an element over all 64.
_FIRST_FACTOR, _SECOND_FACTOR = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D
#: In elements. A larger tensor is read piece by piece, since each takes eight bytes meanwhile.
_PIECE = 1 << 22


class ShardSums(NamedTuple):
    #: Of its elements, wherever they are.
    elements: int
    #: Of a DTensor: where the shard begins in the whole, and a sum that depends on each element's place.
    offset: int = 0
    in_place: int | None = None


def sums_of(tensor: Any) -> ShardSums:
    shard = local(tensor).detach()
    shard = shard.to_dense() if shard.is_sparse else shard
    flat = (torch.view_as_real(shard) if shard.is_complex() else shard).contiguous().view(-1)
    is_placed = hasattr(tensor, "__create_chunk_list__") and not shard.is_complex()
    corner = tensor.__create_chunk_list__()[0].offsets if is_placed else ()
    strides = [math.prod(tensor.shape[dimension + 1 :]) for dimension in range(len(corner))]
    offset = sum(start * stride for start, stride in zip(corner, strides, strict=True))
    elements = in_place = 0
    for first in range(0, len(flat), _PIECE):
        mixed = flat[first : first + _PIECE].view(_AS_INTEGERS[flat.element_size()]).long() * _FIRST_FACTOR
        mixed = (mixed ^ (mixed >> 29)) * _SECOND_FACTOR
        elements += int(mixed.sum())
        if is_placed:
            places = offset + _places(first, len(mixed), shard, strides)
            in_place += int((mixed * (2 * places + 1)).sum())
    return ShardSums(elements % 2**64, offset, in_place % 2**64 if is_placed else None)


def _places(first: int, count: int, shard: Any, strides: list[int]) -> Any:
    """For those elements of a shard, how far each is from the shard's first in the whole tensor."""
    rest = torch.arange(first, first + count, device=shard.device)
    places = torch.zeros_like(rest)
    for size, stride in zip(reversed(shard.shape), reversed(strides), strict=True):
        places, rest = places + rest % size * stride, rest // size
    return places
