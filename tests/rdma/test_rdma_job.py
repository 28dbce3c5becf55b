"""Whole runs, by an ordinary user with no namespaces, of a job whose gradients go over RDMA."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import trainquake
from interposed_hosts import AS_NOBODY
from support import CLI, JOBS, events
from trainquake.history import events as ev

#: The guest's CPU is emulated, so torch takes minutes to import.
SCENARIO = """
faults = [{faults}]
expect = {{ skip = ["loss-parity"], max_stall = "20m", max_recovery = "20m" }}
[job]
stack = "pytorch"
nodes = 2
command = ["{python}", "{script}", "{client}", "{{run_dir}}"]
timeouts = {{ start = "20m", run = "50m" }}
"""


@pytest.fixture
def run_with(clients):
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, 65534, 65534)

        def run(*faults):
            job = {
                "python": sys.executable,
                "script": JOBS / "verbs_trainer.py",
                "client": clients / "dlvsym.so",
            }
            Path(home, "it.toml").write_text(SCENARIO.format(faults=", ".join(faults), **job))
            Path(home, "off.toml").write_text('local = { namespaces = "off" }')
            command = [*CLI, "run", "it.toml", "--cluster=off.toml", "--out=run"]
            subprocess.run([*AS_NOBODY, "env", f"HOME={home}", *command], cwd=home)
            return trainquake.open_run(Path(home, "run"))

        yield run


def test_a_failed_nic_and_a_partition_each_end_the_job_and_it_resumes(run_with):
    run = run_with(
        '{ kind = "rdma-error", target = "node:1", at_step = 4, phase = "before-forward" }',
        '{ kind = "partition", target = "node:0", at_step = 8, phase = "before-forward", duration = 1 }',
    )
    run.assert_passed()
    assert all("RDMA queue pairs broken: 1 (rxe0 " in fault.proof for fault in run.faults)
    assert [each.component for each in events(run, ev.Exited) if not each.requested and each.code] == [1, 0]


def test_a_flap_is_refused(run_with):
    run = run_with('{ kind = "partition", target = "node:1", at_step = 2, flap = 1 }')
    assert run.verdict == "inconclusive"
    assert "partition meets RDMA traffic, where a flap cannot be had" in run.summary
