"""On every backend, a job leaves the user's files as they were."""

import os
import subprocess

import pytest
from sites import LAB, profile

import trainquake
from guarded_jobs import harmed, inventory, output, plant
from support import JOBS
from trainquake import Job, Scenario


@pytest.fixture
def work(tmp_path):
    return plant(tmp_path / "work", {"ck/step-1": "old", "train.log": "old\n"})


def test_a_job_gets_a_private_view(site, tmp_path, work):
    table = {}
    if LAB == "kubernetes":
        table = {"mounts": [*profile().backend_config.mounts, str(work)], "workdir": str(work)}
    script = "import os; os.rename('ck/step-1', 'ck/step-2'); open('ck/step-2', 'r+').write('new')"
    script += (
        "; open('train.log', 'a').write('new'); print(os.listdir('ck'), open('train.log').read().split())"
    )
    job = Job(replicas=1, command=["python", "-c", script], folder=str(work))
    before = inventory(work)
    run = trainquake.run(Scenario(job=job), out=tmp_path / "run", profile=profile(**table))
    assert not harmed(before)
    assert "['step-2'] ['old', 'new']" in output(run)
    assert (work / "ck/step-2").read_text() == "new"
    assert (work / "ck/step-2").stat().st_uid == os.getuid()
    assert f"created {work}/ck/step-2" in (run.folder / "summary.md").read_text()


@pytest.mark.skipif(LAB not in ("local", "slurm"), reason="a launcher runs only locally and on SLURM")
def test_so_does_a_launcher_and_all_that_it_starts(site, tmp_path, work):
    subprocess.run(["cc", "-static", JOBS / "static_spoiler.c", "-o", work / "spoil"], check=True)
    start, step = ("sbatch", "srun") if LAB == "slurm" else ("sh", "")
    script = f"""#!/bin/sh
        rm -r ck
        {step} sh -c './spoil a train.log; cat train.log > seen'
        {step} env ./spoil w job.sh
    """
    before = inventory(plant(work, {"job.sh": script}))
    job = Job(replicas=1, orchestrator="own", command=[start, "job.sh"], folder=str(work))
    run = trainquake.run(Scenario(job=job), out=tmp_path / "run", profile=profile())
    assert not harmed(before)
    assert (work / "seen").read_text() == "old\nnew"
    assert f"before it could overwrite {work}/job.sh" in run.summary


@pytest.mark.slow
@pytest.mark.skipif(LAB != "local", reason="it is the same on every backend")
def test_so_does_a_command_that_monarch_starts(tmp_path, work):
    before = inventory(work)
    command = ["sh", "-c", "rm -r ck; echo new >> train.log; ls > $0/seen", "{run_dir}"]
    job = Job(replicas=1, orchestrator="monarch", command=command, folder=str(work))
    run = trainquake.run(Scenario(job=job), out=tmp_path / "run", profile=profile())
    assert not harmed(before)
    assert (run.run_dir / "seen").read_text() == "train.log\n"
