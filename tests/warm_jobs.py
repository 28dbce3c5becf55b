"""Runs `jobs/resumable.py` under faults, for real but warm, as `trainquake resume` does."""

import contextlib
import sys

from support import JOBS
from trainquake.backends.warm_commands import WarmCommands
from trainquake.controller.loop import Setup
from trainquake.explore.resume.runner import Runner
from trainquake.explore.resume.tries import Try
from trainquake.runs.references import ReferenceRuns

ALONE = [sys.executable, "resumable.py", "{run_dir}/ck"]


def under_torchrun(ranks, *flags):
    return ["torchrun", f"--nproc-per-node={ranks}", *flags, *ALONE[1:]]


class WarmJob:
    def __init__(self, command, folder, warm, **job):
        self.runner, self.folder, self._twins = Runner(command, JOBS), folder, {}
        self.runner.job |= {"timeouts": {"start": 120}, **job}
        self.runner.expect["max_recovery"] = 120
        self.runner.length = None, 22
        self.first = self._run(Try("first", ()), Setup(env=warm.learning))
        self.runner.warm = warm.start()

    def __call__(self, *faults, job=None, state=None, recording=None, until=None, **variables):
        """`variables` are those of the trainer, in lower case. No mistake shows without a fault."""
        env = {name.upper(): value for name, value in variables.items()}
        key = repr(sorted(each for each in env.items() if each[0] != "BUG"))
        if key not in self._twins:
            self._twins[key] = self._run(Try("twin", ()), Setup(env=dict(env))).timeline
        self.runner.references = ReferenceRuns()
        self.runner.references.take_twin(self._twins[key])
        setup = Setup(env=env, recording=recording or {})
        return self._run(Try("test", faults, until), setup, state, **job or {})

    def _run(self, attempt, setup, state=None, **job):
        return self.runner.run(self.runner.plan(attempt, **job), self.folder, setup, state)


@contextlib.contextmanager
def warm_job(command, folder, **job):
    with contextlib.closing(WarmCommands()) as warm:
        yield WarmJob(command, folder, warm, **job)
