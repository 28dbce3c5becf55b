"""Finds a scenario's plug-ins, and describes them as data, so that a stored run opens without them."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal

from pydantic import Field

from trainquake.errors import BadInput
from trainquake.host.plugins import registry
from trainquake.host.plugins.injection import describe_error
from trainquake.host.plugins.registry import IMPORTED, Check, Declaration, FaultKind, Registry
from trainquake.scenario.base import Model
from trainquake.scenario.faults.base import BUILT_IN, Fault
from trainquake.scenario.faults.declared import KEY_NAME, build, model_of

ENTRY_POINTS = "trainquake.plugins"


class PluginCheck(Model):
    name: str
    file: str


class PluginFault(Model):
    name: str
    file: str
    where: Literal["host", "rank"]
    fatal: bool
    blocks: bool
    duration: float | None
    keys: list[Annotated[str, Field(pattern=KEY_NAME)]]

    @classmethod
    def of(cls, fault: Fault) -> PluginFault:
        settings = fault.settings()
        return cls(
            name=fault.kind,
            file=fault.plugin,
            where="rank" if fault.in_rank else "host",
            fatal=fault.fatal,
            blocks=fault.blocks,
            duration=registry.DEFAULT_DURATION if "duration" in settings else None,
            keys=[key for key in settings if key != "duration"],
        )

    def model(self) -> type[Fault]:
        """One that takes the stored keys as they are."""
        kind = FaultKind(function=lambda: None, **self.model_dump(exclude={"keys"}))
        return build(kind, dict.fromkeys(self.keys, (Any, None)))


class Plugins(Model):
    """Those that a plan uses."""

    checks: list[PluginCheck] = Field(default_factory=list)
    faults: list[PluginFault] = Field(default_factory=list)

    @property
    def files(self) -> list[str]:
        return list(
            dict.fromkeys([*(each.file for each in self.checks), *(each.file for each in self.faults)])
        )

    def files_to_name(self) -> list[str]:
        """Those that a scenario has to name in `plugins`, since no installed package provides them."""
        installed = declared([])
        known = {each.file for each in (*installed.checks.values(), *installed.faults.values())}
        return [file for file in self.files if file not in known]


def declared(files: Iterable[Path]) -> Registry:
    """All checks and faults that are not built in: those of these files, and those that were imported."""
    _import_entry_points()
    loaded = [load_file(path) for path in files]
    found = Registry()
    for each in (IMPORTED, *loaded):
        _merge(found.checks, each.checks, "check")
        _merge(found.faults, each.faults, "fault")
    for kind in found.faults.values():
        if kind.name in BUILT_IN and not kind.is_built_in:
            raise BadInput(
                f"trainquake has a fault named {kind.name} already; choose another name", kind.file
            )
    return Registry(
        checks={name: each for name, each in found.checks.items() if not each.is_built_in},
        faults={name: each for name, each in found.faults.items() if not each.is_built_in},
    )


def models_of(found: Registry) -> dict[str, type[Fault]]:
    return {name: model_of(kind) for name, kind in found.faults.items()}


def check_named(wanted: PluginCheck) -> Check | None:
    """For a run that is being made, and never for one that is only opened: it may run the file."""
    imported = IMPORTED.checks.get(wanted.name)
    if imported is not None and imported.file == wanted.file:
        return imported
    return load_file(Path(wanted.file)).checks.get(wanted.name)


def load_file(path: Path) -> Registry:
    if not path.is_file():
        raise BadInput(f"there is no file {path}; paths are relative to the scenario", "plugins")
    sys.path.append(folder := str(path.parent))
    try:
        found, module = registry.load(str(path))
    except (Exception, SystemExit) as error:
        raise BadInput(f"{path} cannot be imported: {describe_error(error)}", "plugins") from None
    finally:
        sys.path.remove(folder)
    if not (found.checks or found.faults):
        _require_declarations(module, str(path))
    return found


def _require_declarations(module: ModuleType, what: str) -> None:
    """It may import them from a library or from its own package. If it has none, nothing would be checked."""
    file, names = os.path.realpath(module.__file__ or ""), set(map(id, vars(module).values()))
    own = file.removesuffix("__init__.py")
    for each in (*IMPORTED.checks.values(), *IMPORTED.faults.values()):
        if not each.is_built_in and (each.file.startswith(own) or names & {id(each), id(each.function)}):
            return
    fix = 'put @trainquake.check("a-name") or @trainquake.fault("a-name") above a function'
    raise BadInput(f"{what} declares no check and no fault; {fix}", "plugins")


def _merge(known: dict[str, Any], more: dict[str, Any], what: str) -> None:
    for name, each in more.items():
        other: Declaration | None = known.get(name)
        if other is not None and other.file != each.file:
            raise BadInput(registry.name_taken(what, other), os.path.relpath(each.file))
        known[name] = each


@functools.cache
def _import_entry_points() -> None:
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except (Exception, SystemExit) as error:
            problem = f"the installed plug-in {entry.name} ({entry.value}) cannot be imported"
            raise BadInput(f"{problem}: {describe_error(error)}") from None
        _require_declarations(
            sys.modules[entry.module], f"the installed plug-in {entry.name} ({entry.value})"
        )
