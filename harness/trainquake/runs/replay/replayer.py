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
from trainquake.controller.secrets import Redactor
from trainquake.errors import BadInput
from trainquake.history import store
from trainquake.history.store import Replay
from trainquake.history.timeline import Timeline
from trainquake.host.protocol.connection import Connection
from trainquake.host.protocol.messages import Execute, ExitStatus
from trainquake.judge.loss.exact_replay import ONLY_DDP, why_not_replayed
from trainquake.runs.replay.script import Incomplete, Script, Subject, rounds_of
from trainquake.scenario.plan import Plan
from trainquake.scenario.workloads import workload_named
from trainquake.words import seconds

_MODULE = "trainquake.runs.replay.process"
#: A replay's time limit is this, and three times what all the ranks had.
_TIME_TO_START = 300.0


def validate(plan: Plan) -> None:
    if plan.expect.replay and not os.path.isfile(path := _function(plan).rpartition(":")[0]):
        raise BadInput(f"there is no {path}; paths are relative to the scenario", "expect.replay")


class Replayer:
    """Made before the job starts, since a replay that can fork from a warm parent keeps up with the job."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan, self._folder = plan, folder.absolute()
        self._subreaper: Connection | None = None
        self._own = contextlib.ExitStack()
        # Importing torch would take longer than most replays do.
        parent = None if why_not_replayed(plan) or plan.expect.replay else warm_parent(plan)
        if parent is not None:
            # The parent removes its folder when the controller goes, however it goes.
            self._prepare(os.path.dirname(parent))
            self._subreaper = self._own.enter_context(contextlib.closing(Connection.to(parent)))
            with self._log.open("wb") as output:
                socket.send_fds(self._subreaper.socket, [b"."], [output.fileno()])
            argv = [*self._argv, msgspec.json.encode(_subject(plan, plan.job.sync or "ddp")).decode()]
            self._subreaper.send(Execute(argv, self._env, plan.folder))

    def close(self) -> None:
        self._own.close()

    def finish(self, run: Timeline) -> Replay | None:
        if why_not_replayed(self._plan) or not run.surviving:
            return None
        found = Replay(unfit=_unfit(self._plan, run))
        if not found.unfit:
            try:
                script = Script(_subject(self._plan, run.sync), rounds_of(run, self._folder))
                ranks = len({(each.replica, each.joined.rank) for each in run.records.ranks})
                found = self._carry_out(script, _TIME_TO_START + 3 * run.end * ranks)
            except Incomplete as error:
                found.problem = str(error)
        store.write_json(self._folder / store.REPLAY, found)
        return found

    def _prepare(self, inside: str | None) -> None:
        plan = self._plan
        files = self._own.enter_context(tempfile.TemporaryDirectory(dir=inside, ignore_cleanup_errors=True))
        self._script, self._answer, self._log = (Path(files, name) for name in ("script", "gaps", "log"))
        paths = (self._folder, self._script, self._answer)
        self._argv = [sys.executable, "-m", _MODULE, *map(str, paths)]
        variables = plan.variables if plan.profile.backend == "local" else {}
        self._env = {**os.environ, **warm.IMPORT_ENV, **variables}

    def _carry_out(self, script: Script, limit: float) -> Replay:
        if self._subreaper is None:
            self._prepare(None)
        store.write_file(self._script, msgspec.json.encode(script).decode())
        if not self._ends_within(limit):
            return Replay(problem=f"the replay did not finish in {seconds(limit)}")
        if not self._answer.exists():
            said = (self._log.read_text(errors="replace").strip().splitlines() or ["it was killed"])[-1]
            return Replay(problem=Redactor.of(self._plan).text(f"the replay failed: {said}"))
        gaps = msgspec.json.decode(self._answer.read_bytes(), type=dict[int, tuple[str, float]])
        anchors = [each.step for each in script.rounds if each.weights and each.step in gaps]
        return Replay(gaps=gaps, anchors=anchors)

    def _ends_within(self, limit: float) -> bool:
        if self._subreaper is not None:
            deadline = time.monotonic() + limit
            self._subreaper.socket.settimeout(limit)
            return self._subreaper.wait_for(ExitStatus) is not None or time.monotonic() < deadline
        with self._log.open("wb") as output, contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(
                self._argv,
                env=self._env,
                cwd=self._plan.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=limit,
            )
            return True
        return False


def _subject(plan: Plan, sync: str) -> Subject:
    return Subject(_function(plan), plan.seed if plan.expect.replay else plan.workload_settings, sync)


def _function(plan: Plan) -> str:
    if plan.expect.replay:
        return os.path.join(plan.folder, plan.expect.replay)
    return workload_named(plan.job.workload or "").replayable


def _unfit(plan: Plan, run: Timeline) -> str:
    # A command's sync mode is known only once it has run.
    if plan.job.restart_policy.restarts_whole_job and run.sync != "ddp":
        return ONLY_DDP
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
