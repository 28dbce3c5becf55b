"""Fits a scenario that was written for any workload to the command that its profile has."""

from __future__ import annotations

import os
from pathlib import Path

from trainquake.errors import BadInput, Unsupported
from trainquake.scenario.models import Job, Profile, Scenario
from trainquake.words import counted


def fitted(scenario: Scenario, profile: Profile) -> tuple[Scenario, Path]:
    """Also returns the folder that the job runs in. Raises `Unsupported` if it asks for another job."""
    own, theirs = scenario.job, profile.job
    if theirs.command is None or own.command is not None or own.workload is not None:
        return scenario, scenario.folder
    keys = own.given()
    # How often a command syncs is its own matter.
    keys.pop("sync_every", None)
    if own.sync and theirs.sync and own.sync != theirs.sync:
        raise Unsupported(f"is {own.sync}, and the profile's command trains with {theirs.sync}", "job.sync")
    if own.options:
        raise Unsupported("is for built-in workloads, and the profile has a command", "job.options")
    if own.ranks_per_replica and theirs.ranks_per_replica not in (None, own.ranks_per_replica):
        has = f"the profile's command has {theirs.ranks_per_replica}"
        raise Unsupported(f"is {own.ranks_per_replica}, and {has}", "job.ranks_per_replica")
    if theirs.is_launcher:
        _refuse_another_layout(own, theirs)
        keys["min_replicas"] = theirs.min_replicas
    folder = _folder(scenario, profile)
    # These stay relative to the scenario.
    paths = {
        name: os.path.join(scenario.folder, os.path.expanduser(path))
        for name in ("baseline", "replay")
        if (path := getattr(scenario.expect, name)) and folder != scenario.folder
    }
    return scenario.model_copy(
        update={"job": Job(**keys), "expect": scenario.expect.model_copy(update=paths)}
    ), folder


def _refuse_another_layout(own: Job, theirs: Job) -> None:
    if (
        "replicas" in own.model_fields_set
        and own.replicas != theirs.replicas
        and not theirs.takes("replicas")
    ):
        starts = f"the profile's launcher starts {counted(theirs.replicas, 'replica')}"
        raise Unsupported(f"is {own.replicas}, and {starts}", "job.replicas")
    if own.min_replicas == own.replicas > (theirs.min_replicas or 1):
        raise Unsupported(
            "needs all replicas, and the launcher's lighthouse goes on with fewer", "job.min_replicas"
        )
    if "orchestrator" in own.model_fields_set and own.orchestrator != "own":
        raise Unsupported(
            "cannot be chosen, since the profile's launcher makes the restarts", "job.orchestrator"
        )


def _folder(scenario: Scenario, profile: Profile) -> Path:
    home, job = profile._folder or Path.cwd(), profile.job
    if scenario.job.folder:
        return scenario.folder
    if job.folder:
        if not (folder := home / os.path.expanduser(job.folder)).is_dir():
            raise BadInput(f"there is no folder {folder}", "the profile's job.folder")
        return folder
    # Without that key a command runs beside the scenario, unless its script is beside the profile alone.
    words = job.command or ()
    beside = [
        any(os.path.isfile(each / word) for word in words if not os.path.isabs(word))
        for each in (scenario.folder, home)
    ]
    return home if beside == [False, True] else scenario.folder
