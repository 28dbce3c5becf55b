"""The base of every model that users fill in: it turns mistakes into messages with a fix."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from trainquake.errors import BadInput
from trainquake.scenario.values import brief, slug
from trainquake.words import suggestion

_EXPECTED = {
    "dict_type": "a table",
    "model_type": "a table",
    "list_type": "a list",
    "string_type": "text in quotes",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
}


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def __init__(self, /, **given: Any) -> None:
        # pytest would print the arguments, and with them a job's secrets.
        __tracebackhide__ = True
        fields: dict[str, Any] = {}
        problems = []
        for key, value in given.items():
            name = field_name(key)
            if name not in type(self).model_fields:
                problems.append((key[:100], self._unknown(name)))
            elif name in fields:
                problems.append((key, f"is given twice; keep only {name!r}"))
            else:
                fields[name] = value
        if problems:
            raise BadInput(problems=problems)
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise BadInput(problems=_problems(error)) from None

    @classmethod
    def _unknown(cls, name: str) -> str:
        return f"unknown key; {suggestion(name, cls.model_fields)}"

    def given(self) -> dict[str, Any]:
        """Only what the user set, as plain data."""
        return self.model_dump(exclude_unset=True)

    def over(self, defaults: Self) -> Self:
        """A copy in which `defaults` fills in whatever the user left out."""
        return type(self)(**merged(defaults.given(), self.given()))


def field_name(key: str) -> str:
    return slug(key).replace("-", "_")


def merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    result = dict(under)
    for key, value in over.items():
        both_tables = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both_tables else value
    return result


def _problems(error: ValidationError) -> Iterator[tuple[str, str]]:
    for item in error.errors():
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in item["loc"])
        cause = item.get("ctx", {}).get("error")
        if isinstance(cause, BadInput):
            for key, text in cause.problems:
                yield f"{path}.{key}".strip("."), text
            continue
        # These may hold secrets.
        found = (
            "" if {"env", "command", "restart_args"} & set(item["loc"]) else f", not {brief(item['input'])}"
        )
        if cause is not None:
            text = str(cause)
        elif item["type"] == "missing":
            text = "is missing; add it"
        elif item["type"] in _EXPECTED:
            text = f"must be {_EXPECTED[item['type']]}{found}"
        else:
            text = f"{item['msg'].replace('Input should', 'must')}{found}"
        yield path.strip("."), text
