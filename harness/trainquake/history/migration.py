"""Reads the runs of earlier formats as those of the present one.

Format 3 lacks variables, gradients, the views of samples and reference runs. Its events are read as they are.
Format 2 named steps by torchft's quorum and vote, and the lighthouse as replica -1. Format 1 is the same,
and has no layouts, saves, resumes or batches.
"""

from __future__ import annotations

from typing import Any

import msgspec

from trainquake.history.events import BY_TAG, Event

_TYPES = {"quorum": "step-started", "vote": "step-ended", "awaiting-quorum": "waiting-for-peers"}
_FIELDS = {
    "incarnation": "attempt",
    "hit": "injection",
    "quorum_id": "group_id",
    "donor": "peer",
    "rates": "learning_rates",
}
#: These need evidence that came with format 4. An earlier run keeps the verdicts that it has stored.
KEPT_CHECKS = ("replica-agreement", "peer-heal", "resume-parity", "data-accounting")


def from_format_2(line: bytes) -> Event:
    """Raises ValueError if the line is damaged."""
    data = _renamed(msgspec.json.decode(line, type=dict[str, Any]))
    tag = str(data.pop("type", None))
    if (kind := BY_TAG.get(_TYPES.get(tag, tag))) is None:
        raise ValueError(f"there is no event {tag}")
    if "component" in kind.__struct_fields__ and "replica" in data:
        data["component"] = "lighthouse" if data["replica"] == -1 else data["replica"]
    if isinstance(data.get("state"), dict):
        data["state"] = _renamed(data["state"])
    if data.get("gone"):
        data["code"] = "gone"
    return msgspec.convert(data, kind)


def _renamed(data: dict[str, Any]) -> dict[str, Any]:
    return {_FIELDS.get(name, name): value for name, value in data.items()}
