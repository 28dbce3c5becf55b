"""The `check` and `fault` decorators, and the registries that they fill."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
import sys
import threading
import types
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

DEFAULT_DURATION = 5.0
_Function = TypeVar("_Function", bound=Callable[..., Any])
PACKAGE = os.path.join(os.path.realpath(os.path.join(__file__, "..", "..", "..")), "")


@dataclass(frozen=True, kw_only=True)
class Declaration:
    name: str
    function: Callable[..., Any]
    #: The file in which the decorator was used.
    file: str

    @property
    def is_built_in(self) -> bool:
        return self.file.startswith(PACKAGE)


@dataclass(frozen=True, kw_only=True)
class Check(Declaration):
    """A built-in one takes the whole `Timeline` and returns a `Finding`. A user's takes a `History`."""

    #: Its place in the reports, and in a diagnosis, which starts with causes and goes on to their effects.
    order: int = 100
    diagnosis_order: int = 100
    #: The training stack that it belongs to, if it is not for all.
    stack: str = ""
    #: The part that `expect.skip` cannot leave out. It returns a failure, or None.
    never_skipped: Callable[..., Any] | None = None


@dataclass(frozen=True, kw_only=True)
class FaultKind(Declaration):
    where: Literal["host", "rank"]
    fatal: bool
    blocks: bool
    #: The default of `duration`, or None for a fault that is over at once.
    duration: float | None
    #: What a host must offer: see `backends/abilities.py`.
    needs: str = ""
    #: Whether it acts on the traffic between hosts.
    network: bool = False
    #: Whether the function keeps its own time, and reports for itself. See `injection.apply`.
    manual: bool = False
    #: Gets the parsed keys that the scenario set, and returns defaults for others. It may raise `BadKey`.
    check_keys: Callable[[dict[str, Any]], dict[str, Any]] | None = None

    def __call__(self, **keys: Any) -> dict[str, Any]:
        """An entry of `faults`, for `chaos.run` or `Scenario`."""
        return {"kind": self.name, **keys}

    @functools.cached_property
    def parameters(self) -> list[inspect.Parameter]:
        """The function's own keys: all its parameters after the injection."""
        return list(inspect.signature(self.function).parameters.values())[1:]


@dataclass
class Registry:
    checks: dict[str, Check] = field(default_factory=dict)
    faults: dict[str, FaultKind] = field(default_factory=dict)


#: What has been declared by modules that were imported. `load` gives a file a registry of its own.
IMPORTED = Registry()
_loading: dict[str, Registry] = {}
_lock = threading.RLock()


def check(name: str, **traits: Any) -> Callable[[_Function], _Function]:
    """Declare a check, as in `@trainquake.check("ema-is-stable")`.

    The function is called with the run's `History`. It fails by an `assert`, and may return a sentence that
    says what it saw. It may raise `Inconclusive` or `NotApplicable`. Any other exception is inconclusive.

    Args:
        name: Its name in reports and in `expect.skip`, in lower case with hyphens.
        traits: For the built-in checks only.
    """
    file = _caller(name, "check")

    def register(function: _Function) -> _Function:
        _require_one_argument(function, f"the check {name}", "history")
        declared = Check(name=name, function=function, file=file, **traits)
        _add(_loading.get(file, IMPORTED).checks, declared, "check")
        return function

    return register


def fault(
    name: str,
    *,
    where: Literal["host", "rank"] = "host",
    fatal: bool = False,
    blocks: bool = True,
    **traits: Any,
) -> Callable[[Callable[..., Any]], FaultKind]:
    """Declare a kind of fault, as in `@trainquake.fault("fill-page-cache")`.

    The function is called with an `Injection`. Its other parameters are the fault's keys in a scenario. It
    returns a sentence as its proof. A fault that lasts yields its proof instead, and what follows the `yield`
    undoes it when its `duration` is over. Calling the decorated name gives an entry of `faults`.

    Args:
        name: Its `kind` in scenarios, in lower case with hyphens.
        where: "host" runs it in the agent of the victim's host, and "rank" on the trainer's own thread.
        fatal: Whether the victim is certain to die, so that only a restart can recover it.
        blocks: Whether the victim cannot train at all while the fault lasts. False if it is only slowed.
        traits: For the built-in faults only.
    """
    file = _caller(name, "fault")
    if where not in ("host", "rank"):
        raise ValueError(f'the fault {name} has where={where!r}; use "host" or "rank"')

    def register(function: Callable[..., Any]) -> FaultKind:
        _require_one_argument(function, f"the fault {name}", "injection", has_keys=True)
        lasts = inspect.isgeneratorfunction(inspect.unwrap(function))
        if lasts and getattr(function, "__code__", None) is contextlib.contextmanager(function).__code__:
            raise TypeError(f"the fault {name} needs only its yield; remove @contextmanager")
        more: dict[str, Any] = {"duration": DEFAULT_DURATION if lasts else None, **traits}
        kind = FaultKind(
            name=name, function=function, file=file, where=where, fatal=fatal, blocks=blocks, **more
        )
        _add(_loading.get(file, IMPORTED).faults, kind, "fault")
        return kind

    return register


def load(path: str) -> tuple[Registry, types.ModuleType]:
    """Run a plug-in's file, once for each version of its text, and return what it has declared."""
    with open(path, "rb") as file, _lock:
        return _load(os.path.realpath(path), file.read())


@functools.cache
def _load(path: str, source: bytes) -> tuple[Registry, types.ModuleType]:
    module = types.ModuleType(f"trainquake_plugin_{zlib.crc32(os.fsencode(path) + source):08x}")
    # Dataclasses and pickle look a module up by its name.
    module.__file__, sys.modules[module.__name__] = path, module
    _loading[path] = registry = Registry()
    try:
        exec(compile(source, path, "exec", dont_inherit=True, optimize=0), vars(module))
    finally:
        del _loading[path]
    return registry, module


def _caller(name: object, what: str) -> str:
    """The file that uses the decorator."""
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name):
        raise ValueError(
            f'a {what} needs a name in lower case with hyphens, as in @trainquake.{what}("my-{what}"),'
            f" and not {name!r}"
        )
    caller = sys._getframe(2)
    return os.path.realpath(caller.f_globals.get("__file__") or caller.f_code.co_filename)


def _require_one_argument(
    function: Callable[..., Any], what: str, argument: str, has_keys: bool = False
) -> None:
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{what} cannot be async")
    defaults = [each.default is not each.empty for each in inspect.signature(function).parameters.values()]
    if not defaults or defaults[0] or not (has_keys or all(defaults[1:])):
        raise TypeError(f"{what} is called with one argument, the {argument}; make that its first parameter")


def _add(known: dict[str, Any], declared: Declaration, what: str) -> None:
    if (other := known.get(declared.name)) is not None:
        # pytest may import a file twice.
        lines = (getattr(each.function, "__code__", None) for each in (other, declared))
        if other.file != declared.file or len({code and code.co_firstlineno for code in lines}) > 1:
            raise ValueError(name_taken(what, other))
    known[declared.name] = declared


def name_taken(what: str, other: Declaration) -> str:
    owner = "trainquake" if other.is_built_in else other.file
    return f"{owner} has a {what} named {other.name} already; choose another name"
