"""What the probe sees of training through torch alone: the optimizers, and each backward pass.

It never calls a `state_dict`, because a user's may run collectives.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainquake.host.probe import imports
from trainquake.host.probe.state.parts import optimizer_items, parameters_of
from trainquake.host.probe.tensors import graphs
from trainquake.host.probe.tensors.device import number
from trainquake.host.probe.tensors.digest import TensorDigest
from trainquake.host.protocol import Fields
from trainquake.host.system import machine


class Optimizers:
    """Every optimizer, known from its construction: a healer loads its state before it ever steps."""

    def __init__(self, before_step: Callable[[Any], None], after_step: Callable[[Any], None]) -> None:
        self.outer: weakref.WeakSet[Any] = weakref.WeakSet()
        #: The parameters that DiLoCo or LocalSGD has been given.
        self.synced: list[Any] = []
        self._made: list[weakref.ref[Any]] = []
        construct = torch.optim.Optimizer.__init__

        @functools.wraps(construct)
        def remembered(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            construct(optimizer, *args, **kwargs)
            self._made.append(weakref.ref(optimizer))

        torch.optim.Optimizer.__init__ = remembered  # type: ignore[method-assign,assignment]
        register_optimizer_step_pre_hook(lambda optimizer, *_: graphs.after_launch(before_step, optimizer))
        register_optimizer_step_post_hook(lambda optimizer, *_: graphs.after_update(after_step, optimizer))

    def inner(self) -> list[Any]:
        return [each for made in self._made if (each := made()) is not None and each not in self.outer]

    def parameters(self) -> list[Any]:
        return _parameters(self.inner())

    def never_synced(self) -> list[Any]:
        """Those that are trained, and that DiLoCo or LocalSGD has not been given."""
        synced = set(map(id, self.synced))
        return [
            each for each in self.parameters() if synced and each.requires_grad and id(each) not in synced
        ]

    def learning_rates(self) -> list[Any]:
        """Each is what `device.number` returns."""
        return _learning_rates(self.inner())


class SyncedState:
    """Digests of some parameters and optimizers, such as those that a sync has made equal."""

    def __init__(self, parameters: Iterable[Any], optimizers: Iterable[Any]) -> None:
        self._parameters = TensorDigest(parameters)
        self._optimizer = TensorDigest(value for each in optimizers for _, value in optimizer_items(each))

    def result(self) -> Fields:
        return {"parameters": self._parameters.result(), "optimizer": self._optimizer.result()}


def _parameters(optimizers: list[Any]) -> list[Any]:
    found = [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
    # Two optimizers may share a parameter.
    return found if len(optimizers) == 1 else list({id(each): each for each in found}.values())


def _learning_rates(optimizers: list[Any]) -> list[Any]:
    return [number(group["lr"]) for each in optimizers for group in each.param_groups if "lr" in group]


def parameters_behind(loss: Any) -> list[Any]:
    """The leaves of its graph."""
    seen, waiting, found = set(), [loss.grad_fn], []
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [inner for inner, _ in node.next_functions]
            if hasattr(node, "variable"):
                found.append(node.variable)
    return found


def watch_backward(seen: Callable[[Any], None]) -> None:
    """Call `seen` with each scalar that `backward()` starts from, before it does."""
    backward = torch.autograd.backward

    @functools.wraps(backward)
    def watched(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        for tensor in tensors if isinstance(tensors, list | tuple) else [tensors]:
            if isinstance(tensor, torch.Tensor) and tensor.numel() == 1:
                seen(tensor)
        return backward(tensors, *args, **kwargs)

    torch.autograd.backward = watched


def watch_updates(before: Callable[..., Any], after: Callable[[Any], None]) -> None:
    """`before` gets the arguments of each `step()`, and returns those to call it with."""
    register_optimizer_step_pre_hook(lambda _, args, kwargs: before(args, kwargs))
    register_optimizer_step_post_hook(lambda optimizer, *_: graphs.after_update(after, optimizer))


def watch_scaling(seen: Callable[[Any], None]) -> None:
    """Call `seen` with each loss that a gradient scaler scales."""
    scale = torch.amp.GradScaler.scale

    @functools.wraps(scale)
    def watched(scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled() and isinstance(outputs, torch.Tensor) and outputs.numel() == 1:
            seen(outputs)
        return scale(scaler, outputs)

    torch.amp.GradScaler.scale = watched  # type: ignore[method-assign,assignment]


def watch_stages(built: Callable[[int], None]) -> None:
    """Call `built` with the index of each stage that torch's pipelining builds in this rank."""
    name = "torch.distributed.pipelining.stage"

    def wrap() -> None:
        if (stages := getattr(sys.modules[name], "_PipelineStageBase", None)) is None:
            return
        construct = stages.__init__

        @functools.wraps(construct)
        def watched(stage: Any, *args: Any, **kwargs: Any) -> None:
            construct(stage, *args, **kwargs)
            built(stage.stage_index)

        stages.__init__ = watched

    imports.after(name, wrap)


def accelerator() -> Fields:
    """The device that this rank uses, and its libraries: its Python may not be its agent's."""
    versions = {name: version for name, version in machine.versions(sys.path).items() if name != "rocm"}
    if not torch.cuda.is_initialized():
        return {"device": "cpu", "versions": versions}
    device, library = ("rocm", "rccl") if torch.version.hip else ("cuda", "nccl")
    versions[device] = str(torch.version.hip or torch.version.cuda)
    versions[library] = ".".join(map(str, torch.cuda.nccl.version()[:3]))
    return {"device": device, "gpu": torch.cuda.get_device_name(), "versions": versions}
