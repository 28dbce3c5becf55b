"""Runs a scenario, or its job with stragglers, under given timeouts, and says whether they held."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec

from trainquake import words
from trainquake.history import folders
from trainquake.history.timeline import Timeline
from trainquake.judge.verdict import RunVerdict
from trainquake.runs.run import Run
from trainquake.runs.running import carry_out, prepare
from trainquake.scenario.models import Expect, Job, Profile, Scenario, Schedule
from trainquake.scenario.plan import Plan

#: By name, in seconds.
Settings = dict[str, float]


class Trial(msgspec.Struct, kw_only=True):
    #: "search", or else the column of the result that it counts towards.
    purpose: str
    has_stragglers: bool
    timeouts: Settings
    seed: int
    folder: str
    verdict: RunVerdict
    #: Why the timeouts did not hold, or nothing.
    problem: str
    #: The survivors' longest, in seconds.
    stall: float
    goodput: float


class Trials:
    def __init__(self, scenario: Scenario, profile: Profile, margin: float) -> None:
        self._scenario, self._profile, self._margin = scenario, profile, margin
        self.plan = prepare(scenario, profile, seed=None, time_scale=1, repeat="")

    def run(
        self, purpose: str, timeouts: Settings, has_stragglers: bool, seed: int, out: Path
    ) -> tuple[Trial, Run]:
        folder = folders.new_folder(out, purpose + "-stragglers" * has_stragglers)
        run = carry_out(self._plan(timeouts, has_stragglers, seed), folder, is_a_try=True)
        timeline = run.timeline
        problem = run.summary if run.verdict != "pass" else _evicted(timeline, has_stragglers)
        trial = Trial(
            purpose=purpose,
            has_stragglers=has_stragglers,
            timeouts=timeouts,
            seed=seed,
            folder=f"{out.name}/{folder.name}",
            verdict=run.verdict,
            problem=problem,
            stall=max((each.seconds for each in timeline.stalls), default=0.0),
            goodput=run.goodput.share,
        )
        return trial, run

    def _plan(self, timeouts: Settings, has_stragglers: bool, seed: int) -> Plan:
        job, expect = self._scenario.job.given(), self.plan.expect
        job["timeouts"] = job.get("timeouts", {}) | timeouts
        # Stalls are measured here, and not judged. Timeouts do not bear on the loss.
        room = 2 * sum(timeouts.values()) + self._margin
        budgets: dict[str, Any] = {
            "max_stall": expect.max_stall + room,
            "max_recovery": expect.max_recovery + room,
        }
        budgets["skip"] = [*expect.skip, "loss-parity", "exact-replay"]
        fields = {
            **self._scenario.given(),
            "expect": Expect(**self._scenario.expect.given() | budgets),
        }
        if has_stragglers:
            job = {key: value for key, value in job.items() if key != "duration"} | {"steps": 10}
            late = {"target": f"replica:{self.plan.job.replicas - 1}", "duration": self._margin}
            # Each timeout has to outlast one of these: no heartbeats, no request for a quorum, no collective.
            faults = [
                {"kind": "freeze", "at_step": 3, "phase": "before-quorum", **late},
                {"kind": "gil-hold", "at_step": 6, "phase": "before-quorum", **late},
                {"kind": "collective-hang", "at_step": 9, "phase": "before-allreduce", **late},
            ]
            fields |= {"faults": faults, "schedule": Schedule()}
        scenario = Scenario(**fields | {"job": Job(**job)})
        return prepare(scenario, self._profile, seed=seed, time_scale=1, repeat="", preflight=False)


def _evicted(run: Timeline, has_stragglers: bool) -> str:
    """A healthy replica that a step went on without. A straggler counts as healthy."""
    if has_stragglers and run.lineage.aborted_steps:
        return f"a straggler made the others abort step {run.lineage.aborted_steps[0]}"
    everyone = set(range(run.plan.job.replicas))
    excuses = [] if has_stragglers else run.recoveries
    for commit in (each for each in run.surviving if each.t >= (run.records.clock or 0)):
        if absent := everyone - {each.rank.replica for each in commit.rounds}:
            began = min(each.started.t for each in commit.rounds)
            hit = (each for each in excuses if each.injection.start <= commit.t and began <= each.until)
            # A step that the run's end cut off may lack a rank's report.
            if len(commit.members) < len(everyone) and (
                absent := absent - {each.injection.component for each in hit}
            ):
                return f"step {commit.step} left out {words.replicas(absent)}, which no fault had taken out"
    return ""
