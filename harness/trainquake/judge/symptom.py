"""The first thing that went wrong in a run, with a name that is the same wherever it has the same cause."""

from __future__ import annotations

import re
from typing import NamedTuple

from trainquake.history.timeline import Timeline
from trainquake.judge.result import Result, causes_first


class Symptom(NamedTuple):
    check: str
    cause: str
    #: Seconds since the run began.
    t: float

    @property
    def name(self) -> str:
        return f"{self.check}: {self.cause}" if self.cause else self.check


def first_symptom(run: Timeline, result: Result) -> Symptom | None:
    """The other failures of a run are mostly this one's effects."""
    for found in causes_first([check for check in result.checks if check.verdict == "fail"]):
        if not found.anomalies:
            return Symptom(found.name, found.cause, run.end)
        first = found.anomalies[0]
        # A crash goes by its line: its message has addresses and ids in it, and one line can fail in several
        # ways.
        cause = found.cause
        if first.kind == "crash":
            cause = (
                f"crash in {first.line}" if first.line else re.sub(r"\d{3,}", "N", first.facts["error"])[:80]
            )
        return Symptom(found.name, cause, min(first.t, run.end))
    return None
