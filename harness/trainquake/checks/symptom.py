"""The first thing that went wrong in a run, with a name that is the same wherever it has the same cause."""

from __future__ import annotations

import re
from typing import NamedTuple

from trainquake.checks.result import Result, in_telling_order
from trainquake.history.timeline import Timeline

#: A check's summary has one of these phrases for each way in which it fails.
_WAYS = {
    "livelock": "livelock",
    "weights are NaN": "weights not finite",
    "never committed": "never committed",
    "committed nothing after": "left behind",
    "left waiting": "left waiting",
    "forked": "forked lineage",
    "began again": "began again",
    "went back": "went back",
    "progress was lost": "lost progress",
    "no replica was left": "no replica left",
    "was committed with": "too few replicas",
    "is alive, but": "left behind",
    "stalled": "stall",
    "learning rate": "learning rate",
    "stepped its optimizer": "update after a refusal",
    "without healing": "no heal",
    "restarted from": "no heal",
    "never started up": "no restart",
    "never joined": "never rejoined",
    "never finished healing": "never healed",
}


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
    for found in in_telling_order([check for check in result.checks if check.verdict == "fail"]):
        if found.name == "blast-radius":
            death = next(death for death in run.deaths if death.aimed is None)
            # The line alone: the message has addresses and ids in it, and one line can fail in several ways.
            where = re.match(r"\w+ (in \S+?:\d+)", death.cause)
            return Symptom(
                found.name,
                f"crash {where[1]}" if where else re.sub(r"\d{3,}", "N", death.cause)[:80],
                death.t,
            )
        cause = next((name for phrase, name in _WAYS.items() if phrase in found.summary), "")
        return Symptom(found.name, cause, _when(run, found.figures.get("first_bad_step"), cause))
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
        each.hit.end + run.plan.expect.max_recovery
        for each in run.recoveries
        if each.status in ("late", "never")
    ]
    return min([*times, run.end])
