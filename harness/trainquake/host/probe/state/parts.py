"""The parts of a trainer's state, and how to read each without calling a `state_dict` of the user's."""

from __future__ import annotations

import collections
import functools
import random
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from trainquake.host.probe.state.objects import tree
from trainquake.host.probe.tensors import device
from trainquake.host.probe.tensors.digest import is_readable

Items = list[tuple[str, Any]]
#: In place of a tensor whose bits cannot be read.
UNREADABLE = "unreadable"
#: What only says how a scheduler was called, or repeats its optimizer's learning rate.
_BOOKKEEPING = ("_step_count", "_get_lr_called_within_step", "_is_initial", "_last_lr", "verbose")


@dataclass(eq=False)
class LivePart:
    """See `history.events.Part`."""

    owner: str
    kind: str
    #: Each tensor or value, under its name in the owner's state dict.
    read: Callable[[], Items]
    group: str = ""
    #: For a repair: what gives its state, and what puts that back. By default they copy its tensors.
    get_state: Callable[[], Any] | None = None
    set_state: Callable[[Any], object] | None = None

    def dump(self) -> Any:
        return (
            self.get_state() if self.get_state else {name: device.arrived(own) for name, own in self.read()}
        )

    def restore(self, state: Any) -> None:
        if self.set_state:
            self.set_state(state)
            return
        for name, held in self.read():
            own = device.local(held)
            if isinstance(own, torch.Tensor) and own.shape == getattr(state.get(name), "shape", None):
                own.data.copy_(state[name])


def leaves(state: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The tensors and plain values in a nested state, by their dotted paths."""
    if isinstance(state, dict):
        entries: Iterable[tuple[Any, Any]] = list(state.items())
    elif isinstance(state, list | tuple | collections.deque):
        if len(state) > 100 and type(state[0]) in (int, float):
            yield path, _packed(state)
            return
        entries = enumerate(state)
    elif isinstance(state, torch.nn.Module):
        entries = [
            (prefix + name, tensor)
            for prefix, each in tree(state).items()
            for name, tensor in (*each._parameters.items(), *each._buffers.items())
        ]
    else:
        if isinstance(state, torch.Tensor | int | float | str | bytes):
            yield path, state
        elif state is not None:
            # The text of other objects has an address in it, which differs between processes.
            is_array = type(state).__module__ == "numpy" and not state.dtype.hasobject
            yield path, state.tobytes() if is_array else type(state).__name__
        return
    for key, value in entries:
        yield from leaves(value, f"{path}.{key}" if path else str(key))


def _packed(numbers: Any) -> bytes:
    """Python hashes numbers alike in every process."""
    try:
        return hash(tuple(numbers)).to_bytes(8, "big", signed=True)
    except TypeError:
        return b""


def readable(value: Any) -> Any:
    return UNREADABLE if isinstance(value, torch.Tensor) and not is_readable(value) else value


def of_module(owner: str, module: Any, trained: set[int], taken: set[int]) -> Iterator[LivePart]:
    """`trained` are the parameters that an optimizer holds, and `taken` those that are in a part already."""
    slots: dict[tuple[str, str], list[tuple[str, Any, str, Any]]] = {}
    for prefix, each in tree(module).items():
        is_norm = isinstance(each, torch.nn.modules.batchnorm._NormBase)
        temporary = vars(each).get("_non_persistent_buffers_set", ())
        for key, tensor in each._parameters.items():
            if tensor is not None and id(tensor) not in taken:
                taken.add(id(tensor))
                kind = "parameters" if id(tensor) in trained else "other parameters"
                slots.setdefault((kind, ""), []).append((prefix + key, each._parameters, key, tensor))
        for key, tensor in each._buffers.items():
            if tensor is None or id(tensor) not in taken:
                taken.add(id(tensor))
                kind = (
                    "statistics" if is_norm else "non-persistent buffers" if key in temporary else "buffers"
                )
                # Buffers of one name behave alike, and those of another may differ by design.
                group = "" if is_norm else key
                slots.setdefault((kind, group), []).append((prefix + key, each._buffers, key, None))
    for (kind, group), found in slots.items():
        if kind == "parameters":
            yield of_tensors(owner, [(name, tensor) for name, _, _, tensor in found])
        else:
            yield LivePart(owner, kind, lambda found=found: [_current(*slot) for slot in found], group)  # type: ignore[misc]


def of_tensors(owner: str, items: Items) -> LivePart:
    return LivePart(owner, "parameters", lambda: items)


def _current(name: str, holder: Any, key: str, first: Any) -> tuple[str, Any]:
    tensor = holder[key] if key in holder else None  # noqa: SIM401 (TorchScript's has no `get`)
    # Around a forward pass, FSDP puts the whole parameter in its shard's place.
    return name, readable(
        first if hasattr(first, "_local_tensor") and type(tensor) is not type(first) else tensor
    )


def of_optimizer(owner: str, optimizer: Any, is_outer: bool) -> Iterator[LivePart]:
    alive = weakref.ref(optimizer)

    def learning_rates() -> Items:
        groups = enumerate(getattr(alive(), "param_groups", ()))
        return [
            (f"param_groups.{number}.lr", device.number(group["lr"]))
            for number, group in groups
            if "lr" in group
        ]

    def set_learning_rates(rates: dict[str, float]) -> None:
        for group, rate in zip(getattr(alive(), "param_groups", ()), rates.values(), strict=False):
            group["lr"] = rate

    def states() -> list[Any]:
        return [getattr(alive(), "state", {}).get(parameter) for parameter in parameters_of(alive())]

    def set_states(given: list[Any]) -> None:
        pairs = zip(parameters_of(alive()), given, strict=False)
        getattr(alive(), "state", {}).update(pair for pair in pairs if pair[1] is not None)

    kind = "outer optimizer" if is_outer else "optimizer"
    yield LivePart(owner, kind, lambda: optimizer_items(alive()), get_state=states, set_state=set_states)
    yield LivePart(owner, "learning rate", learning_rates, set_state=set_learning_rates)


def parameters_of(optimizer: Any) -> list[Any]:
    """A wrapper, such as ZeRO's, may fill the groups only for each step. The state then has their keys."""
    found = [each for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]
    return found or [key for key in getattr(optimizer, "state", ()) if isinstance(key, torch.Tensor)]


def optimizer_items(optimizer: Any) -> Items:
    # torch's ZeRO steps an inner optimizer. Its own state is only what a load has left behind.
    if optimizer is None or type(optimizer).__name__ == "ZeroRedundancyOptimizer":
        return []
    parameters, states = parameters_of(optimizer), optimizer.state
    # They usually are in the parameters' order already, and hashing a tensor is slow.
    in_order = list(map(id, states)) == list(map(id, parameters))
    items: Items = []
    for number, state in enumerate(
        states.values() if in_order else (states.get(each, {}) for each in parameters)
    ):
        for key in sorted(state or (), key=str):
            if type(value := state[key]) is torch.Tensor:
                items.append((f"state.{number}.{key}", value))
            else:
                items += sorted(leaves(value, f"state.{number}.{key}"), key=lambda item: item[0])
    return items


def of_scheduler(owner: str, scheduler: Any) -> LivePart:
    alive = weakref.ref(scheduler)

    def read() -> Items:
        fields = getattr(alive(), "__dict__", {}).items()
        return sorted(
            item for item in fields if type(item[1]) in (int, float) and item[0] not in _BOOKKEEPING
        )

    return LivePart(owner, "scheduler", read, set_state=lambda state: vars(alive()).update(state))


def of_scaler(owner: str, scaler: Any) -> LivePart:
    alive = weakref.ref(scaler)

    def read() -> Items:
        if (each := alive()) is None:
            return []
        # It makes its tensors when it is first used.
        scale, tracker = (
            (each._init_scale, each._init_growth_tracker)
            if each._scale is None
            else (each._scale, each._growth_tracker)
        )
        return [("scale", device.number(scale)), ("_growth_tracker", device.number(tracker, int))]

    def set_state(state: dict[str, Any]) -> None:
        own: Any = alive()
        own.load_state_dict(own.state_dict() | state)

    return LivePart(owner, "gradient scaler", read, set_state=set_state)


def of_copy(owner: str, follow: Callable[[], Any]) -> LivePart:
    """A list or a dict of tensors that mirrors a model, as an EMA without a module does."""
    return LivePart(owner, "copy", lambda: [(name, readable(value)) for name, value in leaves(follow())])


def of_generator(owner: str, generator: Any) -> LivePart | None:
    """None if it is no generator."""
    kind, numpy = type(generator), sys.modules.get("numpy.random")
    get_state: Callable[[], Any]
    if kind is torch.Generator or (
        numpy and kind.__name__ == "RandomState" and isinstance(generator, numpy.RandomState)
    ):
        get_state, set_state = generator.get_state, generator.set_state
    elif kind is random.Random:
        get_state, set_state = generator.getstate, generator.setstate
    elif numpy and kind.__name__ == "Generator" and isinstance(generator, numpy.Generator):
        get_state = functools.partial(getattr, generator.bit_generator, "state")
        set_state = functools.partial(setattr, generator.bit_generator, "state")
    else:
        return None
    return LivePart(owner, "random state", lambda: list(leaves(get_state())), "", get_state, set_state)


def default_generators() -> dict[str, Any]:
    found = {"torch.random": torch.default_generator, "random": vars(random)["_inst"]}
    if numpy := sys.modules.get("numpy.random.mtrand"):
        found["numpy.random"] = numpy._rand
    if torch.cuda.is_initialized():
        found["torch.cuda.random"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return found
