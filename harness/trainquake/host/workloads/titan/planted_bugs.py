"""Mistakes that people make in a fault-tolerant trainer, for `options.planted_bug`.

A run with one of them has to fail. If it passes, the checks are blind on that machine.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch

from trainquake.host.workloads.titan.release import TrainerParts

Bug = Callable[[TrainerParts], None]


def _before_allreduce(parts: TrainerParts, change: Callable[[torch.Tensor], object]) -> None:
    allreduce = parts.manager.allreduce

    def changed(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # A scalar is a metric.
        if tensor.numel() > 1:
            change(tensor)
        return allreduce(tensor, *args, **kwargs)

    parts.manager.allreduce = changed


def _after_vote(parts: TrainerParts, react: Callable[[bool], object]) -> None:
    should_commit = parts.manager.should_commit

    def vote(*args: Any, **kwargs: Any) -> bool:
        committed = bool(should_commit(*args, **kwargs))
        react(committed)
        return committed

    parts.manager.should_commit = vote


def _before_heal(parts: TrainerParts, name: str, change: Callable[[Any], Any]) -> None:
    """What `change` returns is loaded in place of that part of the donor's state. None skips it."""
    owner = parts.engine.checkpointer.states[name]
    load = owner.load_state_dict

    def changed(state: Any) -> None:
        if (state := change(state)) is not None:
            load(state)

    owner.load_state_dict = changed


def _parameters(parts: TrainerParts) -> list[torch.nn.Parameter]:
    return [parameter for part in parts.engine.model_parts for parameter in part.parameters()]


def _scale_by(factor: Callable[[int, int], float]) -> Bug:
    """`factor` gets the number of replicas that take part in the step, and of all replicas."""

    def plant(parts: TrainerParts) -> None:
        manager, replicas = parts.manager, parts.engine.ft_manager.group_size
        _before_allreduce(parts, lambda tensor: tensor.mul_(factor(manager.num_participants(), replicas)))

    return plant


def _shrink_after_the_vote(parts: TrainerParts) -> None:
    def shrink(committed: bool) -> None:
        for parameter in _parameters(parts):
            if committed and parameter.grad is not None:
                parameter.grad.mul_(2 / 3)

    _after_vote(parts, shrink)


def _lose_one_shard(parts: TrainerParts) -> None:
    is_last_rank = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
    if parts.engine.ft_manager.replica_id == 1 and is_last_rank:
        _before_allreduce(parts, lambda tensor: tensor.mul_(parts.manager.current_step() != 2))


def _keep_the_gradient(parts: TrainerParts) -> None:
    zero_grad, kept = parts.optimizers.zero_grad, list[torch.Tensor | None]()

    def keep(committed: bool) -> None:
        kept[:] = [] if committed else [parameter.grad for parameter in _parameters(parts)]

    def zero_and_put_back(*args: Any, **kwargs: Any) -> None:
        copies = [None if gradient is None else gradient.clone() for gradient in kept]
        zero_grad(*args, **kwargs)
        for parameter, gradient in zip(_parameters(parts), copies, strict=False):
            parameter.grad = gradient

    _after_vote(parts, keep)
    parts.optimizers.zero_grad = zero_and_put_back


def _step_on_abort(owners: Callable[[TrainerParts], list[Any]]) -> Bug:
    def plant(parts: TrainerParts) -> None:
        _after_vote(parts, lambda committed: committed or [owner.step() for owner in owners(parts)])

    return plant


def _leave_out(name: str) -> Bug:
    return lambda parts: _before_heal(parts, name, lambda state: None)


def _heal_through_bfloat16(parts: TrainerParts) -> None:
    def rounded(state: dict[str, Any]) -> dict[str, Any]:
        return {name: tensor.bfloat16().to(tensor.dtype) for name, tensor in state.items()}

    _before_heal(parts, "model", rounded)


def _heal_all_but_one_weight(parts: TrainerParts) -> None:
    _before_heal(parts, "model", lambda state: dict(list(state.items())[:-1]))


@contextlib.contextmanager
def while_building(name: str | None) -> Iterator[None]:
    """With `same-shard-for-all`, every replica builds its loader as if it were the first."""
    from torchtitan.experiments.torchft.manager import TorchFTManager

    def as_replica_0(manager: Any, ranks: int, rank: int) -> tuple[int, int]:
        return ranks * manager.group_size, rank

    is_planted = name == "same-shard-for-all"
    with (
        patch.object(TorchFTManager, "get_dp_info", as_replica_0) if is_planted else contextlib.nullcontext()
    ):
        yield


BUGS: dict[str, Bug] = {
    "divided-by-all-replicas": _scale_by(lambda present, replicas: present / replicas),
    "summed-not-averaged": _scale_by(lambda present, replicas: present),
    "mean-a-third-too-small": _scale_by(lambda present, replicas: 2 / 3),
    "shrunk-after-the-vote": _shrink_after_the_vote,
    "one-shard-lost": _lose_one_shard,
    "gradient-kept-after-abort": _keep_the_gradient,
    "scheduler-steps-on-abort": _step_on_abort(lambda parts: parts.schedulers.schedulers),
    "optimizer-steps-on-abort": _step_on_abort(lambda parts: parts.optimizers.optimizers),
    "same-shard-for-all": lambda parts: None,
    "optimizer-not-healed": _leave_out("optimizer"),
    "scheduler-not-healed": _leave_out("lr_scheduler"),
    "one-weight-not-healed": _heal_all_but_one_weight,
    "healed-through-bfloat16": _heal_through_bfloat16,
}
