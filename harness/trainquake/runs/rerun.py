"""The plan that repeats a stored run, with each fault at the step and phase where it landed."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Any

from trainquake.controller.secrets import HIDDEN
from trainquake.errors import BadInput
from trainquake.history.model import InjectionRecord
from trainquake.history.timeline import Timeline
from trainquake.host.protocol import is_service
from trainquake.runs.running import prepare
from trainquake.scenario.faults.trigger import DURING_RECOVERY, Trigger
from trainquake.scenario.models import Profile, Scenario
from trainquake.scenario.plan import Plan
from trainquake.scenario.secret_references import reference


def plan_to_repeat(folder: Path, profile: Profile | None) -> Plan:
    run = Timeline.read(folder)
    old = run.plan
    # An occurrence that hit a group of replicas together is one fault.
    injections = list(
        {each.injection.fired.occurrence: each.injection for each in reversed(run.recoveries)}.values()
    )[::-1]
    injections.sort(key=lambda injection: injection.start)
    # A run that was copied from another machine may not need the folder that it had there.
    needs_folder = old.job.command or old.expect.replay or old.expect.baseline or os.path.isdir(old.folder)
    job = old.job.model_dump() | {"folder": old.folder if needs_folder else None}
    job["env"] = _with_secrets(old.job.env)
    if old.job.steps or old.job.duration:
        steps = [
            1,
            *(commit.step for commit in run.lineage.commits),
            *(injection.fired.step for injection in injections),
        ]
        job |= {"steps": old.job.steps or max(steps), "duration": None}
    if profile is None:
        config = old.profile.backend_config.model_copy(
            update={"env": _with_secrets(old.profile.backend_config.env)}
        )
        profile = old.profile.model_copy(update={old.profile.backend: config})
    flags = profile.backend_config.model_dump()
    if HIDDEN in repr((job["command"], job["options"], flags, [each.given() for each in old.faults])):
        raise BadInput(
            "its command held a secret, which was not stored; run its scenario instead", str(folder)
        )
    faults = [
        _pinned(run, injection, injections[index - 1] if index else None)
        for index, injection in enumerate(injections)
    ]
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


def _with_secrets(env: dict[str, str]) -> dict[str, str]:
    """Earlier releases stored no reference in a secret's place."""
    return {name: reference(name) if HIDDEN in value else value for name, value in env.items()}


def _pinned(run: Timeline, injection: InjectionRecord, before: InjectionRecord | None) -> dict[str, Any]:
    fault = injection.fault
    keys = fault.model_dump(exclude=set(Trigger.model_fields))
    phase, step = (
        (fault.firing_phase, injection.fired.step) if fault.firing_phase else _moment(run, injection)
    )
    if not fault.aim.group(run.plan.job.replicas):
        keys["target"] = injection.victim
    # A rerun reaches these when its own recovery does, which may be a step or two sooner.
    if phase in [each.name for each in run.plan.job.terms.recovery_phases] and before is not None:
        return keys | {"phase": phase, "at_step": before.fired.step, "when": DURING_RECOVERY}
    return keys | {"phase": phase, "at_step": step}


def _moment(run: Timeline, injection: InjectionRecord) -> tuple[str, int]:
    """The phase that the victim was heading for."""
    terms = run.plan.job.terms
    first_ranks = run.records.first_ranks.get(
        0 if is_service(injection.component) else injection.component, []
    )
    begun = [round_ for rank in first_ranks for round_ in rank.rounds if round_.started.t <= injection.start]
    if not begun:
        return terms.before_step, injection.fired.step
    round_ = begun[-1]
    if round_.ended and round_.ended.t <= injection.start:
        return terms.before_step, round_.step + round_.committed
    sent = round_.contribution and round_.contribution.t <= injection.start
    return terms.before_commit if sent else terms.before_reduce, round_.step
