import itertools
import os

import pytest
from hypothesis import settings

import trainquake
from support import JOBS, TIMEOUTS
from trainquake import Expect, Job, Scenario
from trainquake.scenario.workloads import WORKLOADS, Workload

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_cache_and_workload(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINQUAKE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setitem(WORKLOADS, "planted", Workload("warm_trainer", lambda job, folder: job.options))
        patch.setitem(
            WORKLOADS,
            "full",
            Workload("warm_full_trainer", lambda job, folder: job.options, has_known_state=False),
        )
        yield


@pytest.fixture
def quake(tmp_path):
    """Runs `jobs/trainer.py` for real, warm. Loss parity, and so the baseline, is off unless asked for."""
    numbers = itertools.count()
    path = os.pathsep.join(filter(None, (str(JOBS), os.environ.get("PYTHONPATH"))))

    def run(
        *faults,
        bug="",
        options=None,
        expect=None,
        parity=False,
        profile=None,
        max_down=None,
        time_scale=1,
        plugins=(),
        **job,
    ):
        defaults = {"workload": "planted", "steps": 12, "timeouts": TIMEOUTS, "env": {"PYTHONPATH": path}}
        scenario = Scenario(
            job=Job(**{**defaults, "options": {**({"bug": bug} if bug else {}), **(options or {})}, **job}),
            faults=faults,
            plugins=list(plugins),
            schedule={"max_down": max_down},
            expect=Expect(**{"skip": [] if parity else ["loss-parity"], **(expect or {})}),
        )
        return trainquake.run(
            scenario, out=tmp_path / f"run-{next(numbers)}", profile=profile, time_scale=time_scale
        )

    return run
