"""Values as people type them: durations, counts, shares and names."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, GetCoreSchemaHandler, GetJsonSchemaHandler

from trainquake.errors import BadInput
from trainquake.words import suggestion

LONGEST = 400 * 86400.0

UNITS = {
    spelling: size
    for size, spellings in {
        1e-6: "us µs",
        1e-3: "ms msec millis millisecond milliseconds",
        1.0: "s sec secs second seconds",
        60.0: "m min mins minute minutes",
        3600.0: "h hr hrs hour hours",
        86400.0: "d day days",
    }.items()
    for spelling in spellings.split()
}
_PART = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-zµ]+)")


def parse_duration(value: object) -> float:
    """Seconds, from a number of seconds, a timedelta or text such as "1m30s"."""
    total: float | None = None
    if isinstance(value, timedelta):
        total = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        total = float(min(value, 2 * LONGEST))
    elif isinstance(value, str) and len(value) < 100:
        total = _parse_text(value.strip().lower())
    if total is None or math.isnan(total):
        raise ValueError(f'{brief(value)} is not a duration; write seconds, or "500ms", "3m" or "1m30s"')
    if not 0 <= total <= LONGEST:
        raise ValueError(f"{brief(value)} is out of range; a duration is from 0 to 400 days")
    return total


def _parse_text(text: str) -> float | None:
    sign = -1 if text.startswith("-") else 1
    text = text.removeprefix("-")
    if re.fullmatch(r"\d+\.?\d*|\.\d+", text):
        return sign * float(text)
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or any(unit not in UNITS for _, unit in parts):
        return None
    return sign * sum(float(number) * UNITS[unit] for number, unit in parts)


def positive(value: float) -> float:
    if value <= 0:
        raise ValueError("must be longer than 0")
    return value


def _unit(value: object) -> float:
    if isinstance(value, float):
        return positive(value)
    return UNITS[choose(value, UNITS, "unit")]


def _text(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | os.PathLike):
        return str(value)
    if isinstance(value, str) and "\0" in value:
        raise ValueError("contains a NUL character; remove it")
    return value


def parse_share(value: object) -> float:
    """A fraction, from 0.02 or "2%"."""
    try:
        if isinstance(value, bool) or not isinstance(value, int | float | str):
            raise ValueError
        text = str(value).strip()
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise ValueError(f'{brief(value)} is not a share; write 0.02 or "2%"') from None
    if not 0 < share <= 1:
        raise ValueError(f'{brief(value)} is out of range; a share is above 0 and at most 1: 0.02 or "2%"')
    return share


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    return value


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def slug(text: str) -> str:
    """One spelling for `collective_abort`, `CollectiveAbort` and `Collective Abort`."""
    return re.sub(r"[\s_-]+", "-", text.strip()).lower()


def choose(value: object, choices: Iterable[str], what: str) -> str:
    """The choice that `value` spells, whatever its case and separators."""
    known = {slug(choice).replace("-", ""): choice for choice in choices}
    name = slug(value) if isinstance(value, str) else ""
    if name.replace("-", "") in known:
        return known[name.replace("-", "")]
    raise ValueError(f"unknown {what} {brief(value)}; {suggestion(name, known.values())}")


class _OneOf:
    """Annotates a string that has to be one of the choices, which may be a registry that is still growing."""

    def __init__(self, choices: Iterable[str], what: str) -> None:
        self._choices, self._what = choices, what

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        validator = BeforeValidator(functools.partial(choose, choices=self._choices, what=self._what))
        return validator.__get_pydantic_core_schema__(source, handler)

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {"enum": list(self._choices)}


def one_of(choices: Iterable[str], what: str) -> Any:
    return _OneOf(choices, what)


def parsed_by(parse: Callable[[Any], object], written_as: object = float | str) -> Any:
    """Annotates a value with its parser, and with the types that the JSON Schema allows it in a file."""
    return BeforeValidator(parse, json_schema_input_type=written_as)


Duration = Annotated[float, parsed_by(parse_duration)]
Interval = Annotated[Duration, AfterValidator(positive)]
Unit = Annotated[float, parsed_by(_unit)]
Text = Annotated[str, parsed_by(_text, str | float | bool)]
Share = Annotated[float, parsed_by(parse_share)]
Whole = Annotated[int, BeforeValidator(_not_bool)]
Count = Annotated[Whole, Field(ge=1)]


def _process_group(value: object) -> str:
    # torch calls RCCL nccl too.
    return choose(value, ("gloo", "nccl", "rccl"), "process group").replace("rccl", "nccl")


ProcessGroup = Annotated[str, BeforeValidator(_process_group)]


def parse_budget(value: object, option: str = "--budget") -> float:
    try:
        return positive(parse_duration(value))
    except ValueError as error:
        raise BadInput(str(error), option) from None
