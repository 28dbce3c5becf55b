"""One forward and backward pass before the first quorum, which leaves no trace in the training.

A GPU's first pass compiles FlexAttention, for minutes if its cache is cold. TorchTitan joins the quorum
first, so the other replicas would wait in a collective for a restarted one, and time out.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule


def before_the_first_step(trainer: Any) -> None:
    train_step, forward_backward = trainer.train_step, trainer.forward_backward_step

    def first(batches: Iterator[Any]) -> None:
        trainer.train_step = train_step
        peeked = list(itertools.islice(batches, trainer.num_pipeline_parallel_microbatches))
        _pass_alone(trainer, forward_backward, peeked)
        train_step(itertools.chain(peeked, batches))

    trainer.train_step = first


def _pass_alone(trainer: Any, forward_backward: Callable[..., Any], batches: list[Any]) -> None:
    def on_device(value: Any) -> Any:
        return value.to(trainer.device, copy=True) if isinstance(value, torch.Tensor) else value

    model = torch.nn.ModuleList(trainer.model_parts)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_all_reduce_hook(lambda gradient: None)
    tokens, buffers = trainer.ntokens_seen, [buffer.clone() for buffer in model.buffers()]
    inputs = [{key: on_device(value) for key, value in each.items()} for each, _ in batches]
    labels = [on_device(each) for _, each in batches]
    pipelined = trainer.parallel_dims.pp_enabled
    with torch.random.fork_rng(devices=[trainer.device] * (trainer.device.type == "cuda")):
        forward_backward(
            input_dict=inputs if pipelined else inputs[0],
            labels=labels if pipelined else labels[0],
            global_valid_tokens=torch.tensor(labels[0].numel(), device=trainer.device),
        )
    model.zero_grad()
    trainer.ntokens_seen = tokens
    with torch.no_grad():
        for buffer, before in zip(model.buffers(), buffers, strict=True):
            buffer.copy_(before)
    trainer.ft_manager.maybe_set_all_reduce_hook(trainer.model_parts)
