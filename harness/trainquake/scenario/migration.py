"""Brings a stored scenario or plan up to date as it is read. No other module knows the former spellings."""

from __future__ import annotations

from typing import Any

from trainquake.scenario.base import field_name
from trainquake.scenario.secret_references import HIDDEN, reference
from trainquake.scenario.values import slug

#: For each key of a fault, the values that were renamed. They are matched without case or separators.
_RENAMED = {
    "when": {"calm": "after-recovery", "trouble": "during-recovery"},
    "phase": {"sendingcheckpoint": "sending-to-peer", "receivingcheckpoint": "receiving-from-peer"},
}


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """A copy with the present spellings. Anything malformed is left for the models to refuse."""
    return {key: _faults(value) if field_name(key) == "faults" else value for key, value in stored.items()}


def migrated_plan(stored: dict[str, Any]) -> dict[str, Any]:
    """Earlier releases only hid a secret variable, and stored no reference in its place."""
    plan = migrated(stored)
    profile = plan.get("profile")
    for table in (plan.get("job"), *(profile.values() if isinstance(profile, dict) else ())):
        if isinstance(table, dict) and isinstance(env := table.get("env"), dict):
            table["env"] = {name: reference(name) if HIDDEN in str(own) else own for name, own in env.items()}
    return plan


def _faults(tables: object) -> object:
    if not isinstance(tables, list):
        return tables
    return [_fault(table) if isinstance(table, dict) else table for table in tables]


def _fault(table: dict[str, Any]) -> dict[str, Any]:
    fault = dict(table)
    for key, value in table.items():
        name = field_name(key)
        if name == "mix":
            fault[key] = _faults(value)
        elif name in _RENAMED and isinstance(value, str):
            fault[key] = _RENAMED[name].get(slug(value).replace("-", ""), value)
    return fault
