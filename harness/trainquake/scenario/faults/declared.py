"""Makes the model of a fault's keys from the signature of the function that applies it."""

from __future__ import annotations

import functools
import inspect
import operator
import re
import shlex
import types
import typing
from typing import Annotated, Any, Literal

from pydantic import Field, PydanticUserError, create_model, model_validator

from trainquake.errors import BadInput
from trainquake.host.plugins import keys
from trainquake.host.plugins.registry import FaultKind
from trainquake.scenario.faults.base import AnyLength, Fault, FaultLength, describe_keys
from trainquake.scenario.faults.network import NetworkFault, parse_bits_per_second, parse_side
from trainquake.scenario.values import Duration, Interval, Share, Text, Whole, one_of, parsed_by

#: What parses a key of each annotation, in the forms in which people write it.
_PARSERS: dict[object, object] = {
    int: Whole,
    str: Text,
    keys.Seconds: Duration,
    keys.PositiveSeconds: Interval,
    keys.Share: Share,
    keys.BitsPerSecond: Annotated[float, parsed_by(parse_bits_per_second)],
    keys.Side: Annotated[str, parsed_by(parse_side, str | list[str])],
    keys.CommandLine: Annotated[
        list[Text],
        parsed_by(lambda value: shlex.split(value) if isinstance(value, str) else value, str | list[Text]),
    ],
}
KEY_NAME = r"^[a-z][a-z0-9]*(_[a-z0-9]+)*$"
_PLAIN = (float, bool, list, dict, Any, type(None))


@functools.cache
def model_of(kind: FaultKind) -> type[Fault]:
    try:
        fields = {each.name: _field(kind, each) for each in kind.parameters}
    except (NameError, TypeError, PydanticUserError) as error:
        raise BadInput(f"the fault {kind.name}: {error}", kind.file) from None
    return build(kind, fields)


def build(kind: FaultKind, fields: dict[str, Any]) -> type[Fault]:
    """`fields` has the annotation and the default of each of the kind's own keys."""

    def check_keys(fault: Fault) -> Fault:
        assert kind.check_keys is not None
        given = {name: getattr(fault, name) for name in fault.model_fields_set}
        try:
            vars(fault).update(kind.check_keys(given) | given)
        except keys.BadKey as error:
            raise BadInput(error.problem, error.key) from None
        return fault

    if kind.duration is not None:
        fields = {"duration": (FaultLength if kind.duration else AnyLength, kind.duration), **fields}
    # The public class of `exception` cannot be named after it.
    name = "RaiseException" if kind.name == "exception" else kind.name.title().replace("-", "")
    validators: dict[str, Any] = (
        {"_keys": model_validator(mode="after")(check_keys)} if kind.check_keys else {}
    )
    model = create_model(
        name,
        __base__=NetworkFault if kind.network else Fault,
        __doc__=kind.function.__doc__ or "A plug-in's fault.",
        __module__="trainquake",
        __validators__=validators,
        kind=(str, kind.name),
        **fields,
    )
    model.fatal, model.blocks, model.needs, model.in_rank = (
        kind.fatal,
        kind.blocks,
        kind.needs,
        kind.where == "rank",
    )
    model.on_host = kind.network or (kind.where == "host" and not kind.manual)
    model.plugin = "" if kind.is_built_in else kind.file
    describe_keys(model)
    return model


def _field(kind: FaultKind, parameter: inspect.Parameter) -> tuple[object, object]:
    name, default = parameter.name, parameter.default
    if name in (*Fault.model_fields, "duration", "mix", "weight") or hasattr(Fault, name):
        hint = "; read injection.duration" * (name == "duration")
        raise TypeError(f"its parameter {name} has the name of a key that trainquake uses{hint}")
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY) or not re.match(
        KEY_NAME, name
    ):
        raise TypeError(f"its parameter {parameter} cannot be a key; give each a plain name in lower case")
    annotation = parameter.annotation
    if annotation is parameter.empty:
        annotation = {int: int | float, float: float, bool: bool, str: str}.get(type(default), Any)
    elif isinstance(annotation, str):
        # One by one: the injection's own annotation may be of no use here.
        annotation = eval(annotation, inspect.unwrap(kind.function).__globals__)
    return _parser(annotation, name), ... if default is parameter.empty else default


def _parser(annotation: Any, name: str) -> Any:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation in _PARSERS or annotation in _PLAIN:
        return _PARSERS.get(annotation, annotation)
    if origin is Literal:
        return (
            Annotated[str, one_of(arguments, name)]
            if all(type(each) is str for each in arguments)
            else annotation
        )
    if origin is Annotated and isinstance(bounds := arguments[1], keys.Bounds):
        return Annotated[_parser(arguments[0], name), Field(**bounds._asdict())]
    if origin in (typing.Union, types.UnionType):
        return functools.reduce(operator.or_, (_parser(each, name) for each in arguments))
    if origin in (list, dict):
        return origin[tuple(_parser(each, name) for each in arguments)]
    raise TypeError(
        f"its parameter {name} is annotated with {annotation}, which cannot be sent to a host;"
        " use int, float, bool, str, trainquake.Seconds, a Literal, or a list or dict of those"
    )
