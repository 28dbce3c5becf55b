"""Reads the state that is in no module, optimizer, scheduler or scaler, such as a counter or a queue."""

from __future__ import annotations

import contextlib
import itertools
import zlib
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from trainquake.host.probe.state.parts import leaves, readable
from trainquake.host.probe.state.paths import VariablePath, Walk, is_one_variable
from trainquake.host.probe.tensors import device
from trainquake.host.probe.tensors.digest import TensorDigest
from trainquake.host.protocol import DATA, NUMBERS, WEIGHTS, combined

_MOST_VARIABLES, _MOST_LEAVES = 2000, 5000
#: A larger tensor is taken for a data set, unless the weights are as large. In elements.
_LARGEST = 1 << 20
_LONGEST_STRING = 100


class Variable(NamedTuple):
    path: VariablePath
    value: Any
    #: `NUMBERS`, `DATA` or `WEIGHTS`. Empty for one number.
    kind: str
    tensors: list[Any]


def find(
    thread: int, in_parts: Collection[int], models: list[list[int]]
) -> tuple[dict[str, Variable], list[str]]:
    """By their names, and the names of those left out.

    `in_parts` has the ids of what is read already, and `models` the sizes of each model's weights.
    """
    largest = max([_LARGEST, *map(sum, models)])
    walk, room, found = Walk(thread), 8 * largest, dict[str, Variable]()
    for path, value in walk:
        is_a_learning_rate = path.keys[-1] == "lr" and "param_groups" in path.keys
        if is_a_learning_rate or id(value) in in_parts or (tensors := _tensors_of(value)) is None:
            continue
        if is_one_variable(value) and (tensors := _tensors_inside(value)) is None:
            walk.left_out.append(path.name)
            continue
        if tensors and all(id(tensor) in in_parts for tensor in tensors):
            continue
        own = [_size(tensor) for tensor in tensors]
        is_too_large = sum(own) > min(2 * largest if own[1:] else largest, room)
        if is_too_large or len(found) >= _MOST_VARIABLES:
            walk.left_out.append(path.name)
            continue
        room -= sum(own)
        name = path.name
        if name in found and found[name].value is not value:
            name = f"{path.function}.{name}"
        found.setdefault(name, Variable(path, value, _kind(value, own, models), tensors))
    return found, walk.left_out


def _kind(value: Any, sizes: list[int], models: list[list[int]]) -> str:
    """`sizes` are those of its tensors."""
    for model in models if sum(sizes) > 1 else ():
        if sum(sizes) == sum(model) or (len(sizes) > 1 and set(model) <= set(sizes)):
            return WEIGHTS
    if max(sizes, default=0) > 1:
        return DATA
    return NUMBERS if is_one_variable(value) else ""


def read(variables: dict[str, Variable]) -> Callable[[], dict[str, tuple[str, str]]]:
    """What it returns may wait for a device. It gives each one's value as text, and its tensors' digests."""
    pending = {
        name: (variable.kind, TensorDigest(readable(leaf) for _, leaf in leaves(variable.value)))
        if variable.kind
        else ("", _number(variable))
        for name, variable in variables.items()
    }

    def result() -> dict[str, tuple[str, str]]:
        return {
            name: (kind + combined(value.each()), value.each()) if kind else (repr(device.arrived(value)), "")
            for name, (kind, value) in pending.items()
        }

    return result


def _number(variable: Variable) -> Any:
    if type(variable.value) is str:
        # It may be a secret, so even its digest is too short to confirm a guess.
        return f"{zlib.crc32(ascii(variable.value).encode()) & 0xFFFF:04x}"
    value = readable(variable.value)
    if isinstance(value, torch.Tensor):
        return device.number(value, lambda number: number) if device.local(value).numel() else None
    return (
        (value.item() if value.size else None) if variable.tensors and not isinstance(value, str) else value
    )


def _tensors_of(value: Any) -> list[Any] | None:
    """Arrays count too, and the contents of a container do not. None if it is no variable."""
    kind = type(value)
    if kind in (int, float, bool, type(None)):
        return []
    if kind is str:
        # A path differs from run to run.
        return [] if len(value) <= _LONGEST_STRING and "/" not in value else None
    if issubclass(kind, torch.Tensor):
        return None if torch.nn.parameter.is_lazy(value) else [value]
    if kind.__module__ == "numpy" and kind.__name__ != "memmap" and hasattr(value, "dtype"):
        return [value] if value.dtype.kind in "biuf" else None
    return [] if is_one_variable(value) else None


def _tensors_inside(container: Any) -> list[Any] | None:
    """None if it has too much in it, or has itself in it."""
    with contextlib.suppress(RecursionError):
        inside = [leaf for _, leaf in itertools.islice(leaves(container), _MOST_LEAVES)]
        if len(inside) < _MOST_LEAVES:
            return [leaf for leaf in inside if isinstance(leaf, torch.Tensor)]
    return None


def _size(tensor: Any) -> int:
    return int(device.local(tensor).numel() if isinstance(tensor, torch.Tensor) else tensor.size)
