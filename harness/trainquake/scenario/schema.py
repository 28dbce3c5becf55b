"""A JSON Schema of scenario files, for editors. It knows the usual spellings; the loader takes more."""

from __future__ import annotations

import typing
from typing import Annotated, Any

from pydantic import BaseModel

from trainquake.host.plugins.registry import IMPORTED
from trainquake.scenario.faults import Fault
from trainquake.scenario.faults.base import BUILT_IN
from trainquake.scenario.models import Scenario

Schema = dict[str, Any]

_PLAIN: dict[object, Schema] = {
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    # Durations, rates and shares are numbers once they are read.
    float: {"type": ["number", "string"]},
    str: {"type": "string"},
}
#: Keys that take more forms than their type says.
_LOOSE = (
    "command",
    "env",
    "mix",
    "target",
    "cut_from",
    "skip",
    "duration",
    "loss_tolerance",
    "plugins",
    "run",
    "undo",
)


def scenario_schema() -> Schema:
    schema = _table(Scenario)
    del schema["properties"]["source"]
    shared = _table(Fault)["properties"] | {"kind": {"enum": list(BUILT_IN)}}
    by_kind = []
    for kind, model in BUILT_IN.items():
        own: Schema = {
            key: {} if key in shared else each for key, each in _table(model)["properties"].items()
        }
        condition = {"properties": {"kind": {"const": kind}}, "required": ["kind"] * (kind != "mix")}
        summary = (model.__doc__ or "").splitlines()[0]
        by_kind.append(
            {
                "if": condition,
                "then": {"description": summary, "properties": own, "additionalProperties": False},
            }
        )
    schema["properties"]["faults"]["items"] = {"type": "object", "properties": shared, "allOf": by_kind}
    # With plug-ins there are other kinds and checks.
    kinds = {"items": {"properties": {"kind": shared["kind"]}}}
    checks = {
        "properties": {
            "skip": {
                "items": {"enum": sorted(name for name, each in IMPORTED.checks.items() if each.is_built_in)}
            }
        }
    }
    schema |= {"if": {"required": ["plugins"]}, "else": {"properties": {"faults": kinds, "expect": checks}}}
    shared["kind"] = {"type": "string"}
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A trainquake scenario", **schema}


def _table(model: type[BaseModel]) -> Schema:
    properties = {}
    for name, field in model.model_fields.items():
        properties[name] = found = _of(field.annotation, field.metadata)
        if name in _LOOSE:
            found.pop("type", None)
        if isinstance(field.default, str | int | float):
            found["default"] = field.default
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _of(annotation: Any, metadata: list[Any]) -> Schema:
    origin, arguments = (
        typing.get_origin(annotation),
        [each for each in typing.get_args(annotation) if each is not type(None)],
    )
    for each in metadata:
        if choices := getattr(getattr(each, "func", None), "keywords", {}).get("choices"):
            return {"enum": list(choices)}
    if origin is Annotated:
        return _of(arguments[0], arguments[1:])
    if origin is list:
        return {"type": "array", "items": {} if arguments[0] is Any else _of(arguments[0], [])}
    if origin is dict:
        return {"type": "object"}
    if origin is not None:
        return _of(arguments[0], [])
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return _table(annotation)
    return dict(_PLAIN.get(annotation, {}))
