"""A few numbers that move with every weight, so that two states can be told apart up to rounding."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

PARAMETERS = "parameters"
#: A model with more weights than this is not replayed.
MOST_WEIGHTS = 2_000_000
_PROJECTIONS = 3


def flat(tensors: Iterable[Any]) -> torch.Tensor:
    with torch.no_grad():
        return torch.cat([tensor.reshape(-1) for tensor in tensors]).to("cpu", torch.float32)


def sketch(parameters: Sequence[Any], optimizers: Iterable[Any]) -> dict[str, list[float]]:
    """For the parameters, and for each kind of optimizer state: its norm, then some projections of it."""
    parts: dict[str, list[Any]] = {PARAMETERS: list(parameters)}
    for optimizer in optimizers:
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            for key, value in sorted(optimizer.state.get(parameter, {}).items()):
                if isinstance(value, torch.Tensor) and value.shape == parameter.shape and key != "step":
                    parts.setdefault(key, []).append(value)
    return {name: _project(flat(tensors)) for name, tensors in parts.items()}


def _project(values: torch.Tensor) -> list[float]:
    wide = values.double()
    found = [float(wide.norm()), *(_signs(len(wide)) @ wide).tolist()]
    # JSON has no NaN.
    return [float(f"{value:.11g}") for value in found] if all(map(math.isfinite, found)) else []


@functools.lru_cache(maxsize=16)
def _signs(size: int) -> torch.Tensor:
    # A generator of its own, so that the trainer's random numbers stay what they were.
    dice = torch.Generator().manual_seed(0)
    return torch.randint(2, (_PROJECTIONS, size), generator=dice, device="cpu").double() * 2 - 1
