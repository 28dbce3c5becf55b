"""Keeps a replica's place in its data at the trainer's step, which a heal and a checkpoint both carry.

TorchTitan keeps that place in a file of each replica's own. It is lost with the host, and after a resume it
is ahead of the weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any


def follow_the_step(trainer: Any, goes_back: bool) -> None:
    """`goes_back` says that a restart takes the whole job back to a checkpoint."""
    checkpointer, train_step = trainer.checkpointer, trainer.train_step
    in_a_step = trainer.gradient_accumulation_steps * trainer.num_pipeline_parallel_microbatches
    load_own_file, steps_read = checkpointer._ft_load, 0

    def load_unless_ahead() -> None:
        nonlocal steps_read
        own = checkpointer._find_load_step(folder=checkpointer._ft_folder())
        if own > 0 and not goes_back:
            load_own_file()
            steps_read = own

    def catch_up(batches: Iterator[Any], step: int) -> None:
        nonlocal steps_read
        for _ in itertools.islice(batches, max(0, step - steps_read) * in_a_step):
            pass
        steps_read = max(steps_read, step)

    def following(batches: Iterator[Any]) -> None:
        nonlocal steps_read
        catch_up(batches, trainer.step - 1)
        steps_read += 1
        train_step(batches)
        # After a heal, and before its place is saved.
        catch_up(batches, trainer.step)

    checkpointer._ft_load, trainer.train_step = load_unless_ahead, following
