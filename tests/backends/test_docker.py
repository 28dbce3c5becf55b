import json
import os
import shutil
import signal
import sys

import pytest
from sites import IDLE, IMAGE, admin, all_up, processes_with, profile, say

import trainquake
from support import cli, events
from trainquake import Expect, HostLoss, Job, Scenario
from trainquake.history import events as ev


def test_no_engine_and_no_image_are_one_line_each(monkeypatch, tmp_path):
    no_image = cli("run", "kill-one-replica", "--backend", "docker", "--out", tmp_path / "run")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/nothing")
    no_engine = cli("run", "kill-one-replica", "--backend", "docker", "--out", tmp_path / "run")
    for done, said in ((no_image, "has no image 'trainquake-cpu'"), (no_engine, "no Docker engine answers")):
        assert done.returncode == 2
        assert said in done.stderr and done.stderr.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_a_python_that_is_not_in_the_image_is_named(site, tmp_path):
    run = trainquake.run("kill-one-replica", out=tmp_path / "run", profile=profile(python="/no/python"))
    assert run.verdict == "inconclusive"
    assert "/no/python" in run.summary


def test_everything_is_labelled_and_no_port_or_right_is_given_out(site, controller):
    process, out = controller(IDLE)
    all_up(out)
    *containers, network = json.loads(say("docker", "inspect", *site.held()))
    run = network["Labels"]["trainquake.run"]
    assert len(containers) == 3
    for container in containers:
        assert container["Config"]["Labels"]["trainquake.run"] == run
        assert list(container["NetworkSettings"]["Networks"]) == [network["Name"]]
        given = container["HostConfig"]
        assert not (given["PortBindings"] or given["CapAdd"] or given["Privileged"])
    process.terminate()
    assert process.wait(60) == 3


def test_cleanup_goes_to_the_engine_that_the_run_used(site, controller, tmp_path):
    process, out = controller(IDLE)
    all_up(out)
    for pid in (*processes_with("trainquake.backends.reaper"), process.pid):
        os.kill(pid, signal.SIGKILL)
    process.wait()
    assert cli("cleanup", env={**os.environ, "DOCKER_HOST": f"unix://{tmp_path}/another"}).returncode == 0
    assert site.held() == []


@pytest.fixture
def stand_in_devices():
    """The lab has its own mounts, so this is not the machine's /dev."""
    script = """
        mkdir -p /run/dev/dri /run/dev/shm; cd /run/dev
        cp -a /dev/null /dev/zero /dev/urandom /dev/random /dev/fd .
        mknod kfd c 1 3; mknod dri/renderD128 c 1 3; chgrp 110 kfd dri/*
        mount --rbind /run/dev /dev
    """
    admin("sh", "-ec", script)
    yield
    admin("sh", "-ec", "umount --lazy /dev; rm -r /run/dev")


def test_rocm_devices_and_shares_of_the_gpus_reach_each_replica(site, tmp_path, stand_in_devices):
    """The devices are stand-ins, so this shows what the engine is asked for and no more."""
    look = (
        "echo $HIP_VISIBLE_DEVICES $(ls /dev/kfd /dev/dri/*) $(id -G) $(df --output=size"
        " /dev/shm | tail -1); sleep 3"
    )
    job = Job(replicas=4, ranks_per_replica=2, command=["sh", "-c", look], folder=str(tmp_path))
    on_rocm = profile({"device": "rocm"}, gpus=8, shm_size="2G")
    run = trainquake.run(Scenario(job=job), out=tmp_path / "run", profile=on_rocm)
    seen = [(run.folder / f"logs/replica-{replica}.0.log").read_text().strip() for replica in range(4)]
    given = f"/dev/dri/renderD128 /dev/kfd {os.getgid()} 0 110 {2 << 20}"
    assert seen == [f"{n},{n + 1} {given}" for n in (0, 2, 4, 6)]
    assert run.verdict == "inconclusive"


@pytest.mark.parametrize("out", ["project/reports/run", "elsewhere"])
def test_of_the_run_s_folder_the_job_can_write_only_its_own_part(site, tmp_path, out):
    (tmp_path / "project").mkdir()
    look = 'touch own "$0/checkpoint" "$0/../stray"; true'
    job = Job(replicas=1, command=["sh", "-c", look, "{run_dir}"])
    scenario = Scenario(job=job, source=tmp_path / "project/scenario.toml")
    run = trainquake.run(scenario, out=tmp_path / out, profile=profile())
    assert (run.folder / "job/checkpoint").exists() and (tmp_path / "project/own").exists()
    assert not (run.folder / "stray").exists()


WRITES = """
import getpass, os, pathlib, sys
for folder in (sys.argv[1], ".", pathlib.Path.home()):
    os.mkdir(f"{folder}/made", 0o700)
    open(f"{folder}/made/file", "w").close()
print(getpass.getuser(), os.environ["HOME"] == "/root")
"""


@pytest.mark.parametrize("image_user", ["root", "4321"])
def test_what_a_container_writes_is_the_user_s(site, tmp_path, image_user):
    made = say("docker", "create", IMAGE).strip()
    say("docker", "commit", f"--change=USER {image_user}", made, image := f"lab.invalid/user:{image_user}")
    say("docker", "rm", made)
    job = Job(replicas=1, command=[sys.executable, "-c", WRITES, "{run_dir}"], folder=str(tmp_path))
    run = trainquake.run(Scenario(job=job), out=tmp_path / "run", profile=profile(image=image))
    said = (run.folder / "logs/replica-0.0.log").read_text()
    assert said == f"{os.environ['USER']} {image_user == 'root'}\n"
    for folder in (run.run_dir / "made", tmp_path / "made"):
        assert ((folder / "file").stat().st_uid, folder.stat().st_gid) == (os.getuid(), os.getgid())
        shutil.rmtree(folder)


@pytest.mark.parametrize("is_mounted", [False, True])
def test_the_container_knows_the_user_but_a_mounted_list_of_users_is_not_changed(site, tmp_path, is_mounted):
    (accounts := tmp_path / "passwd").write_text(before := "root:x:0:0::/root:/bin/sh\n")
    mounts = [*profile().docker.mounts, *([f"{accounts}:/etc/passwd"] if is_mounted else [])]
    job = Job(replicas=1, command=["id", "-un"], folder=str(tmp_path))
    run = trainquake.run(Scenario(job=job), out=tmp_path / "run", profile=profile(mounts=mounts))
    assert (os.environ["USER"] in (run.folder / "logs/replica-0.0.log").read_text()) == (not is_mounted)
    assert accounts.read_text() == before


def test_a_user_that_the_profile_names_is_kept(site, tmp_path):
    job = Job(replicas=1, command=["id", "-u"], folder=str(tmp_path))
    run = trainquake.run(Scenario(job=job), out=tmp_path / "run", profile=profile(user="root"))
    assert (run.folder / "logs/replica-0.0.log").read_text() == "0\n"


def test_a_lost_lighthouse_is_found_again_under_its_name(site, tmp_path):
    """Whether the job then survives is torchft's affair: see silent-lighthouse in docs/known-defects.md."""
    faults = [HostLoss(target="lighthouse", at_step=5, phase="after-commit")]
    job = Job(replicas=2, min_replicas=2, timeouts={"quorum": "15s"})
    scenario = Scenario(job=job, faults=faults, expect=Expect(skip=["loss-parity"]))
    run = trainquake.run(scenario, out=tmp_path / "run", profile=profile())
    run.assert_faults_landed()
    assert [host.name for host in events(run, ev.HostReady)][-1] == "lighthouse.1"
    assert "Received quorum request" in (run.folder / "logs/lighthouse.1.log").read_text()
