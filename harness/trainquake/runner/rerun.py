"""The plan that repeats a stored run, with each fault at the step and phase where it landed."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Any

from trainquake.errors import BadInput
from trainquake.history.subjects import Hit
from trainquake.history.timeline import Timeline
from trainquake.runner.run import prepare
from trainquake.runner.secrets import HIDDEN
from trainquake.scenario.faults.trigger import Trigger
from trainquake.scenario.models import Profile, Scenario
from trainquake.scenario.plan import Plan

#: A rerun reaches these when its own recovery does, which may be a step or two sooner.
_RECOVERY_PHASES = ("reconfigure", "sending-checkpoint", "receiving-checkpoint")


def plan_to_repeat(folder: Path, profile: Profile | None) -> Plan:
    run = Timeline.read(folder)
    old = run.plan
    # An occurrence that hit a group of replicas together is one fault.
    hits = list({each.hit.fired.occurrence: each.hit for each in reversed(run.recoveries)}.values())[::-1]
    hits.sort(key=lambda hit: hit.start)
    # A run that was copied from another machine may not need the folder that it had there.
    needs_folder = old.job.command or old.expect.replay or old.expect.baseline or os.path.isdir(old.folder)
    job = old.job.model_dump() | {"folder": old.folder if needs_folder else None}
    job["env"] = _with_secrets(old.job.env)
    if old.job.steps or old.job.duration:
        steps = [1, *(commit.step for commit in run.lineage.commits), *(hit.fired.step for hit in hits)]
        job |= {"steps": old.job.steps or max(steps), "duration": None}
    if profile is None:
        place = old.profile.place.model_copy(update={"env": _with_secrets(old.profile.place.env)})
        profile = old.profile.model_copy(update={old.profile.backend: place})
    if HIDDEN in repr((job["command"], job["options"])):
        raise BadInput(
            "its command held a secret, which was not stored; run its scenario instead", str(folder)
        )
    faults = [_pinned(run, hit, hits[index - 1] if index else None) for index, hit in enumerate(hits)]
    if run.records.ending and run.records.ending.reason in ("completed", "job-ended"):
        # Without the faults that missed, a rerun could pass where the run had proved nothing.
        landed = {old.occurrences[hit.fired.occurrence].entry for hit in hits}
        faults += [fault.given() for entry, fault in enumerate(old.faults) if entry not in landed]
    own: dict[str, Any] = {"job": job, "faults": faults}
    scenario = Scenario(name=old.name, description=old.description, seed=old.seed, expect=old.expect, **own)
    plan = prepare(
        scenario, profile, seed=None, time_scale=1, repeat=shlex.join(["trainquake", "rerun", str(folder)])
    )
    # The same draws, so that the same bit flips.
    draws = dict(enumerate(old.occurrences[hit.fired.occurrence].draw for hit in hits))
    drawn = [each.model_copy(update={"draw": draws.get(each.entry, each.draw)}) for each in plan.occurrences]
    return plan.model_copy(update={"occurrences": drawn})


def _with_secrets(env: dict[str, str]) -> dict[str, str]:
    for name in (name for name, value in env.items() if HIDDEN in value and name not in os.environ):
        raise BadInput(f"the run had a secret in {name}, which was not stored; set it in the environment")
    return {name: os.environ[name] if HIDDEN in value else value for name, value in env.items()}


def _pinned(run: Timeline, hit: Hit, before: Hit | None) -> dict[str, Any]:
    fault = hit.fault
    keys = fault.model_dump(exclude=set(Trigger.model_fields))
    phase, step = (fault.firing_phase, hit.fired.step) if fault.firing_phase else _moment(run, hit)
    if not fault.aim.group(run.plan.job.replicas):
        keys["target"] = hit.victim
    if phase in _RECOVERY_PHASES and before is not None:
        return keys | {"phase": phase, "at_step": before.fired.step, "when": "trouble"}
    return keys | {"phase": phase, "at_step": step}


def _moment(run: Timeline, hit: Hit) -> tuple[str, int]:
    """The phase that the victim was heading for."""
    leaders = run.records.leaders.get(max(hit.replica, 0), [])
    begun = [attempt for rank in leaders for attempt in rank.rounds if attempt.quorum.t <= hit.start]
    if not begun:
        return "before-quorum", hit.fired.step
    attempt = begun[-1]
    if attempt.vote and attempt.vote.t <= hit.start:
        return "before-quorum", attempt.step + attempt.committed
    sent = attempt.contribution and attempt.contribution.t <= hit.start
    return "before-commit" if sent else "before-allreduce", attempt.step
