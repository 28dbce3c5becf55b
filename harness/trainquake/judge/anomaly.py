"""Something that went wrong in a run, as data. `wording.py` makes sentences of these."""

from __future__ import annotations

from typing import Any

import msgspec


class Anomaly(msgspec.Struct, omit_defaults=True):
    #: A few words that are the same wherever it goes wrong in the same way.
    kind: str
    #: When it happened, in seconds since the run began, and the first step that it spoilt.
    t: float = 0.0
    step: int = 0
    #: The replicas or ranks that it happened to.
    who: str = ""
    #: The variable, part of the state or file, and what sort of state that is, as in `events.Part`.
    part: str = ""
    part_kind: str = ""
    #: How it came about, if that is known: a key of `wording.CAUSES`.
    cause: str = ""
    #: In the user's code.
    line: str = ""
    #: What else its sentence needs.
    facts: dict[str, Any] = {}
