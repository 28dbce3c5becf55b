"""Which kinds of fault there are: the built-in ones, and those of the plug-ins in use."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

from trainquake.errors import BadInput
from trainquake.host import injectors  # noqa: F401 (it registers the built-in kinds)
from trainquake.host.plugins.registry import IMPORTED
from trainquake.scenario.base import field_name
from trainquake.scenario.faults.base import BUILT_IN, Fault
from trainquake.scenario.faults.declared import model_of
from trainquake.scenario.values import choose

BUILT_IN.update({name: model_of(kind) for name, kind in IMPORTED.faults.items() if kind.is_built_in})


class Kinds(Mapping[str, type[Fault]]):
    def __init__(self) -> None:
        self._extra = contextvars.ContextVar[Mapping[str, type[Fault]]]("kinds")

    def add(self, model: type[Fault]) -> None:
        BUILT_IN[model.model_fields["kind"].default] = model

    @contextlib.contextmanager
    def including(self, extra: Mapping[str, type[Fault]]) -> Iterator[None]:
        """While one scenario or plan is parsed, its own plug-ins' kinds count too."""
        token = self._extra.set(extra)
        try:
            yield
        finally:
            self._extra.reset(token)

    def __getitem__(self, name: str) -> type[Fault]:
        return BUILT_IN.get(name) or self._extra.get({}).get(name) or model_of(IMPORTED.faults[name])

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*BUILT_IN, *IMPORTED.faults, *self._extra.get({})]))

    def __len__(self) -> int:
        return sum(1 for _ in self)


KINDS = Kinds()


def kind_of(table: dict[str, Any]) -> type[Fault]:
    names = {field_name(key): value for key, value in table.items()}
    if "kind" not in names and "mix" not in names:
        raise BadInput(f"is missing; use one of: {', '.join(KINDS)}", "kind")
    try:
        return KINDS[choose(names.get("kind", "mix"), KINDS, "kind")]
    except ValueError as error:
        raise BadInput(str(error), "kind") from None


def parse_fault(value: object) -> Fault:
    if isinstance(value, Fault):
        return value
    if not isinstance(value, dict):
        raise ValueError("must be a fault: a [[faults]] table, or an object such as Kill(...)")
    return kind_of(value)(**{key: each for key, each in value.items() if field_name(key) != "kind"})


AnyFault = Annotated[SerializeAsAny[Fault], BeforeValidator(parse_fault)]
