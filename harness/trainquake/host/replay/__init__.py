"""What a trainer and its replay have in common. The replay itself is in `controller/replay/`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

#: Of a part's norm. Summation order alone gives far less: see docs/checks.md.
TOLERANCE = 3e-5


@dataclass(kw_only=True)
class Replayable:
    """One replica's training as it should be, just built, with nothing distributed in it.

    Args:
        optimizer: Its optimizer, with the parameters in the trainer's order.
        loss: Returns the loss of a batch, from its sample ids.
        scheduler: Stepped after each update.
        before_update: Called between the backward pass and the update, as for clipping.
        outer_optimizers: For DiLoCo, the outer optimizer of each fragment.
        sync_delay: For DiLoCo, torchft's `fragment_sync_delay`.
    """

    optimizer: Any
    loss: Callable[[list[int]], Any]
    scheduler: Any = None
    before_update: Callable[[], object] | None = None
    outer_optimizers: Sequence[Any] = ()
    sync_delay: int = 0
