"""Sketches a round's gradient at each stage, so that the judge can see whether it is the contributors' mean.

A sketch is linear in a few fixed elements of a few parameters, so it is cheap at any size, on any device.
"""

from __future__ import annotations

import functools
import math
import random
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.utils import clip_grad

from trainquake.host.probe.agent_link.link import Guard
from trainquake.host.probe.steps.shards import ShardWatcher
from trainquake.host.probe.tensors import graphs
from trainquake.host.probe.tensors.device import Copies, is_on_a_device, local
from trainquake.host.probe.tensors.digest import is_readable
from trainquake.host.protocol import APPLIED, MADE, RECEIVED, REDUCED, SENT, STALE, Fields

_MOST_PARAMETERS, _MOST_REDUCTIONS, _ELEMENTS, _PROJECTIONS = 12, 32, 16, 3
#: A smaller tensor in an allreduce is a metric or a count.
_FEWEST_ELEMENTS = 8
_CLIPPING = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")


class GradientSketches:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._parameters: list[weakref.ref[Any]] = []
        #: The index of each of those by its id, and all that are trained.
        self._indices: dict[int, int] = {}
        self._trained: list[weakref.ref[Any]] = []
        self._hooks: list[Any] = []
        self._shards = ShardWatcher(guard, self)
        self._has_sent = False
        #: By the index of the parameter, the sum of what the round's backward passes have made.
        self._made: dict[int, Any] = {}
        #: Likewise, the gradient that its optimizer last took, and the same if those passes began on it.
        self._taken: dict[int, Any] = {}
        self._stale: dict[int, Any] = {}
        #: By its place among the round's allreduces, what has entered one and may not have come back.
        self._in_flight: dict[int, Any] = {}
        self._received: dict[int, Any] = {}
        self._stages: dict[str, list[Any]] = {}
        #: Element by element, what undoes the clipping and unscaling since the allreduce.
        self._undo: Any = None
        self._is_scaling = False
        self._rounding = 0.0

    def install(self) -> None:
        places = [(module, name) for module in (torch.nn.utils, clip_grad) for name in _CLIPPING]
        for owner, name in [*places, (torch.amp.GradScaler, "unscale_")]:
            if hasattr(owner, name):
                setattr(owner, name, self._measured(getattr(owner, name)))
        self._shards.install()

    def watch(self, parameters: Sequence[Any]) -> None:
        for hook in self._hooks:
            hook.remove()
        chosen = _spread(
            [parameter for parameter in parameters if parameter.requires_grad and is_readable(parameter)]
        )
        self._parameters = list(map(weakref.ref, chosen))
        self._indices = {id(parameter): index for index, parameter in enumerate(chosen)}
        self._trained, self._taken = list(map(weakref.ref, parameters)), {}
        self._hooks = [parameter.register_hook(self._hook(index)) for index, parameter in enumerate(chosen)]

    def is_watched(self, parameter: Any) -> bool:
        index = self._indices.get(id(parameter))
        return index is not None and self._parameters[index]() is parameter and not graphs.is_capturing()

    def shard_made(self, parameter: Any, gradient: Any) -> None:
        self._add(self._indices[id(parameter)], self._sample(gradient), self._kept(parameter))

    def until_accumulated(self, parameter: Any) -> Callable[[Any], None]:
        before = self._kept(parameter)

        def accumulated(_: Any) -> None:
            with self._guard:
                after = self._sample(parameter.grad)
                self._add(self._indices[id(parameter)], after if before is None else after - before, before)

        return accumulated

    def entering_allreduce(self, tensor: Any) -> None:
        if not (self._parameters and tensor.is_floating_point()) or local(tensor).numel() < _FEWEST_ELEMENTS:
            return
        self._has_sent = True
        # FSDP frees its buffer after the hook. To keep it would cost as much as the gradient itself.
        if (
            not self._shards.is_in_a_hook
            and len(sent := self._stages.setdefault(SENT, [])) < _MOST_REDUCTIONS
        ):
            self._in_flight[len(sent)] = tensor
            sent.append(self._sample(tensor))

    def voted(self, committed: bool) -> None:
        if committed and self._parameters:
            self._receive(list(self._in_flight))
            self._stages[RECEIVED] = [sample for _, sample in sorted(self._received.items())]
            self._stages[MADE] = self._filled(self._made) if self._made else []
            self._stages[STALE] = self._filled(self._stale) if self._stale else []
            self._stages[REDUCED] = [self._unscaled(self._held())]
        else:
            self._stages, self._undo = {}, None
        self._made, self._stale, self._in_flight, self._received, self._has_sent = {}, {}, {}, {}, False

    def about_to_update(self, optimizer: Any) -> None:
        if REDUCED not in self._stages:
            return
        held = self._held_by_index()
        if APPLIED not in self._stages:
            self._stages[APPLIED] = [self._unscaled(_joined(self._filled(held)))]
        own = {self._indices.get(id(each)) for group in optimizer.param_groups for each in group["params"]}
        self._taken |= {index: sample for index, sample in held.items() if index in own}

    def note(self, stage: str, tensors: Sequence[Any]) -> None:
        """For what DiLoCo and LocalSGD sync, which no backward pass makes."""
        self._stages[stage] = list(map(self._sample, _spread(tensors)))

    def take(self) -> tuple[Callable[[], Fields], bool] | None:
        """What gives the fields of the round's event, and whether that waits for a device."""
        stages = {stage: _joined(samples) for stage, samples in self._stages.items() if samples}
        self._stages, self._undo, rounding = {}, None, self._rounding
        if not stages:
            return None
        copies = Copies(stages.values()) if any(map(is_on_a_device, stages.values())) else None

        def fields() -> Fields:
            sketches = zip(stages, map(_sketch, copies.result() if copies else stages.values()), strict=True)
            found = {
                "sketches": {stage: sketch for stage, sketch in sketches if sketch},
                "rounding": rounding,
            }
            return found | ({"shards": self._shards.count} if self._shards.count > 1 else {})

        return fields, copies is not None

    def _hook(self, index: int) -> Callable[[Any], None]:
        def made(gradient: Any) -> None:
            if gradient is None or graphs.is_capturing() or torch._C._are_functorch_transforms_active():
                return
            with self._guard:
                self._add(index, self._sample(gradient), self._kept(self._parameters[index]()))

        # Or else torch would warn of it when the job pickles a parameter.
        torch.utils.hooks.unserializable_hook(made)
        return made

    def _kept(self, parameter: Any) -> Any:
        gradient = getattr(parameter, "grad", None)
        return None if gradient is None else self._sample(gradient)

    def _add(self, index: int, sample: Any, kept: Any) -> None:
        """`kept` is what the parameter still holds of earlier passes, which the job may have thrown away."""
        stale = self._stale.pop(index, None)
        if kept is not None and index in self._made:
            is_kept = kept.to(sample.device) != 0
            sample = sample + self._made[index] * is_kept
            if stale is not None:
                self._stale[index] = stale * is_kept
        elif kept is not None and index in self._taken:
            # A job that has changed the gradient since, as for a momentum, means to keep it.
            self._stale[index] = (kept * (kept == self._taken[index]).all()).to(sample.device)
        self._made[index] = sample

    def _receive(self, places: list[int]) -> None:
        self._received |= {place: self._sample(self._in_flight.pop(place)) for place in places}

    def _receive_gradients(self) -> None:
        """What was reduced in place is read before it is clipped in place."""
        gradients = (getattr(alive(), "grad", None) for alive in self._trained)
        storages = {_storage(gradient) for gradient in gradients if gradient is not None}
        self._receive([place for place, tensor in self._in_flight.items() if _storage(tensor) in storages])

    def _measured(self, scale: Callable[..., Any]) -> Callable[..., Any]:
        """The factor of a clipping comes from the call itself. A fitted one would hide a wrong divisor."""

        @functools.wraps(scale)
        def measured(*args: Any, **kwargs: Any) -> Any:
            if (
                torch.compiler.is_compiling()
                or self._is_scaling
                or not self._parameters
                or graphs.is_capturing()
            ):
                return scale(*args, **kwargs)
            before, self._is_scaling = None, True
            with self._guard:
                before = self._held()
                if self._in_flight:
                    self._receive_gradients()
            try:
                return scale(*args, **kwargs)
            finally:
                self._is_scaling = False
                with self._guard:
                    self._scaled(before, self._held())

        return measured

    def _scaled(self, before: Any, after: Any) -> None:
        factors = torch.where(after != 0, before / after, 1)
        if self._has_sent or REDUCED in self._stages:
            self._undo = factors if self._undo is None else self._undo * factors
        elif self._made:
            # The job scales its own gradient before it is sent.
            for by_index in filter(None, (self._made, self._stale)):
                samples = self._filled(by_index)
                scaled = (_joined(samples) / factors).split(list(map(len, samples)))
                by_index |= {index: own.to(samples[index].device) for index, own in enumerate(scaled)}

    def _unscaled(self, held: Any) -> Any:
        return held if self._undo is None else held * self._undo

    def _held(self) -> Any:
        return _joined(self._filled(self._held_by_index()))

    def _held_by_index(self) -> dict[int, Any]:
        samples = (self._kept(alive()) for alive in self._parameters)
        return {index: sample for index, sample in enumerate(samples) if sample is not None}

    def _filled(self, by_index: dict[int, Any]) -> list[Any]:
        """With zeros for the parameters that it lacks."""
        return [
            by_index[index] if index in by_index else self._zeros(index)
            for index in range(len(self._parameters))
        ]

    def _zeros(self, index: int) -> Any:
        parameter = self._parameters[index]()
        return torch.zeros(0) if parameter is None else torch.zeros_like(self._sample(parameter))

    def _sample(self, tensor: Any) -> Any:
        tensor = local(tensor.detach())
        tensor = tensor.to_dense() if tensor.is_sparse else tensor
        if tensor.dtype is not torch.float32:
            tensor = torch.view_as_real(tensor)[..., 0] if tensor.is_complex() else tensor
            self._rounding = max(self._rounding, torch.finfo(tensor.dtype).eps)
            return tensor.take(_places(tensor.numel(), tensor.device)).float()
        return tensor.take(_places(tensor.numel(), tensor.device))


def _spread(tensors: Sequence[Any]) -> Sequence[Any]:
    return tensors[:: -(-len(tensors) // _MOST_PARAMETERS) or 1]


def _storage(tensor: Any) -> int:
    return id(tensor) if tensor.is_sparse else int(local(tensor).untyped_storage().data_ptr())


def _joined(samples: list[Any]) -> Any:
    return samples[0] if len(samples) == 1 else torch.cat([own.to(samples[0].device) for own in samples])


@functools.lru_cache(maxsize=256)
def _places(size: int, device: torch.device) -> Any:
    # With a stride just short of a round number, they are not all in one column.
    with torch.inference_mode(False):
        return torch.arange(min(size, _ELEMENTS), device=device) * max(1, size // _ELEMENTS - 1)


def _sketch(values: Any) -> list[float]:
    """The norm, and some projections. Empty if they are no numbers, as in a step that a scaler skips."""
    wide = values.double()
    found = [float(wide.norm()), *(_directions(len(wide)) @ wide).tolist()]
    return [float(f"{value:.9g}") for value in found] if all(map(math.isfinite, found)) else []


@functools.lru_cache(maxsize=64)
def _directions(size: int) -> Any:
    dice = random.Random(0)
    signs = [[dice.choice((-1, 1)) for _ in range(size)] for _ in range(_PROJECTIONS)]
    return torch.tensor(signs, dtype=torch.float64, device="cpu")
