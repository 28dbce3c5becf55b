"""Keeps a replica's place in its data at the trainer's step, which a heal and a checkpoint both carry.

TorchTitan keeps that place in a file of each replica's own. It is lost with the host, and after a resume it
is ahead of the weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from trainquake.host.workloads.titan.release import TrainerParts


def follow_the_step(parts: TrainerParts, goes_back: bool) -> None:
    """`goes_back` says that a restart takes the whole job back to a checkpoint."""
    train_step, steps_read = parts.trainer.train_step, _load_own_file(parts, goes_back)
    in_a_step = parts.trainer.gradient_accumulation_steps * parts.microbatches

    def catch_up(batches: Iterator[Any], step: int) -> None:
        nonlocal steps_read
        for _ in itertools.islice(batches, max(0, step - steps_read) * in_a_step):
            pass
        steps_read = max(steps_read, step)

    def following(batches: Iterator[Any]) -> None:
        nonlocal steps_read
        catch_up(batches, parts.steps_done(is_in_a_step=True))
        steps_read += 1
        train_step(batches)
        # After a heal, and before its place is saved.
        catch_up(batches, parts.steps_done(is_in_a_step=False))

    parts.trainer.train_step = following


def _load_own_file(parts: TrainerParts, goes_back: bool) -> int:
    """Returns how many steps' data the loader has then passed. TorchTitan no longer loads the file itself."""
    checkpointer = getattr(parts.engine, "checkpointer", None)
    if not getattr(checkpointer, "enable_ft_dataloader_checkpoints", False):
        return 0
    assert checkpointer is not None
    step = 0 if goes_back else max(0, checkpointer._find_load_step(folder=checkpointer._ft_folder()))
    if step:
        parts.load_data_position(step)
    checkpointer._ft_load = lambda *_: None
    return step
