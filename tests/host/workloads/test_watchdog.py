"""torch's NCCL watchdog: who is warned of it, and the workaround it. tests/gpu has the real thing."""

import pytest

import trainquake
from support import JOBS
from trainquake import Job, Scenario
from trainquake.host.adapters.torchft.watchdog import exposures

SAFE = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}


@pytest.mark.parametrize(
    ("env", "named"),
    [
        ({}, ["ASYNC_ERROR_HANDLING at 3", "DUMP_ON_TIMEOUT"]),
        (SAFE, []),
        (SAFE | {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}, ["ASYNC_ERROR_HANDLING at 1"]),
        (SAFE | {"TORCH_NCCL_DUMP_ON_TIMEOUT": "1"}, ["DUMP_ON_TIMEOUT"]),
        ({"NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_ENABLE_MONITORING": "False"}, []),
        ({"TORCH_NCCL_BLOCKING_WAIT": "1"}, []),
    ],
)
def test_which_settings_are_exposed(env, named):
    assert all(name in text for name, text in zip(named, exposures(env), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(("way", "built_with", "warnings"), [("exposed", 1, 2), ("careful", 0, 0)])
def test_a_job_under_torchrun_is_warned_unless_it_goes_round(tmp_path, way, built_with, warnings):
    job = Job(command=["torchrun", "--nproc-per-node=1", str(JOBS / "nccl_stand_in.py"), way], replicas=1)
    run = trainquake.run(Scenario(job=job, expect={"skip": ["loss-parity"]}), out=tmp_path / "run")
    run.assert_passed()
    assert sum("TORCH_NCCL" in text for text in run.result.warnings) == warnings
    log = (run.folder / "logs/replica-0.0.log").read_text()
    # Groups that are built at any other time keep their watchdog.
    assert f"built with {built_with}" in log and "left at 1" in log
