"""A Manager on one of torch's own reconfigurable groups. `make chaos-latest` has releases that allow it."""

import sys

import pytest
import torch
import torchft

import trainquake
from support import JOBS, verdicts
from trainquake import CollectiveAbort, CollectiveError, Expect, Job, Kill, Scenario

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (
            hasattr(torch.distributed.ProcessGroup, "reconfigure")
            and hasattr(torchft.Manager, "_reconfigure_pg")
        ),
        reason="it needs torch 2.14 and a torchft that is newer than 0.2",
    ),
]


def on_a_native_group(folder, *faults, bug=""):
    flags = ["--native-group={run_dir}/store", "--min-replicas=2", f"--bug={bug}"]
    timeouts = {"heartbeat": "1s", "collective": "2s", "join": "3s"}
    job = Job(
        command=[sys.executable, str(JOBS / "trainer.py"), *flags], replicas=3, steps=20, timeouts=timeouts
    )
    expect = Expect(max_stall="60s", max_recovery="3m", skip=["loss-parity"])
    return trainquake.run(Scenario(job=job, faults=faults, expect=expect), out=folder / "run")


def test_its_collectives_and_its_reconfiguration_can_be_broken(tmp_path):
    run = on_a_native_group(
        tmp_path,
        CollectiveError(target="replica:1", at_step=4),
        CollectiveAbort(target="replica:1", at_step=8, when="after-recovery"),
        Kill(target="replica:2", at_step=12, when="after-recovery"),
        Kill(target="healer", at_step=12, phase="reconfigure"),
    )
    run.assert_passed()
    assert [fault.landed for fault in run.faults] == [True] * 4
    assert verdicts(run)["gradient-mean"] == verdicts(run)["peer-heal"] == "pass"


def test_a_mistake_is_caught(tmp_path):
    run = on_a_native_group(tmp_path, Kill(target="replica:2", at_step=6), bug="unsaved-optimizer")
    run.assert_fails("replica-agreement", match="optimizer")
