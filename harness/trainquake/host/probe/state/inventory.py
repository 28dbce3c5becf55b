"""All the state that a trainer holds, as named parts."""

from __future__ import annotations

import collections
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from trainquake.host.probe.state import parts, paths, variables
from trainquake.host.probe.state.objects import SCHEDULERS, LiveObjects, unwrapped
from trainquake.host.probe.state.parts import LivePart
from trainquake.host.probe.state.training import Optimizers, parameters_behind
from trainquake.host.probe.tensors.device import local
from trainquake.host.protocol.settings import SETTINGS

_NAMED = (torch.nn.Module, torch.optim.Optimizer, torch.amp.GradScaler, *SCHEDULERS)
_PLAIN = (int, float, bool, str, type(None), torch.Tensor, torch.nn.Parameter)


class Inventory:
    def __init__(self, optimizers: Optimizers) -> None:
        self.objects = LiveObjects()
        self.optimizers = optimizers
        #: The trainer's thread, whose variables give the names.
        self.thread = threading.get_ident()
        #: The owners and groups of the buffers that a forward pass has been seen to change.
        self.changed_by_forward: set[tuple[str, str]] = set()
        #: What each string variable was when it was first read.
        self.first_strings: dict[str, str] = {}
        self._lock = threading.RLock()
        self._parts: list[LivePart] | None = None
        #: By the identity of the object. It keeps its name until another object takes that variable.
        self._names: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._copies: dict[str, paths.VariablePath] | None = None
        self._trained_ids: list[int] = []
        self._of_the_loss: list[weakref.ref[Any]] = []

    def parts(self, look_again: bool = False) -> list[LivePart]:
        """With `look_again`, as after a load, variables may have been given other objects."""
        with self._lock:
            # A job may begin to train more of its weights at any step.
            before, self._trained_ids = self._trained_ids, list(map(id, self.trained()))
            look_again |= before != self._trained_ids
            if self.objects.has_news() or look_again or (found := self._parts) is None:
                found = self._parts = list(self._find())
            return found

    def variables(self) -> tuple[dict[str, variables.Variable], list[str]]:
        """The rest of the state, as it is now, and the names of what was left out."""
        if not SETTINGS.reads_variables:
            return {}, []
        in_parts, sizes = set[int](), collections.defaultdict[str, list[int]](list)
        for part in self.parts():
            tensors = [value for _, value in part.read() if isinstance(value, torch.Tensor)]
            in_parts.update(map(id, tensors))
            if "parameters" in part.kind:
                sizes[part.owner] += [local(tensor).numel() for tensor in tensors]
        trained = [local(tensor).numel() for tensor in self.trained()]
        found, left_out = variables.find(
            self.thread, in_parts, list(filter(None, [*sizes.values(), trained]))
        )
        strings = {name: variable.value for name, variable in found.items() if type(variable.value) is str}
        self.first_strings = strings | self.first_strings
        return found, left_out

    def trained(self) -> list[Any]:
        """The optimizers' parameters. With only a hand-written optimizer, those that the loss depends on."""
        return self.optimizers.parameters() or [
            each for alive in self._of_the_loss if (each := alive()) is not None
        ]

    def backward(self, loss: Any) -> None:
        if not self.trained():
            self._of_the_loss, self._parts = list(map(weakref.ref, parameters_behind(loss))), None

    def _forget(self, _: object) -> None:
        # The parts would keep a deleted model's tensors alive.
        self._parts = None

    def _find(self) -> Iterator[LivePart]:
        everything = list(paths.Walk(self.thread))
        reachable = [entry for entry in everything if type(entry[1]) not in _PLAIN]
        names = {id(each): path.name for path, each in reachable if issubclass(type(each), _NAMED)}
        modules = [unwrapped(each) for each in self.objects.outermost_modules()]
        for chain in modules:
            own = [names[id(each)] for each in reversed(chain) if id(each) in names]
            names[id(chain[-1])] = min(own, key=lambda name: name.count("."), default="")
        optimizers = self.objects.all_of(torch.optim.Optimizer)
        schedulers = self.objects.all_of(SCHEDULERS)
        scalers = [each for each in self.objects.all_of(torch.amp.GradScaler) if vars(each).get("_enabled")]
        names = self._settle([*(chain[-1] for chain in modules), *optimizers, *schedulers, *scalers], names)
        trained, taken = set(map(id, self.trained())), set[int]()
        found = [
            part
            for chain in modules
            for part in parts.of_module(names[id(chain[-1])], chain[-1], trained, taken)
        ]
        yield from found
        if not optimizers:
            yield from _loose_weights("weights", self.trained(), everything, taken)
        for each in optimizers:
            yield from _loose_weights(names[id(each)], parts.parameters_of(each), everything, taken)
            yield from parts.of_optimizer(names[id(each)], each, each in self.optimizers.outer)
        yield from (parts.of_scheduler(names[id(each)], each) for each in schedulers)
        yield from (parts.of_scaler(names[id(each)], each) for each in scalers)
        if self._copies is None and found:
            # Later ones would be a step's own, such as a list of its gradients.
            self._copies = dict(_copies(reachable, found, taken))
        for name, path in (self._copies or {}).items():
            yield parts.of_copy(name, functools.partial(path.follow, self.thread))
        generators = {id(each): (name, each) for name, each in parts.default_generators().items()}
        for path, each in reachable:
            generators.setdefault(id(each), (path.name, each))
        yield from filter(None, (parts.of_generator(*named) for named in generators.values()))

    def _settle(self, owners: list[Any], variable_names: dict[int, str]) -> dict[int, str]:
        """A name of its own for each. One that no variable reaches goes by its class."""
        before = {key: name for key, (alive, name) in self._names.items() if alive() is not None}
        claimed = {variable_names.get(id(each)) for each in owners if id(each) not in before}
        names: dict[int, str] = {}
        for each in owners:
            kept = before.get(id(each))
            name = base = (
                (kept not in claimed and kept) or variable_names.get(id(each)) or type(each).__name__
            )
            number = 1
            while name in names.values():
                name = f"{base}#{(number := number + 1)}"
            names[id(each)] = name
        self._names = {id(each): (weakref.ref(each, self._forget), names[id(each)]) for each in owners}
        return names


def _loose_weights(
    holder: str, weights: list[Any], reachable: list[tuple[paths.VariablePath, Any]], taken: set[int]
) -> Iterator[LivePart]:
    """Those that are in no module, such as master weights. They go by the variable that has them all."""
    if not (loose := {id(tensor): tensor for tensor in weights if id(tensor) not in taken}):
        return
    taken.update(loose)
    for path, value in reachable:
        is_tensors = issubclass(type(value), torch.Tensor) or paths.is_one_variable(value)
        items = list(parts.leaves(value)) if is_tensors and "param_groups" not in path.keys else []
        if loose.keys() <= {id(tensor) for _, tensor in items}:
            yield parts.of_tensors(
                path.name, [(key or "data", own) for key, own in items if id(own) in loose]
            )
            return
    yield parts.of_tensors(
        holder, [(f"params.{index}", tensor) for index, tensor in enumerate(loose.values())]
    )


def _copies(
    reachable: list[tuple[paths.VariablePath, Any]], of_modules: list[LivePart], taken: set[int]
) -> Iterator[tuple[str, paths.VariablePath]]:
    live = [
        (part, [each for _, each in part.read() if isinstance(each, torch.Tensor)]) for part in of_modules
    ]
    memory = {_address(each) for _, tensors in live for each in tensors}
    shapes = [{each.shape for each in tensors} for part, tensors in live if part.kind == "parameters"]
    # A container may be reached by several paths.
    for path, value in {id(value): (path, value) for path, value in reversed(reachable)}.values():
        if issubclass(type(value), dict) or type(value) is list:
            tensors = list(dict.values(value) if isinstance(value, dict) else value)
            if (
                tensors
                and all(issubclass(type(each), torch.Tensor) for each in tensors)
                and any(wanted <= {each.shape for each in tensors} for wanted in shapes)
                and memory.isdisjoint(map(_address, tensors))
                and taken.isdisjoint(map(id, tensors))
            ):
                yield path.name, path


def _address(tensor: Any) -> int:
    inner = getattr(tensor, "_local_tensor", tensor)
    return int(inner.data_ptr()) if inner.layout is torch.strided else id(inner)
