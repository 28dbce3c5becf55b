"""The text, cut into samples and dealt out so that no two ranks ever get the same one."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import numpy
import torch
from torch import Tensor

HELD_OUT_SAMPLES = 16


class Corpus:
    def __init__(self, text: str | None, context: int, seed: int) -> None:
        # Python's own prose is mostly indentation, which would be all that a tiny model learns.
        raw = Path(text).read_bytes() if text else " ".join(" ".join(topics.values()).split()).encode()
        count = len(raw) // (context + 1)
        samples = torch.frombuffer(bytearray(raw), dtype=torch.uint8)[: count * (context + 1)].view(count, -1)
        held = torch.zeros(count, dtype=torch.bool)
        held[:: max(10, count // HELD_OUT_SAMPLES)] = True
        self.held_out = samples[held].long()
        self._samples = samples[~held]
        self._seed = seed

    def batch(self, ids: Sequence[int]) -> Tensor:
        """Sample ids count on through the epochs, each of which has its own order."""
        count = len(self._samples)
        return self._samples[[_order(self._seed, i // count, count)[i % count] for i in ids]].long()


#: A replay builds a replica for each attempt.
corpus = functools.lru_cache(maxsize=1)(Corpus)


@functools.lru_cache(maxsize=8)
def _order(seed: int, epoch: int, count: int) -> list[int]:
    order: list[int] = numpy.random.default_rng([seed, epoch]).permutation(count).tolist()
    return order
