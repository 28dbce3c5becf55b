"""Walks all that the trainer can reach, and gives each thing the name that its author gave it.

None of the trainer's code is run, such as a property or a lazy import.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import inspect
import os
import sys
from collections.abc import Iterable, Iterator
from types import CellType, FrameType, FunctionType, GeneratorType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import torch

from trainquake.host.probe.state.objects import SCHEDULERS

_DEEPEST = 5
_MOST_IN_A_FRAME = 5000
#: A longer list is data.
LONGEST = 2000
_MOST_NAMED = 64
_LIBRARIES = ("torch.", "torchft.", "trainquake.host.probe", "logging", "runpy", "threading", "contextlib")
_OWN_FRAMES = ("trainquake.host.adapters", "trainquake.host.warm", "trainquake.host.agent")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
#: The standard library's other classes hold nothing of a trainer's.
_NAMESPACES = ("SimpleNamespace", "Namespace")
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module())) | {"_compiled_call_impl"}
_SEQUENCES = (list, tuple, collections.deque)


class VariablePath(NamedTuple):
    """The same in every process of a job."""

    file: str
    #: The function whose local it starts from. Empty for a global.
    function: str
    keys: tuple[Any, ...]

    @property
    def name(self) -> str:
        return ".".join(map(str, self.keys)).removeprefix("self.")[:100]

    def follow(self, thread: int) -> Any:
        """What is there now, or None."""
        return _entry(self._holder(thread), self.keys[-1])

    def assign(self, thread: int, value: Any) -> None:
        """Does nothing if what would hold it is not there, or cannot be changed."""
        holder, key = self._holder(thread), self.keys[-1]
        if isinstance(holder, GeneratorType):
            holder = holder.gi_frame
        with contextlib.suppress(AttributeError, LookupError, TypeError):
            if isinstance(holder, FrameType):
                _assign_local(holder, key, value)
            elif isinstance(holder, FunctionType):
                _cells(holder)[key].cell_contents = value
            elif isinstance(holder, torch.nn.Module) and key == "training":
                holder.train(value)
            elif isinstance(holder, (dict, *_SEQUENCES)):
                holder[key] = value  # type: ignore[index]
            else:
                object.__setattr__(holder, key, value)

    def _holder(self, thread: int) -> Any:
        frames = (frame for frame in frames_of(thread) if frame.f_code.co_filename == self.file)
        frame = next((frame for frame in frames if self.function in ("", frame.f_code.co_name)), None)
        holder: Any = frame if self.function or frame is None else frame.f_globals
        for key in self.keys[:-1]:
            holder = _entry(holder, key)
        return holder


class Walk:
    """Outer frames come first, and in each the shorter paths."""

    def __init__(self, thread: int) -> None:
        self._thread = thread
        #: The names of what was too deep, too long or too much to look into.
        self.left_out: list[str] = []

    def __iter__(self) -> Iterator[tuple[VariablePath, Any]]:
        # By keeping them alive, no two get the same id.
        seen: dict[int, Any] = {}
        for frame in frames_of(self._thread):
            if str(frame.f_globals.get("__name__")).startswith(_LIBRARIES + _OWN_FRAMES):
                continue
            code, scopes = frame.f_code, list[tuple[str, Any]]()
            if code.co_flags & inspect.CO_OPTIMIZED:
                scopes.append((code.co_name, frame))
            if id(frame.f_globals) not in seen:
                seen[id(frame.f_globals)] = frame.f_globals
                scopes.append(("", frame.f_globals))
            roots = (
                (VariablePath(code.co_filename, function, (name,)), value, 1)
                for function, scope in scopes
                for name, value in _inside(scope)
                # A function that was defined here shares this frame's own variables.
                if not (
                    type(value) is FunctionType and value.__closure__ and value.__code__ in code.co_consts
                )
            )
            yield from self._from(collections.deque(roots), seen)

    def _from(
        self, waiting: collections.deque[tuple[VariablePath, Any, int]], seen: dict[int, Any]
    ) -> Iterator[tuple[VariablePath, Any]]:
        room, submodules = _MOST_IN_A_FRAME, set[int]()
        while waiting:
            path, value, depth = waiting.popleft()
            kind = type(value)
            if kind in (int, float, bool, str, type(None)) or issubclass(kind, torch.Tensor):
                yield path, value
                continue
            # A loaded checkpoint shares containers with the trainer, and must not take their names.
            if id(value) in seen and not (
                issubclass(kind, (dict, *_SEQUENCES)) and "__name__" not in _keys(value)
            ):
                continue
            seen[id(value)] = value
            yield path, value
            # An optimizer's group has its weights there, or in a state dict their numbers.
            is_known = path.keys[-3::2] == ("param_groups", "params")
            entries = [] if is_known or is_one_variable(value) else _inside(value)
            if entries and (depth >= _DEEPEST or len(entries) > LONGEST or room <= 0):
                self.left_out.append(path.name)
                continue
            room -= len(entries)
            for key, inner in entries:
                if key == "training" and issubclass(kind, torch.nn.Module) and id(value) in submodules:
                    continue
                is_submodule = issubclass(kind, torch.nn.Module) and issubclass(type(inner), torch.nn.Module)
                if is_submodule:
                    submodules.add(id(inner))
                waiting.append((path._replace(keys=(*path.keys, key)), inner, depth + (not is_submodule)))


def is_one_variable(value: Any) -> bool:
    """Whether it is a container that is read as a whole: one of tensors, or a long one of plain data."""
    if not issubclass(type(value), (dict, *_SEQUENCES)):
        return False
    is_a_dict = isinstance(value, dict)
    kinds = set(map(type, dict.values(value) if is_a_dict else value))
    if all(issubclass(kind, torch.Tensor) for kind in kinds):
        return True
    if not is_a_dict and kinds <= {int, float, bool}:
        return len(value) > 8 or isinstance(value, tuple)
    # Entry by entry, a vocabulary or a list of documents would crowd out all other variables.
    return _MOST_NAMED < len(value) <= LONGEST and kinds <= {int, float, bool, str, dict, *_SEQUENCES}


def frames_of(thread: int) -> list[FrameType]:
    """The outermost comes first."""
    frames, frame = [], sys._current_frames().get(thread)
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def is_users(file: str) -> bool:
    return not (
        file.startswith((_STANDARD_LIBRARY, "<frozen")) or "-packages/" in file or "/trainquake/host/" in file
    )


def _keys(value: Any) -> Iterable[Any]:
    return dict.keys(value) if isinstance(value, dict) else ()


def _entry(holder: Any, key: Any) -> Any:
    if isinstance(holder, dict):
        return dict.get(holder, key)
    if isinstance(holder, _SEQUENCES) and isinstance(key, int):
        return holder[key] if key < len(holder) else None
    return _attributes(holder).get(key)


def _inside(value: Any) -> list[tuple[Any, Any]]:
    entries: Iterable[tuple[Any, Any]]
    if issubclass(type(value), dict):
        entries = list(dict.items(value))
    elif issubclass(type(value), _SEQUENCES):
        # A longer one is left out, so there is no need to see more of it.
        entries = zip(range(LONGEST + 1), value, strict=False)
    else:
        entries = _attributes(value).items()
    return [
        (key, inner)
        for key, inner in entries
        if (type(key) is int or (type(key) is str and not key.startswith("__")))
        and not issubclass(type(inner), bytes | type)
    ]


def _attributes(value: Any) -> dict[str, Any]:
    kind = type(value)
    if kind is FrameType:
        return _locals(value)
    if kind is GeneratorType:
        return _locals(value.gi_frame) if value.gi_frame and is_users(value.gi_code.co_filename) else {}
    if kind is FunctionType:
        return _closure(value) if is_users(value.__code__.co_filename) else {}
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        found = {}
    if issubclass(kind, ModuleType):
        return found if is_users(str(found.get("__file__") or _STANDARD_LIBRARY)) else {}
    module = str(kind.__module__)
    if module.partition(".")[0] in sys.stdlib_module_names and kind.__name__ not in _NAMESPACES:
        return {}
    found = _defaults(kind) | found | _slots(value)
    if issubclass(kind, torch.optim.Optimizer):
        for name in ("state", "defaults"):
            found.pop(name, None)
    if issubclass(kind, SCHEDULERS):
        # Its numbers are a part.
        found = {name: inner for name, inner in found.items() if type(inner) not in (int, float, bool)}
    is_librarys = module.startswith(_LIBRARIES)
    if issubclass(kind, torch.nn.Module):
        # torch's own layers have only their settings there.
        own = {"training"} | (set() if is_librarys else found.keys() - _OF_EVERY_MODULE)
        modules = found.get("_modules")
        return {name: found[name] for name in found if name in own} | (
            modules if isinstance(modules, dict) else {}
        )
    return {name: inner for name, inner in found.items() if not (is_librarys and name.startswith("_"))}


def _defaults(kind: type) -> dict[str, Any]:
    """A class of the user's may give an attribute its first value."""
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        if is_users(str(getattr(sys.modules.get(base.__module__), "__file__", None) or _STANDARD_LIBRARY)):
            found |= {name: own for name, own in vars(base).items() if type(own) in (int, float, bool, str)}
    return found


def _slots(value: Any) -> dict[str, Any]:
    found = {}
    for kind in (kind for kind in type(value).__mro__ if "__slots__" in vars(kind)):
        for name, slot in vars(kind).items():
            if type(slot) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return found


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _closure(function: FunctionType) -> dict[str, Any]:
    found = dict(vars(function))
    for name, cell in _cells(function).items():
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def _locals(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    # What a closure uses, such as the job's `state_dict` function, has the better name.
    found = {name: snapshot[name] for name in frame.f_code.co_cellvars if name in snapshot} | dict(snapshot)
    # Before Python 3.13 the frame keeps this copy, which would keep deleted tensors alive.
    if type(snapshot) is dict and frame.f_trace is None:
        for name in frame.f_code.co_varnames:
            snapshot.pop(name, None)
    return found


def _assign_local(frame: FrameType, name: str, value: Any) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
