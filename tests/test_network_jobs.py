"""Network faults and lost hosts under a real training job."""

import subprocess

import pytest

from support import CLI, events, marked_processes
from trainquake import ConnectionReset, HostLoss, Kill, Latency, Mix, Partition, Profile, Unsupported
from trainquake.history import events as ev

SHARED = Profile(local={"namespaces": "off"})


def test_a_full_partition_of_one_replica_passes(quake):
    run = quake(Partition(target="replica:2", at_step=4, duration="2s"))
    run.assert_passed()
    run.assert_recovery_time()
    assert 2 in {vote.participants for vote in events(run, ev.Vote) if vote.committed}


def test_group_against_group_keeps_each_group_connected(quake):
    fault = Latency(
        target=["replica:0", "replica:1"], cut_from="replica:2,3", at_step=2, duration="500ms", delay="5ms"
    )
    assert [fault.others(victim, 5) for victim in (0, 1)] == [[2, 3], [2, 3]]
    run = quake(fault, replicas=4, steps=4)
    run.assert_passed()
    assert sorted(fault.victim for fault in run.faults) == ["replica:0", "replica:1"]


@pytest.mark.parametrize("profile", [None, SHARED], ids=["namespaces", "unprivileged"])
def test_a_connection_reset_costs_a_step(quake, profile):
    fault = ConnectionReset(target="replica:1", cut_from="peers", at_step=4, phase="before-allreduce")
    run = quake(fault, profile=profile, steps=6)
    run.assert_passed()
    assert ("from inside the rank" in run.faults[0].proof) == (profile is SHARED)
    assert (1, 4) in {(vote.replica, vote.step) for vote in events(run, ev.Vote) if not vote.committed}


def test_without_privileges_the_rest_are_refused_before_the_run(quake, tmp_path):
    with pytest.raises(
        Unsupported, match=r'faults\[0\]: partition needs a network of its own.* "off"; remove that'
    ):
        quake(Mix(mix={"kill": 1, "partition": 1}, at_step=1), profile=SHARED)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_machine_without_namespaces_says_what_would_allow_them(tmp_path):
    script = 'echo 0 | tee /proc/sys/user/max_user_namespaces > /proc/sys/user/max_net_namespaces; exec "$@"'

    def there(*arguments):
        command = ["unshare", "-Ur", "sh", "-c", script, "sh", *CLI, *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    refused = there("run", "partition-one-replica")
    assert refused.returncode == 2
    assert "user.max_user_namespaces" in refused.stderr
    examined = there("doctor")
    assert examined.returncode == 0
    assert "missing  partition, packet-loss, latency, bandwidth, link-down" in examined.stdout
    assert "ok       torchft 0.2" in examined.stdout


def test_a_lost_host_is_replaced_and_faults_still_reach_the_new_one(quake):
    faults = HostLoss(target="replica:1", at_step=3, duration="300ms"), Kill(target="replica:1", at_step=8)
    run = quake(*faults, replicas=2)
    run.assert_passed()
    assert [host.name for host in events(run, ev.HostReady)][-1] == "host-1.1"
    first, second, _ = (spawn for spawn in events(run, ev.Spawned) if spawn.replica == 1)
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
    assert [hit.fault.lasts for hit in run._timeline.records.hits.values()] == pytest.approx([0.2, 0.2])
