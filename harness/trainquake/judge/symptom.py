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
        if found.name == "blast-radius":
            crash = next(crash for crash in run.crashes if crash.aimed is None)
            # The line alone: the message has addresses and ids in it, and one line can fail in several ways.
            where = re.match(r"\w+ (in \S+?:\d+)", crash.cause)
            return Symptom(
                found.name,
                f"crash {where[1]}" if where else re.sub(r"\d{3,}", "N", crash.cause)[:80],
                crash.t,
            )
        return Symptom(found.name, found.cause, _when(run, found.figures.get("first_bad_step"), found.cause))
    return None


def _when(run: Timeline, step: int | None, cause: str) -> float:
    times = [commit.t for commit in run.surviving if commit.step == step]
    if cause in ("stall", "livelock"):
        times += [stall.until for stall in run.stalls if stall.seconds > run.plan.expect.max_stall]
    times += [
        commit.t
        for commit in run.lineage.commits
        if not commit.survived and len(commit.committers) == len(commit.members)
    ][-1:]
    times += [
        each.injection.end + run.plan.expect.max_recovery
        for each in run.recoveries
        if each.status in ("late", "never")
    ]
    return min([*times, run.end])
