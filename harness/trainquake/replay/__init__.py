"""Trains again, in one process and without torchft, on what a run's history says was trained on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

#: Of a part's norm. Summation order alone gives far less: see docs/checks.md.
TOLERANCE = 3e-5


@dataclass(kw_only=True)
class Replayable:
    """One replica's training as it should be, just built, with nothing distributed in it."""

    optimizer: Any
    #: The loss of a batch, from its sample ids.
    loss: Callable[[list[int]], Any]
    #: Stepped after each update.
    scheduler: Any = None
    #: Called between the backward pass and the update, as for clipping.
    before_update: Callable[[], object] | None = None
    #: For DiLoCo: each fragment's outer optimizer, and torchft's `fragment_sync_delay`.
    outer_optimizers: Sequence[Any] = ()
    sync_delay: int = 0
