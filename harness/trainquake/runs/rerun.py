"""The plan that repeats a stored run, with each fault at the step and phase where it landed."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Any

from trainquake.errors import BadInput
from trainquake.history.timeline import Timeline
from trainquake.runs.making import keys_as_landed, landed_injections
from trainquake.runs.running import prepare
from trainquake.scenario.models import Profile, Scenario
from trainquake.scenario.plan import Plan
from trainquake.scenario.secret_references import HIDDEN


def plan_to_repeat(folder: Path, profile: Profile | None) -> Plan:
    run = Timeline.read(folder)
    old = run.plan
    injections = landed_injections(run)
    # A run that was copied from another machine may not need the folder that it had there.
    needs_folder = old.job.command or old.expect.replay or old.expect.baseline or os.path.isdir(old.folder)
    job = old.job.model_dump() | {"folder": old.folder if needs_folder else None}
    if old.job.steps or old.job.duration:
        steps = [
            1,
            *(commit.step for commit in run.lineage.commits),
            *(injection.fired.step for injection in injections),
        ]
        job |= {"steps": old.job.steps or max(steps), "duration": None}
    profile = profile or old.profile
    flags = profile.backend_config.model_dump()
    if HIDDEN in repr((job["command"], job["options"], flags, [each.given() for each in old.faults])):
        raise BadInput(
            "its command held a secret, which was not stored; run its scenario instead", str(folder)
        )
    faults = keys_as_landed(run, injections)
    if run.records.ending and run.records.ending.reason in ("completed", "job-ended"):
        # Without the faults that missed, a rerun could pass where the run had proved nothing.
        landed = {old.occurrences[injection.fired.occurrence].entry for injection in injections}
        faults += [fault.given() for entry, fault in enumerate(old.faults) if entry not in landed]
    own: dict[str, Any] = {"job": job, "faults": faults, "plugins": old.plugins.files_to_name()}
    scenario = Scenario(name=old.name, description=old.description, seed=old.seed, expect=old.expect, **own)
    plan = prepare(
        scenario, profile, seed=None, time_scale=1, repeat=shlex.join(["trainquake", "rerun", str(folder)])
    )
    # The same draws, so that the same bit flips.
    draws = dict(enumerate(old.occurrences[injection.fired.occurrence].draw for injection in injections))
    drawn = [each.model_copy(update={"draw": draws.get(each.entry, each.draw)}) for each in plan.occurrences]
    # A check that its file no longer declares is then inconclusive, and is not left out without a word.
    checks = {each.name: each for each in (*old.plugins.checks, *plan.plugins.checks)}
    plugins = plan.plugins.model_copy(update={"checks": list(checks.values())})
    return plan.model_copy(update={"occurrences": drawn, "plugins": plugins})
