"""Runs a command with no faults until it is known what kind of job that is."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from trainquake.controller.loop import Setup
from trainquake.history import folders
from trainquake.history.timeline import Timeline
from trainquake.runs.making import make_run
from trainquake.runs.running import prepare
from trainquake.scenario.models import Expect, Job, Profile, Scenario, Timeouts

_REPLICAS, _MOST_REPLICAS = 3, 64
#: Whichever comes first ends the run.
_LENGTH = {"steps": 160, "duration": 20}
#: Nothing is known yet of how long the job takes over anything.
_TIMEOUTS = Timeouts(start=600, heartbeat=5, join=60)


class Watched(NamedTuple):
    #: The keys of `Job` that had to be found out.
    job: dict[str, Any]
    run: Timeline
    #: Another of a few steps, with the same seed.
    again: Timeline
    folder: Path


class CannotTrain(Exception):
    def __init__(self, run: Timeline, folder: Path) -> None:
        super().__init__()
        self.run, self.folder = run, folder


def watch(command: list[str], profile: Profile, out: Path, say: Callable[[str], None]) -> Watched:
    def run(name: str, job: dict[str, Any], counts_replicas: bool = False) -> tuple[Timeline, Path]:
        scenario = Scenario(
            name=name, job=Job(command=command, timeouts=_TIMEOUTS, **job), expect=Expect(max_stall=120)
        )
        plan = prepare(scenario, profile, seed=None, time_scale=1, repeat="")
        folder = folders.new_folder(out, name)
        setup = Setup(counts_replicas=counts_replicas, is_a_try=True)
        return make_run(
            plan.model_copy(update={"length_is_a_limit": True}), folder, setup=setup
        ).timeline, folder

    job: dict[str, Any] = {"replicas": _REPLICAS}
    code = "own-launcher" if os.path.basename(command[0]) == "sbatch" else ""
    if not code:
        say(f"starting the command as {_REPLICAS} torchft replicas")
        first, folder = run("start", job | {"steps": 2})
        code = first.records.ending.code if first.records.ending else ""
    if code == "no-torchft":
        say("it trains without torchft; starting it as one plain PyTorch job")
        job = {"stack": "pytorch"}
        first, folder = run("start", job | {"steps": 2})
    elif code == "own-launcher":
        say("it starts its replicas itself; starting it once, to count them")
        job["orchestrator"], counts = "own", not Job(command=command).takes("replicas")
        first, folder = run(
            "start", job | {"steps": 2} | ({"replicas": _MOST_REPLICAS} if counts else {}), counts
        )
        job["replicas"] = max((rank.replica for rank in first.records.ranks), default=0) + 1
    _require_training(first, folder)
    say(f"it trains; watching up to {_LENGTH['steps']} steps or {_LENGTH['duration']} s")
    watched, folder = run("watch", job | _LENGTH)
    _require_training(watched, folder)
    return Watched(job, watched, first, folder)


def _require_training(run: Timeline, folder: Path) -> None:
    ending = run.records.ending
    if run.gaps or run.crashes or ending is None or ending.reason not in ("completed", "job-ended"):
        raise CannotTrain(run, folder)
