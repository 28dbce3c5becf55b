"""The format of the InfiniteHBD trace: a JSON list of events, timed in days."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from trainquake.errors import BadInput
from trainquake.scenario.traces.outages import Change, Outage, paired
from trainquake.scenario.values import brief

_EVENTS = {"fault_start": False, "fault_end": True}
_BETWEEN = re.compile(r"[\s,]*")


def read(text: str, unit: float | None) -> list[Outage]:
    try:
        is_list = isinstance(json.loads(text), list)
    except json.JSONDecodeError as error:
        raise BadInput(f"is not valid JSON: {error.msg}", f"line {error.lineno}") from None
    except (RecursionError, ValueError):
        is_list = False
    if not is_list:
        raise BadInput("must be a list of events, each with node_id, event_time and event_type")
    changes = []
    for offset, event in _entries(text):
        try:
            changes.append(_change(event, unit or 86400.0))
        except ValueError as error:
            raise BadInput(str(error), f"line {text.count(chr(10), 0, offset) + 1}") from None
    return paired(changes, replaced=False)


def _entries(text: str) -> Iterator[tuple[int, Any]]:
    offset, decode = text.index("[") + 1, json.JSONDecoder().raw_decode
    while (gap := _BETWEEN.match(text, offset)) and text[gap.end()] != "]":
        entry, offset = decode(text, gap.end())
        yield gap.end(), entry


def _change(event: Any, unit: float) -> Change:
    for key in ("node_id", "event_time", "event_type"):
        if not isinstance(event, dict) or event.get(key) in (None, ""):
            raise ValueError(f"this event has no {key}")
    try:
        time = float(str(event["event_time"])) * unit
    except ValueError:
        time = -1
    if not 0 <= time < 1e11:
        raise ValueError(f"event_time is {brief(event['event_time'])}; it must be days since the start")
    if (kind := str(event["event_type"]).strip().lower()) not in _EVENTS:
        raise ValueError(f"event_type is {brief(event['event_type'])}; it must be fault_start or fault_end")
    return Change(time, str(event["node_id"]), _EVENTS[kind])
