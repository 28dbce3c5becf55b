"""`{secret:NAME}`, which stands for the value of a variable, so that a file need not hold that value."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from trainquake.errors import BadInput
from trainquake.scenario.backend_configs import BACKENDS
from trainquake.scenario.base import field_name
from trainquake.scenario.faults.base import BUILT_IN, Fault
from trainquake.words import listed

#: `${secret:name}` is a shell's or OmegaConf's, and `{secret: true}` is YAML.
REFERENCE = re.compile(r"(?<!\$)\{(?:secret:([^\s{}]*)| *(?i:secret) *: *([A-Z_][A-Z0-9_]*) *)\}")
VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
#: What stands for a secret in logs and reports.
HIDDEN = "[redacted]"
_OF_A_JOB = ("command", "restart_args", "env", "options")
_OF_A_BACKEND = ("env", "flags", "container_flags", "annotations", "options", "python")

#: Takes a key and its value, and returns the new value.
Change = Callable[[str, Any], Any]


def reference(name: str) -> str:
    return f"{{secret:{name}}}"


def fill_in(text: str, values: Mapping[str, str]) -> str:
    return REFERENCE.sub(lambda match: values.get(_name(match), match[0]), text)


def names_in(data: Any) -> list[str]:
    """The variables that plain data refers to."""
    return list(dict.fromkeys(_name(match) for text in _texts(data) for match in REFERENCE.finditer(text)))


def map_texts(data: Any, change: Callable[[str], str]) -> Any:
    """A copy of plain data, with each text changed."""
    if isinstance(data, str):
        return change(data)
    if isinstance(data, list):
        return [map_texts(item, change) for item in data]
    if isinstance(data, dict):
        return {key: map_texts(item, change) for key, item in data.items()}
    return data


def map_free_keys(data: dict[str, Any], change: Change) -> dict[str, Any]:
    """A copy of a scenario's, a profile's or a plan's data, changed at each key that may hold a secret.

    The other keys are left alone, so a password such as "replica" breaks no keyword.
    """
    changed = dict(data)
    for table, keys in {"job": _OF_A_JOB, **dict.fromkeys(BACKENDS, _OF_A_BACKEND)}.items():
        if table in data:
            own = {key: change(key, value) for key, value in data[table].items() if key in keys}
            changed[table] = data[table] | own
    if "faults" in data:
        changed["faults"] = [_map_fault(fault, change) for fault in data["faults"]]
    if "profile" in data:
        changed["profile"] = map_free_keys(data["profile"], change)
    return changed


@dataclass
class SecretsRead:
    """What a plan has taken from the environment."""

    values: dict[str, str] = field(default_factory=dict, repr=False)
    #: Each text that had a reference as it was written, by what it became.
    as_written: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def for_tables(cls, *tables: dict[str, Any]) -> SecretsRead:
        """Raises `BadInput` unless every reference in that data can be filled in."""
        elsewhere = names_in([map_free_keys(table, lambda key, value: None) for table in tables])
        if elsewhere:
            raise BadInput(
                "cannot stand in that key; it can in a command, in env, in options and in a backend's flags",
                reference(elsewhere[0]),
            )
        names = names_in(list(tables))
        for name in names:
            if not VARIABLE.fullmatch(name):
                # It is not shown, since it may be the secret itself.
                raise BadInput(f"takes the name of a variable, as in {reference('HF_TOKEN')}", "{secret:...}")
        # A CI server gives an empty value for a secret that it does not have.
        if missing := [name for name in names if not os.environ.get(name)]:
            raise BadInput(
                f"the job takes a secret from {listed(missing)}, and the environment has no value there;"
                f" set it, as in: export {missing[0]}=..."
            )
        return cls({name: os.environ[name] for name in names})

    def filled(self, table: dict[str, Any]) -> dict[str, Any]:
        return map_free_keys(table, lambda key, value: map_texts(value, self._fill))

    def _fill(self, text: str) -> str:
        filled = fill_in(text, self.values)
        if filled != text:
            self.as_written[filled] = text
        return filled


def _name(match: re.Match[str]) -> str:
    return match[2] or match[1]


def _texts(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, list | dict):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _texts(item)


def _map_fault(fault: dict[str, Any], change: Change) -> dict[str, Any]:
    """A command's words, and the keys of a plug-in's fault."""
    if "mix" in fault:
        return fault | {"mix": [_map_fault(member, change) for member in fault["mix"]]}
    if fault.get("kind") in BUILT_IN.keys() - {"command"}:
        return fault
    ours = (*Fault.model_fields, "duration")
    return {key: value if field_name(key) in ours else change(key, value) for key, value in fault.items()}
