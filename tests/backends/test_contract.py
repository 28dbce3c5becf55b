"""What every backend has to do."""

import os
import shutil
import subprocess
import sys

import pytest
import tomlkit
from sites import LAB, profile

import trainquake
from support import ROOT, cli, doctor_lines, events, install, verdicts
from trainquake import CollectiveAbort, Freeze, HostLoss, Job, Kill, Partition, PowerLoss, Scenario
from trainquake.history import events as ev


@pytest.mark.slow
def test_a_real_job_recovers_from_five_faults(site, tmp_path):
    here = profile()
    lasts = 1.5 * here.job.timeouts.heartbeat
    faults = [
        Kill(target="replica:1", at_step=5, phase="before-allreduce"),
        Freeze(at_step=10, duration=lasts),
        CollectiveAbort(at_step=15),
        Partition(at_step=20, duration=lasts),
        HostLoss(at_step=25),
    ]
    # Slow steps, so that the survivors leave the CPU to a cold start.
    job = Job(replicas=3, min_replicas=2, steps=30, options={"batch": 32, "pause": "120ms"})
    scenario = Scenario(job=job, faults=faults, schedule={"max_down": 1})
    run = trainquake.run(scenario, out=tmp_path / "run", profile=here)

    run.assert_passed()
    assert {name for name, verdict in verdicts(run).items() if verdict != "pass"} == {
        "resume-parity",
        "lost-work",
    }
    assert sorted(fault.kind for fault in run.faults) == sorted(fault.kind for fault in faults)
    for fault in run.faults:
        assert fault.recovery.status == "recovered"
        assert (fault.recovery.restart is not None) == (fault.kind in ("kill", "host-loss"))
        assert 0 < fault.recovery.seconds == pytest.approx(sum(fault.recovery.phases.values()))
    hosts = events(run, ev.HostReady)
    assert len(hosts) == 5
    assert all({"python", "torch", "torchft"} <= host.versions.keys() for host in hosts)
    if LAB in ("ssh", "slurm"):
        assert_clocks_agree(run, hosts)


@pytest.mark.slow
def test_a_plain_job_on_two_nodes_resumes_after_a_power_loss(site, tmp_path):
    shutil.copy(ROOT / "tests/jobs/resumable.py", tmp_path)
    command = ["python", "resumable.py", "{run_dir}/ck"]
    job = Job(stack="pytorch", nodes=2, command=command, folder=str(tmp_path), steps=11)
    fault = PowerLoss(target="node:0", at_step=10)
    scenario = Scenario(job=job, faults=[fault], expect={"skip": ["loss-parity"], "max_recovery": 200})
    table = {}
    if LAB == "kubernetes":
        table = {"mounts": [*profile().backend_config.mounts, str(tmp_path)], "workdir": str(tmp_path)}
    run = trainquake.run(scenario, out=tmp_path / "run", profile=profile(**table))
    run.assert_passed()
    run.assert_resume_parity()
    assert run.checks["lost-work"].evidence[0].startswith("resumed from step 8")
    assert {path.lstat().st_uid for path in (run.run_dir / "ck").rglob("*")} == {os.getuid()}


def assert_clocks_agree(run, hosts):
    """One machine's clock is 30 s ahead. Its votes must still fall beside its peers'."""
    (skewed, *_) = (host for host in hosts if host.machine == "lab-2" and host.component != "lighthouse")
    assert skewed.clock_offset == pytest.approx(30, abs=0.5)
    votes = [vote for vote in events(run, ev.StepEnded) if vote.step == 3 and vote.committed]
    assert len(votes) == 3
    assert max(vote.t for vote in votes) - min(vote.t for vote in votes) < 10


@pytest.mark.slow
@pytest.mark.skipif(LAB not in ("slurm", "kubernetes"), reason="test_monarch.py does more, locally")
def test_monarch_restarts_in_place_and_then_on_a_new_host(site, tmp_path):
    job = Job(orchestrator="monarch", monarch={"patience": "5s"}, replicas=2, min_replicas=2, steps=10)
    faults = [Kill(target="replica:0", at_step=3), HostLoss(target="replica:1", at_step=6)]
    scenario = Scenario(job=job, faults=faults, expect={"skip": ["loss-parity"]})
    run = trainquake.run(scenario, out=tmp_path / "run", profile=profile())
    run.assert_passed()
    assert [each.component for each in events(run, ev.Escalated)] == [1]
    assert all(fault.recovery.noticed_after is not None for fault in run.faults)


@pytest.mark.slow
def test_doctor_tries_each_family_that_the_profile_claims(site, tmp_path):
    path = os.environ.get("LAB_PROFILE", ROOT / "containers/profiles/laptop.toml")
    done = cli("doctor", "--cluster", path, "--out", tmp_path / "out", timeout=900)
    lines = doctor_lines(done.stdout)
    assert done.returncode == 0 and "broken" not in lines, done.stdout
    for said in ("answered", "torchft", "a step was committed"):
        assert any(said in line for line in lines["ok"])
    landed = {line.split("(")[1].split(")")[0] for line in lines["ok"] if "landed" in line}
    assert landed == {"kill", "collective-delay", "partition", "latency", "host-loss"}
    assert sum("landed by the kernel" in line for line in lines["ok"]) == 2
    assert len(lines["missing"]) == 3


@pytest.mark.slow
@pytest.mark.skipif(LAB == "local", reason="its hosts run the controller's own Python")
def test_doctor_says_what_to_change_when_hosts_have_no_python(site, tmp_path):
    (path := tmp_path / "profile.toml").write_text(
        tomlkit.dumps(
            profile(python="/no/python").model_dump(mode="json", exclude_unset=True, exclude_none=True)
        )
    )
    done = cli("doctor", "--cluster", path, "--out", tmp_path / "out")
    (broken,) = doctor_lines(done.stdout)["broken"]
    assert done.returncode == 1 and f"{LAB}.python" in broken


@pytest.mark.slow
@pytest.mark.skipif(
    LAB not in ("local", "docker"), reason="the other backends send a plug-in in the same way"
)
def test_the_example_plugin_runs_from_an_installed_wheel(site, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT], check=True
    )
    command = install(tmp_path, next(tmp_path.glob("*.whl")))
    theirs = shutil.copytree(ROOT / "examples/plugin", tmp_path / "theirs")
    options = ["--cluster", os.environ["LAB_PROFILE"]] if LAB != "local" else []
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(
        [command, "run", "scenario.toml", "--out", "run", *options], cwd=theirs, env=env, check=True
    )
    run = trainquake.open_run(theirs / "run")
    run.assert_check("loss-does-not-jump")
    assert "spinning beside replica 0" in run.faults[0].proof
