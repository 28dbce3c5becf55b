"""Runs a function as soon as a module has been imported."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: Python still counts these as being imported while `_Finder` calls back.
_executed: set[str] = set()


def after(name: str, then: Callable[[], None]) -> None:
    spec: Any = getattr(sys.modules.get(name), "__spec__", None)
    if name not in sys.modules:
        sys.meta_path.insert(0, _Finder(name, then))
    elif getattr(spec, "_initializing", False) and name not in _executed:
        # As when it is the first to import torch, whose hooks ask for it.
        spec.__class__ = _Unfinished
        vars(spec).setdefault("waiting", []).append(lambda: after(name, then))
    else:
        then()


class _Unfinished(ModuleSpec):
    """Notices the end of its module's import."""

    def __setattr__(self, key: str, value: object) -> None:
        super().__setattr__(key, value)
        if key == "_initializing" and not value:
            for callback in vars(self).pop("waiting", ()):
                callback()


class _Finder:
    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name = name
        self._then = then
        self._busy = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._busy:
            return None
        self._busy = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._busy = False
        # Libraries also look a package up without importing it, so this finder stays until it has run.
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _executed.add(name)
                    self._then()

            loader.exec_module = exec_module
        return spec
