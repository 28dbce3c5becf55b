"""Reads records of real failures: InfiniteHBD's JSON, Bamboo's CSV, or a user's own table."""

from __future__ import annotations

import re
from pathlib import Path

from trainquake.errors import BadInput
from trainquake.scenario.files import UNICODE, read_text
from trainquake.scenario.traces import infinitehbd, table
from trainquake.scenario.traces.outages import Outage

__all__ = ["Outage", "read_trace"]

MAX_BYTES = 20_000_000


def read_trace(path: Path, unit: float | None = None, dates: str | None = None) -> list[Outage]:
    """Every outage, in order. `unit` is the seconds in a bare number; `dates` settles 01/02/2026."""
    # Spreadsheets on Windows write cp1252.
    text = read_text(path, MAX_BYTES, (*UNICODE, "cp1252"))
    if re.match(r"\s*(\[\s*[{\]]|\{)", text):
        outages = infinitehbd.read(text, unit)
    else:
        outages = table.read(text, unit, dates)
    if not outages:
        raise BadInput("has no faults in it")
    return sorted(outages, key=lambda outage: outage.start)
