"""What the probe sees of training through torch alone: the optimizers, and each backward pass.

It never calls a `state_dict`, because a user's may run collectives.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainquake.probe.digest import Digest
from trainquake.wire import Message


class Optimizers:
    """Every optimizer, known from its construction: a healer loads its state before it ever steps."""

    def __init__(self, before_step: Callable[[Any], None], after_step: Callable[[Any], None]) -> None:
        self.outer: weakref.WeakSet[Any] = weakref.WeakSet()
        self._made: list[weakref.ref[Any]] = []
        construct = torch.optim.Optimizer.__init__

        @functools.wraps(construct)
        def remembered(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            construct(optimizer, *args, **kwargs)
            self._made.append(weakref.ref(optimizer))

        torch.optim.Optimizer.__init__ = remembered  # type: ignore[method-assign,assignment]
        register_optimizer_step_pre_hook(lambda optimizer, *_: before_step(optimizer))
        register_optimizer_step_post_hook(lambda optimizer, *_: after_step(optimizer))

    def inner(self) -> list[Any]:
        alive = (reference() for reference in self._made)
        return [optimizer for optimizer in alive if optimizer is not None and optimizer not in self.outer]

    def parameters(self) -> list[Any]:
        return list(
            {id(each): each for optimizer in self.inner() for each in _parameters(optimizer)}.values()
        )

    def rates(self) -> list[float]:
        return [float(group["lr"]) for each in self.inner() for group in each.param_groups if "lr" in group]

    def state(self) -> State | None:
        """Of the parameters and the inner optimizers, or None if there is no optimizer."""
        inner = self.inner()
        return State(self.parameters(), inner, self.rates()) if inner else None


class State:
    def __init__(
        self, parameters: Iterable[Any], optimizers: Iterable[Any], rates: Iterable[float] = ()
    ) -> None:
        state = [value for optimizer in optimizers for value in _state_values(optimizer)]
        self._digests = {"parameters": Digest(parameters), "optimizer": Digest(state)}
        self._rates = list(rates)

    @property
    def must_wait(self) -> bool:
        return any(each.must_wait for each in self._digests.values())

    def result(self) -> Message:
        return {**{name: each.result() for name, each in self._digests.items()}, "rates": self._rates}


def _parameters(optimizer: Any) -> Iterator[Any]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _state_values(optimizer: Any) -> Iterator[Any]:
    for parameter in _parameters(optimizer):
        state = optimizer.state.get(parameter, {})
        for key in sorted(state, key=str):
            if type(value := state[key]) is torch.Tensor:
                yield value
            else:
                yield from _leaves(value)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    # The text of other objects has an address in it, which differs between processes.
    elif isinstance(value, torch.Tensor | int | float | str):
        yield value


def watch_backward(seen: Callable[[Any], None]) -> None:
    """Call `seen` with each scalar that `backward()` starts from."""
    backward = torch.autograd.backward

    @functools.wraps(backward)
    def watched(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        for tensor in tensors if isinstance(tensors, list | tuple) else [tensors]:
            if isinstance(tensor, torch.Tensor) and tensor.numel() == 1:
                seen(tensor)
        return backward(tensors, *args, **kwargs)

    torch.autograd.backward = watched


def accelerator() -> Message:
    """The device that this rank uses, and the libraries that it has loaded for it."""
    if not torch.cuda.is_initialized():
        return {"device": "cpu"}
    device, library = ("rocm", "rccl") if torch.version.hip else ("cuda", "nccl")
    versions = {device: str(torch.version.hip or torch.version.cuda)}
    versions[library] = ".".join(map(str, torch.cuda.nccl.version()[:3]))
    return {"device": device, "gpu": torch.cuda.get_device_name(), "versions": versions}
