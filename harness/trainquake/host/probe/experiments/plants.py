"""Makes some of a rank's state wrong on purpose, to see whether the job's outcome depends on it."""

from __future__ import annotations

import dis
import functools
import math
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from trainquake.host.probe.experiments.tracing import Tracer, trace
from trainquake.host.probe.state.inventory import Inventory
from trainquake.host.probe.state.paths import VariablePath, frames_of
from trainquake.host.probe.state.variables import Variable
from trainquake.host.probe.tensors.device import local
from trainquake.host.protocol import part_name


def plant(inventory: Inventory, changes: dict[str, float | None]) -> None:
    """See `Plant`."""
    variables, thread = inventory.variables()[0], inventory.thread
    parts = {part_name(part.owner, part.kind, part.group): part for part in inventory.parts()}
    for name, change in changes.items():
        if name in parts and parts[name].kind == "scheduler":
            parts[name].restore({"last_epoch": 0})
        elif name in parts:
            _change_tensors([value for _, value in parts[name].read()], change)
        elif (variable := variables.get(name)) is None:
            continue
        elif variable.kind or isinstance(variable.value, torch.Tensor):
            _change_tensors(variable.tensors, change)
        elif type(variable.value) is str:
            variable.path.assign(thread, inventory.first_strings[name])
        elif change is None or variable.value is None:
            variable.path.assign(thread, not variable.value)
        else:
            add = functools.partial(_add, variable.path, thread, change)
            add()
            _after_each_turn(variable.path, thread, add)


def poison(inventory: Inventory, names: list[str]) -> list[str]:
    """Puts NaN into those variables, and returns the names of those that can hold one."""
    variables = inventory.variables()[0]
    for variable in (variables[name] for name in names if name in variables):
        if type(variable.value) is float:
            variable.path.assign(inventory.thread, math.nan)
        for index in _places_of_floats(variable.value):
            variable.value[index] = math.nan
        _change_tensors([own for own in variable.tensors if _is_of_floats(own)], math.nan)
    return poisoned(inventory, names)


def poisoned(inventory: Inventory, names: list[str]) -> list[str]:
    variables = inventory.variables()[0]

    def has_nan(variable: Variable) -> bool:
        values = [variable.value] if type(variable.value) is float else variable.tensors
        values = [*values, *(variable.value[index] for index in _places_of_floats(variable.value))]
        return any(bool(torch.as_tensor(own).isnan().any()) for own in values)

    return [name for name in names if name in variables and has_nan(variables[name])]


def _places_of_floats(value: Any) -> list[int]:
    return (
        [at for at, each in enumerate(value) if type(each) is float] if type(value) in (list, deque) else []
    )


def _is_of_floats(tensor: Any) -> bool:
    return bool(
        tensor.is_floating_point()
        if isinstance(tensor, torch.Tensor)
        else tensor.dtype.kind == "f" and tensor.ndim
    )


def _add(path: VariablePath, thread: int, change: float) -> None:
    value = path.follow(thread)
    path.assign(thread, value + (round(change) if type(value) is int else change))


def _change_tensors(tensors: list[Any], change: float | None) -> None:
    for tensor in tensors:
        if hasattr(tensor, "shape"):
            own = local(tensor).data if isinstance(tensor, torch.Tensor) else tensor
            own[...] = own / 2 if change is None else own + change


def _after_each_turn(path: VariablePath, thread: int, then: Callable[[], None]) -> None:
    """A `for` loop would put its own variable right again at its next turn."""
    frames = (frame for frame in frames_of(thread) if frame.f_code.co_filename == path.file)
    for frame in (frame for frame in frames if frame.f_code.co_name == (path.function or "<module>")):
        if len(path.keys) == 1 and (bodies := _bodies_of_loops(frame, path.keys[0])):
            trace([frame], functools.partial(_tracer, bodies, then))


def _tracer(bodies: set[int], then: Callable[[], None], traced: FrameType) -> Tracer:
    earlier = traced.f_trace

    def on_line(frame: FrameType, event: str, argument: Any) -> None:
        if earlier:
            earlier(frame, event, argument)
        if event == "line" and frame.f_lasti in bodies:
            then()

    return on_line


def _bodies_of_loops(frame: FrameType, name: str) -> set[int]:
    """Where the body begins of each `for` loop that sets that variable."""
    starts, found, is_target = [offset for offset, _ in dis.findlinestarts(frame.f_code)], set(), False
    for instruction in dis.get_instructions(frame.f_code):
        operation = instruction.opname
        is_target = operation == "FOR_ITER" or (
            is_target and operation.startswith(("STORE", "UNPACK", "EXT"))
        )
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        if is_target and name in names:
            found.add(min((start for start in starts if start > instruction.offset), default=-1))
    return found
