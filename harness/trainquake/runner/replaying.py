"""Has a run replayed, and stores what `exact-replay` judges."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import msgspec

from trainquake.backends import warm
from trainquake.backends.local import warm_parent
from trainquake.checks.exact_replay import why_not_replayed
from trainquake.errors import BadInput
from trainquake.history import store
from trainquake.history.store import Replay
from trainquake.history.timeline import Timeline
from trainquake.replay.script import Incomplete, Script, rounds_of
from trainquake.runner.secrets import Redactor
from trainquake.scenario.plan import Plan
from trainquake.wire import Connection
from trainquake.words import seconds
from trainquake.workloads import workload_named

_MODULE = "trainquake.replay.process"
#: A replay's time limit is this, and three times what all the ranks had.
_TIME_TO_START = 300.0


def vet(plan: Plan) -> None:
    if plan.expect.replay and not os.path.isfile(path := _function(plan).rpartition(":")[0]):
        raise BadInput(f"there is no {path}; paths are relative to the scenario", "expect.replay")


def replay(plan: Plan, run: Timeline, folder: Path) -> Replay | None:
    if why_not_replayed(plan) or not run.surviving:
        return None
    found = Replay(unfit=_unfit(plan, run))
    if not found.unfit:
        try:
            argument = plan.seed if plan.expect.replay else plan.workload_settings
            script = Script(_function(plan), argument, run.sync, rounds_of(run, folder))
            ranks = len({(each.replica, each.joined.rank) for each in run.records.ranks})
            found = _carry_out(plan, script, _TIME_TO_START + 3 * run.end * ranks)
        except Incomplete as error:
            found.problem = str(error)
    store.write_json(folder / store.REPLAY, found)
    return found


def _function(plan: Plan) -> str:
    if plan.expect.replay:
        return os.path.join(plan.folder, plan.expect.replay)
    return workload_named(plan.job.workload or "").replayable


def _unfit(plan: Plan, run: Timeline) -> str:
    digests = [each.digest for commit in run.surviving[:5] for each in commit.rounds if each.digest]
    if digests and not any(each.sketch for each in digests):
        return "the model has more than 2 million weights, or no optimizer to read them from"
    here = {"torch": version("torch").partition("+")[0]}
    if not plan.expect.replay and not plan.job.options.get("text"):
        # tiny-llama's own text comes with Python.
        here["python"] = "{}.{}.{}".format(*sys.version_info)
    for host in run.records.hosts:
        for name, own in here.items():
            if (theirs := host.versions.get(name, own).partition("+")[0]) != own:
                return f"the hosts have {name} {theirs}, and a replay would run on the controller's {own}"
    return ""


def _carry_out(plan: Plan, script: Script, limit: float) -> Replay:
    with tempfile.TemporaryDirectory() as folder:
        told, answer, log = (Path(folder, name) for name in ("script", "gaps", "log"))
        told.write_bytes(msgspec.json.encode(script))
        try:
            _run([sys.executable, "-m", _MODULE, str(told), str(answer)], plan, log, limit)
        except (subprocess.TimeoutExpired, TimeoutError):
            return Replay(problem=f"the replay did not finish in {seconds(limit)}")
        if not answer.exists():
            said = (log.read_text(errors="replace").strip().splitlines() or ["it was killed"])[-1]
            return Replay(problem=Redactor(plan.variables).text(f"the replay failed: {said}"))
        gaps = msgspec.json.decode(answer.read_bytes(), type=dict[int, tuple[str, float]])
    return Replay(
        gaps=gaps, anchors=[each.step for each in script.rounds if each.weights and each.step in gaps]
    )


def _run(argv: list[str], plan: Plan, log: Path, limit: float) -> None:
    env = {**os.environ, **warm.IMPORT_ENV, **(plan.variables if plan.profile.backend == "local" else {})}
    with log.open("wb") as output:
        if plan.expect.replay or (parent := warm_parent(plan)) is None:
            subprocess.run(
                argv,
                env=env,
                cwd=plan.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=limit,
            )
            return
        # Importing torch would take longer than most replays do.
        with contextlib.closing(Connection.to(parent)) as shepherd:
            shepherd.socket.settimeout(limit)
            socket.send_fds(shepherd.socket, [b"."], [output.fileno()])
            shepherd.send({"argv": argv, "env": env, "cwd": plan.folder})
            deadline = time.monotonic() + limit
            if not any("code" in message for message in shepherd.receive()) and time.monotonic() >= deadline:
                raise TimeoutError
