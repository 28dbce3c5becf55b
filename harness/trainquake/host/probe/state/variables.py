"""Searches the trainer's variables, so that each part of its state gets the name that its author gave it."""

from __future__ import annotations

import collections
import inspect
import os
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

_DEEPEST = 4
_MOST_IN_A_FRAME = 5000
#: A longer list is data.
_LONGEST = 2000
_LIBRARIES = ("torch.", "torchft.", "trainquake.host.probe", "logging", "runpy", "threading", "contextlib")
_PLAIN = (str, bytes, int, float, bool, type(None))
_STANDARD = os.path.dirname(os.__file__)


class VariablePath(NamedTuple):
    #: A module's globals, or the code of the function whose local it starts from.
    scope: dict[str, Any] | CodeType
    keys: tuple[Any, ...]

    @property
    def name(self) -> str:
        return ".".join(map(str, self.keys)).removeprefix("self.")[:100]

    def follow(self, thread: int) -> Any:
        """What is there now, or None."""
        found: Any = self.scope
        if isinstance(found, CodeType):
            found = next((_locals(each) for each in _frames(thread) if each.f_code is found), None)
        try:
            for key in self.keys:
                found = (
                    found[key] if issubclass(type(found), dict | list | tuple) else _attributes(found)[key]
                )
        except (LookupError, TypeError):
            return None
        return found


def reachable(thread: int) -> Iterator[tuple[VariablePath, Any]]:
    """Each object once, by its shortest path from the outermost frame that reaches it."""
    # By keeping them alive, no two get the same id.
    seen: dict[int, Any] = {}
    for frame in _frames(thread):
        if str(frame.f_globals.get("__name__")).startswith(_LIBRARIES):
            continue
        scopes: list[tuple[Any, dict[str, Any]]] = [(frame.f_globals, frame.f_globals)]
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            scopes.insert(0, (frame.f_code, _locals(frame)))
        waiting = collections.deque(
            (VariablePath(scope, (name,)), value) for scope, names in scopes for name, value in _inside(names)
        )
        left = _MOST_IN_A_FRAME
        while waiting:
            path, value = waiting.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                yield path, value
                if len(path.keys) < _DEEPEST and left > 0:
                    more = [
                        (VariablePath(path.scope, (*path.keys, key)), each) for key, each in _inside(value)
                    ]
                    left -= len(more)
                    waiting += more


def _frames(thread: int) -> list[FrameType]:
    frames, frame = [], sys._current_frames().get(thread)
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _locals(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    # What a closure uses, such as the job's `state_dict` function, has the better name.
    found = {name: snapshot[name] for name in frame.f_code.co_cellvars if name in snapshot} | dict(snapshot)
    # Before Python 3.13 the frame keeps this copy, which would keep deleted tensors alive.
    if type(snapshot) is dict and frame.f_trace is None:
        for name in frame.f_code.co_varnames:
            snapshot.pop(name, None)
    return found


def _inside(value: Any) -> list[tuple[Any, Any]]:
    kind = type(value)
    entries: Iterable[tuple[Any, Any]]
    if issubclass(kind, dict):
        entries = list(dict.items(value)) if dict.__len__(value) <= _LONGEST else ()
    elif kind in (list, tuple):
        entries = enumerate(value[:]) if len(value) <= _LONGEST else ()
    else:
        entries = _attributes(value).items()
    return [
        (key, each)
        for key, each in entries
        if type(key) in (str, int)
        and not str(key).startswith("__")
        and type(each) not in _PLAIN
        and not issubclass(type(each), torch.Tensor | type)
    ]


def _attributes(value: Any) -> dict[str, Any]:
    """Without running any of its code, such as a property or a lazy import."""
    kind = type(value)
    if kind is FunctionType:
        return {}
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}
    if issubclass(kind, ModuleType):
        file = str(found.get("__file__", _STANDARD))
        return {} if file.startswith(_STANDARD) or "-packages/" in file or "/trainquake/" in file else found
    if issubclass(kind, torch.optim.Optimizer):
        found.pop("param_groups", None)
        found.pop("state", None)
    if issubclass(kind, torch.nn.Module) or str(kind.__module__).startswith(_LIBRARIES):
        return {name: each for name, each in found.items() if not name.startswith("_")}
    return found
