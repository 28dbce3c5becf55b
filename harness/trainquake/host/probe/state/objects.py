"""Remembers every module, optimizer, scheduler and gradient scaler that is built or copied."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import lr_scheduler

SCHEDULERS = (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau)
#: These two do not call their base's constructor.
_COMPOSITE_SCHEDULERS = (lr_scheduler.SequentialLR, lr_scheduler.ChainedScheduler)


def after_each_call(kind: type, method: str, then: Callable[[Any], None]) -> None:
    original = getattr(kind, method)

    # torch.compile can trace `wrapped` only if its closure has nothing but plain functions.
    def report(made: Any) -> None:
        then(made)

    @functools.wraps(original)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if not torch.compiler.is_compiling():
            report(self)
        return result

    setattr(kind, method, wrapped)


def after_each_load(then: Callable[[], None]) -> None:
    """However a checkpoint has been read, it mostly goes through one of these."""
    for kind in (torch.nn.Module, torch.optim.Optimizer):
        after_each_call(kind, "load_state_dict", lambda _: then())


class LiveObjects:
    """It keeps none of them alive."""

    def __init__(self) -> None:
        self._alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._new: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        built = (torch.nn.Module, torch.optim.Optimizer, torch.amp.GradScaler, *SCHEDULERS)
        for kind in (*built, *_COMPOSITE_SCHEDULERS):
            after_each_call(kind, "__init__", self._add)
        after_each_call(torch.nn.Module, "__setstate__", self._add)

    def _add(self, made: Any) -> None:
        self._alive[id(made)] = self._new[id(made)] = made

    def has_news(self) -> bool:
        """Whether something that holds state has been made since the last call, and is still there."""
        if not self._new:
            return False
        new, self._new = self._new, weakref.WeakValueDictionary()
        # A loss module that is built in each step is none.
        return any(not isinstance(each, torch.nn.Module) or holds_tensors(each) for each in _live(new))

    def all_of(self, kind: Any) -> list[Any]:
        return [each for each in _live(self._alive) if isinstance(each, kind)]

    def outermost_modules(self) -> list[Any]:
        """Those that hold tensors, and are no part of another. The largest comes first."""
        modules = self.all_of(torch.nn.Module)
        inner = {id(child) for each in modules for child in children(each).values()}
        sizes = [
            (sum(map(holds_tensors, tree(each).values())), each) for each in modules if id(each) not in inner
        ]
        return [each for size, each in sorted(sizes, key=lambda pair: -pair[0]) if size]


def _live(objects: weakref.WeakValueDictionary[int, Any]) -> list[Any]:
    return [each for reference in objects.valuerefs() if (each := reference()) is not None]


def holds_tensors(module: Any) -> bool:
    return bool(vars(module).get("_parameters") or vars(module).get("_buffers"))


def children(module: Any) -> dict[str, Any]:
    return {name: each for name, each in vars(module).get("_modules", {}).items() if each is not None}


def tree(module: Any) -> dict[str, Any]:
    """It and all its submodules, by the prefix of their tensors' names. No method of the user's is called."""
    found, seen, waiting = {}, set(), [("", module)]
    while waiting:
        prefix, each = waiting.pop()
        if id(each) not in seen:
            seen.add(id(each))
            found[prefix] = each
            for name, child in reversed(children(each).items()):
                # torch's own wrappers are no part of a state dict's names.
                is_wrapped = name.endswith("_wrapped_module") and not holds_tensors(each)
                waiting.append((prefix if is_wrapped else f"{prefix}{name}.", child))
    return found


def unwrapped(module: Any) -> list[Any]:
    """A module, and inwards from it what DDP, FSDP and `torch.compile` have wrapped."""
    # A list of one model may come and go, and must not change that model's names.
    is_list = type(module) is torch.nn.ModuleList
    inner = [each for name, each in children(module).items() if name in ("module", "_orig_mod") or is_list]
    return [module] + (
        unwrapped(inner[0]) if inner and len(children(module)) == 1 and not holds_tensors(module) else []
    )
