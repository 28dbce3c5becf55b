"""All the state that a trainer holds, as named parts."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from trainquake.host.probe.state import parts, variables
from trainquake.host.probe.state.objects import SCHEDULERS, LiveObjects, unwrapped
from trainquake.host.probe.state.parts import LivePart
from trainquake.host.probe.state.training import Optimizers

_NAMED = (torch.nn.Module, torch.optim.Optimizer, torch.amp.GradScaler, *SCHEDULERS)


class Inventory:
    def __init__(self, optimizers: Optimizers) -> None:
        self.objects = LiveObjects()
        self.optimizers = optimizers
        #: The trainer's thread, whose variables give the names.
        self.thread = threading.get_ident()
        #: The owners and groups of the buffers that a forward pass has been seen to change.
        self.changed_by_forward: set[tuple[str, str]] = set()
        self._lock = threading.RLock()
        self._parts: list[LivePart] | None = None
        #: By the identity of the object. It keeps its name until another object takes that variable.
        self._names: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._copies: dict[str, variables.VariablePath] | None = None

    def parts(self, look_again: bool = False) -> list[LivePart]:
        """With `look_again`, as after a load, variables may have been given other objects."""
        with self._lock:
            if self.objects.has_news() or look_again or (found := self._parts) is None:
                found = self._parts = list(self._find())
            return found

    def _forget(self, _: object) -> None:
        # The parts would keep a deleted model's tensors alive.
        self._parts = None

    def _find(self) -> Iterator[LivePart]:
        reachable = list(variables.reachable(self.thread))
        names = {id(each): path.name for path, each in reachable if issubclass(type(each), _NAMED)}
        modules = [unwrapped(each) for each in self.objects.outermost_modules()]
        for chain in modules:
            names[id(chain[-1])] = next(
                (names[id(each)] for each in reversed(chain) if id(each) in names), ""
            )
        optimizers = self.objects.all_of(torch.optim.Optimizer)
        schedulers = self.objects.all_of(SCHEDULERS)
        scalers = [each for each in self.objects.all_of(torch.amp.GradScaler) if vars(each).get("_enabled")]
        names = self._settle([*(chain[-1] for chain in modules), *optimizers, *schedulers, *scalers], names)
        trained, taken = set(map(id, self.optimizers.parameters())), set[int]()
        found = [
            part
            for chain in modules
            for part in parts.of_module(names[id(chain[-1])], chain[-1], trained, taken)
        ]
        yield from found
        for each in optimizers:
            held = enumerate(tensor for group in each.param_groups for tensor in group["params"])
            if loose := [(f"params.{number}", tensor) for number, tensor in held if id(tensor) not in taken]:
                taken.update(id(tensor) for _, tensor in loose)
                yield parts.of_tensors(names[id(each)], loose)
            yield from parts.of_optimizer(names[id(each)], each, each in self.optimizers.outer)
        yield from (parts.of_scheduler(names[id(each)], each) for each in schedulers)
        yield from (parts.of_scaler(names[id(each)], each) for each in scalers)
        if self._copies is None and found:
            # Later ones would be a step's own, such as a list of its gradients.
            self._copies = dict(_copies(reachable, found))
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


def _copies(
    reachable: list[tuple[variables.VariablePath, Any]], of_modules: list[LivePart]
) -> Iterator[tuple[str, variables.VariablePath]]:
    live = [
        (part, [each for _, each in part.read() if isinstance(each, torch.Tensor)]) for part in of_modules
    ]
    memory = {_address(each) for _, tensors in live for each in tensors}
    shapes = [{each.shape for each in tensors} for part, tensors in live if part.kind == "parameters"]
    for path, value in reachable:
        if issubclass(type(value), dict) or type(value) is list:
            tensors = list(dict.values(value) if isinstance(value, dict) else value)
            if (
                tensors
                and all(issubclass(type(each), torch.Tensor) for each in tensors)
                and any(wanted <= {each.shape for each in tensors} for wanted in shapes)
                and memory.isdisjoint(map(_address, tensors))
            ):
                yield path.name, path


def _address(tensor: Any) -> int:
    inner = getattr(tensor, "_local_tensor", tensor)
    return int(inner.data_ptr()) if inner.layout is torch.strided else id(inner)
