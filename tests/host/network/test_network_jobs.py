"""Network faults and lost hosts under a real training job."""

import os
import subprocess
import sys

import pytest

import trainquake
from support import CLI, JOBS, ROOT, cli, events, failed, marked_processes
from trainquake import (
    ConnectionReset,
    Expect,
    HostLoss,
    Job,
    Kill,
    Latency,
    Mix,
    Partition,
    Profile,
    Scenario,
    Unsupported,
)
from trainquake.history import events as ev

SHARED = Profile(local={"namespaces": "off"})
#: For a job that no preloaded library reaches.
UNGUARDED = Profile(local={"namespaces": "off", "open_ports": True})


BOTH_MECHANISMS = pytest.mark.parametrize(
    ("profile", "mechanism"), [(None, "kernel"), (SHARED, "interposer")], ids=["kernel", "interposer"]
)


@BOTH_MECHANISMS
@pytest.mark.slow
def test_a_full_partition_of_one_replica_passes(quake, profile, mechanism):
    run = quake(Partition(target="replica:2", at_step=4, duration="2s"), profile=profile)
    run.assert_passed()
    assert run.faults[0].mechanism == mechanism
    run.assert_recovery_time()
    assert 2 in {vote.participants for vote in events(run, ev.StepEnded) if vote.committed}


def test_group_against_group_keeps_each_group_connected(quake):
    fault = Latency(
        target=["replica:0", "replica:1"], cut_from="replica:2,3", at_step=2, duration="500ms", delay="5ms"
    )
    assert [fault.others(victim, 5, ["lighthouse"]) for victim in (0, 1)] == [[2, 3], [2, 3]]
    run = quake(fault, replicas=4, steps=4)
    run.assert_passed()
    assert sorted(fault.victim for fault in run.faults) == ["replica:0", "replica:1"]


@BOTH_MECHANISMS
def test_a_connection_reset_costs_a_step(quake, profile, mechanism):
    fault = ConnectionReset(target="replica:1", cut_from="peers", at_step=4, phase="before-allreduce")
    run = quake(fault, profile=profile, steps=6)
    run.assert_passed()
    assert run.faults[0].mechanism == mechanism
    assert (1, 4) in {(vote.replica, vote.step) for vote in events(run, ev.StepEnded) if not vote.committed}


def test_without_privileges_the_rest_are_refused_before_the_run(quake, tmp_path):
    with pytest.raises(
        Unsupported, match=r'faults\[0\]: packet-loss needs a network of its own.* "off".*; remove that'
    ):
        quake(Mix(mix={"partition": 1, "packet-loss": 1}, at_step=1), profile=SHARED)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_machine_without_namespaces_says_what_would_allow_them(tmp_path):
    script = 'echo 0 | tee /proc/sys/user/max_user_namespaces > /proc/sys/user/max_net_namespaces; exec "$@"'

    def there(*arguments):
        command = ["unshare", "-Ur", "sh", "-c", script, "sh", *CLI, *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    refused = there("run", "bad-network")
    assert refused.returncode == 2
    assert "user.max_user_namespaces" in refused.stderr
    examined = there("doctor")
    assert examined.returncode == 0
    assert "missing  packet-loss, bandwidth, link-down" in examined.stdout
    assert "by the interposer, with no privileges: partition" in examined.stdout
    assert "ok       torchft 0.2" in examined.stdout


@pytest.mark.slow
def test_without_a_compiler_too_only_a_reset_is_left(tmp_path):
    def run(fault):
        job = (
            "job = { replicas = 2, steps = 6, options = { layers = 1 } }\nexpect = { skip = ['loss-parity'] }"
        )
        (tmp_path / "it.toml").write_text(
            f"{job}\nfaults = [{{ {fault}, target = 'replica:1', at_step = 3 }}]"
        )
        return cli("run", "it.toml", "--cluster=off.toml", cwd=tmp_path, env=os.environ | {"CC": "false"})

    (tmp_path / "off.toml").write_text('local = { namespaces = "off", open_ports = true }')
    assert "false could not build the interposer" in run("kind = 'partition'").stderr
    assert run("kind = 'connection-reset', cut_from = 'peers'").returncode == 0
    assert "from inside the rank" in next(tmp_path.glob("reports/*/result.json")).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("child", ["is-reached", "escapes"])
def test_a_cut_that_the_collectives_go_around_has_not_landed(tmp_path, child):
    job = Job(command=[sys.executable, JOBS / "baby_trainer.py", "{run_dir}", child], replicas=2, steps=8)
    cut = Partition(target="replica:1", cut_from="peers", at_step=4, duration="2s")
    scenario = Scenario(job=job, faults=[cut], expect=Expect(skip=["loss-parity"], max_stall="1m"))
    profile = UNGUARDED if child == "escapes" else SHARED
    run = trainquake.run(scenario, out=tmp_path / "run", profile=profile)
    assert [fault.landed for fault in run.faults] == [child == "is-reached"]
    if child == "escapes":
        assert run.verdict == "inconclusive"
        assert "the job's collectives went around it" in run.summary
    else:
        run.assert_passed()


@pytest.mark.slow
def test_a_rank_without_the_interposer_is_named(tmp_path):
    job = Job(command=[sys.executable, JOBS / "without_preload.py", JOBS / "trainer.py"], replicas=2, steps=4)
    scenario = Scenario(job=job, faults=[Partition(at_step=2)], expect=Expect(skip=["loss-parity"]))
    run = trainquake.run(scenario, out=tmp_path / "run", profile=UNGUARDED)
    run.assert_inconclusive("faults-landed", match="the interposer is not loaded in a rank")


@pytest.mark.soak
def test_both_mechanisms_give_the_same_verdicts_on_the_network_suite(tmp_path):
    def outcomes(namespaces):
        laptop = (ROOT / "containers/profiles/laptop.toml").read_text()
        (profile := tmp_path / "profile.toml").write_text(f'{laptop}[local]\nnamespaces = "{namespaces}"')
        tests = ["suites/", "-k", "test_network or test_lighthouse or peer-partition-livelock"]
        flags = [f"--chaos-cluster={profile}", f"--chaos-out={tmp_path / namespaces}", "-pno:cacheprovider"]
        assert subprocess.run([sys.executable, "-m", "pytest", *tests, *flags], cwd=ROOT).returncode == 0
        folders = (path.parent for path in (tmp_path / namespaces).glob("pytest-*/*/result.json"))
        return {folder.name: trainquake.open_run(folder) for folder in folders}

    kernel, interposer = outcomes("on"), outcomes("off")
    left_out = sorted(kernel.keys() - interposer.keys())
    assert len(left_out) == 2 and "bad_network" in left_out[0] and "link-down" in left_out[1]
    for name, run in interposer.items():
        assert (run.verdict, failed(run)) == (kernel[name].verdict, failed(kernel[name])), name
        pairs = {
            (own.mechanism, other.mechanism)
            for own, other in zip(run.faults, kernel[name].faults, strict=True)
        }
        assert pairs <= {(None, None), ("interposer", "kernel")}, name


@pytest.mark.slow
def test_the_interposer_shows_the_livelock_of_a_cut_between_peers(tmp_path):
    run = trainquake.run("defect-peer-partition-livelock", out=tmp_path / "run", profile=SHARED)
    run.assert_fails("quorum-continuity", match="livelock")
    assert run.faults[0].mechanism == "interposer"


def test_a_lost_host_is_replaced_and_faults_still_reach_the_new_one(quake):
    faults = HostLoss(target="replica:1", at_step=3, duration="300ms"), Kill(target="replica:1", at_step=8)
    run = quake(*faults, replicas=2)
    run.assert_passed()
    assert [host.name for host in events(run, ev.HostReady)][-1] == "host-1.1"
    first, second, _ = (spawn for spawn in events(run, ev.Spawned) if spawn.component == 1)
    assert second.t - run.faults[0].at >= 0.3
    assert first.pid not in marked_processes("")
    assert [fault.recovery.status for fault in run.faults] == ["recovered", "recovered"]


def test_the_cap_holds_a_second_fault_back(quake):
    run = quake(Kill(at="100ms"), Kill(at="100ms"), steps=None, duration="300ms", max_down=1)
    run.assert_passed()
    first, second = run.faults
    assert second.at >= first.at + first.recovery.seconds


def test_a_trace_is_replayed_on_the_replicas(quake, tmp_path):
    (tmp_path / "trace.csv").write_text("time,node,duration\n10m,a,20m\n50m,b,20m\n")
    run = quake(
        Mix(mix={"freeze": 1}, trace=tmp_path / "trace.csv", duration="trace"), steps=None, time_scale=6000
    )
    run.assert_passed()
    assert len({fault.victim for fault in run.faults}) == 2
    assert [injection.fault.lasts for injection in run.timeline.records.injections.values()] == pytest.approx(
        [0.2, 0.2]
    )
