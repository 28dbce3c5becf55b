"""One forward and backward pass before the first quorum, which leaves no trace in the training.

A GPU's first pass compiles FlexAttention, for minutes if its cache is cold. TorchTitan joins the quorum
first, so the other replicas would wait in a collective for a restarted one, and time out.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch

from trainquake.host.workloads.titan.release import TrainerParts


def before_the_first_step(parts: TrainerParts) -> None:
    train_step, is_warm = parts.trainer.train_step, False

    def warmed_up(batches: Iterator[Any]) -> None:
        nonlocal is_warm
        if not is_warm:
            is_warm, peeked = True, list(itertools.islice(batches, parts.microbatches))
            _pass_alone(parts, peeked)
            batches = itertools.chain(parts.read_again(peeked), batches)
        train_step(batches)

    parts.trainer.train_step = warmed_up


def _pass_alone(parts: TrainerParts, batches: list[Any]) -> None:
    engine = parts.engine
    buffers = [(buffer, buffer.clone()) for part in engine.model_parts for buffer in part.buffers()]
    tokens = engine.ntokens_seen
    with (
        patch.object(engine.ft_manager.replicate_pg, "allreduce", lambda *_: None),
        torch.random.fork_rng(devices=[engine.device] if engine.device.type == "cuda" else []),
    ):
        parts.forward_backward(batches)
    for part in engine.model_parts:
        part.zero_grad()
    engine.ntokens_seen = tokens
    with torch.no_grad():
        for buffer, before in buffers:
            buffer.copy_(before)
