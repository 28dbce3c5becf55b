"""A JSON Schema of scenario files, for editors. It knows the usual spellings; the loader takes more."""

from __future__ import annotations

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, NoDefault, models_json_schema

from trainquake.host.plugins.registry import IMPORTED
from trainquake.scenario.base import Model
from trainquake.scenario.faults import Fault
from trainquake.scenario.faults.base import BUILT_IN
from trainquake.scenario.models import Scenario

_REFERENCE = "#/definitions/{model}"


class _ForToml(GenerateJsonSchema):
    """TOML has no null, and its editors have room for one line about a table."""

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        # A bound that follows a validator comes out under pydantic's name for it, as "ge" for "minimum".
        generated = super().generate_inner(schema)
        for bound, keyword in self.ValidationsMapping.numeric.items():
            if bound in generated:
                generated[keyword] = generated.pop(bound)
        return generated

    def nullable_schema(self, schema: Any) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def get_default_value(self, schema: Any) -> Any:
        default = super().get_default_value(schema)
        return NoDefault if default is None else default

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        table = super().model_schema(schema)
        if "description" in table:
            table["description"] = table["description"].splitlines()[0]
        return table


def scenario_schema() -> JsonSchemaValue:
    models: list[type[Model]] = [Scenario, *BUILT_IN.values()]
    _, generated = models_json_schema(
        [(model, "validation") for model in models],
        ref_template=_REFERENCE,
        schema_generator=_ForToml,
    )
    definitions = generated["$defs"]
    scenario = definitions.pop(Scenario.__name__)
    del scenario["properties"]["source"]
    _tell_kinds_apart(definitions)
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **scenario,
        "title": "A trainquake scenario",
        "if": {"required": ["plugins"]},
        "else": _only_built_in_names(),
        "definitions": definitions,
    }


def _tell_kinds_apart(definitions: dict[str, JsonSchemaValue]) -> None:
    """`Fault` checks the keys that all kinds share, and a fault's `kind` picks the model for the others."""
    fault = definitions[Fault.__name__]
    del fault["additionalProperties"], fault["required"]
    fault["allOf"] = []
    for kind, model in BUILT_IN.items():
        definitions[model.__name__]["properties"] |= dict.fromkeys(Fault.model_fields, True)
        # A table with no kind is a mix.
        is_of_kind = {"properties": {"kind": {"const": kind}}, "required": [] if kind == "mix" else ["kind"]}
        fault["allOf"].append({"if": is_of_kind, "then": {"$ref": _REFERENCE.format(model=model.__name__)}})


def _only_built_in_names() -> JsonSchemaValue:
    checks = sorted(name for name, check in IMPORTED.checks.items() if check.is_built_in)
    return {
        "properties": {
            "faults": {"items": {"properties": {"kind": {"enum": list(BUILT_IN)}}}},
            "expect": {"properties": {"skip": {"items": {"enum": checks}}}},
        }
    }
