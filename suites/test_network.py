"""The job goes on through a cut, a bad link or a lost host, and the victim comes back."""

import pytest

from trainquake import ConnectionReset, HostLoss, Job, Latency, LinkDown, Partition, load_scenario


def three_replicas(sync="ddp"):
    return Job(replicas=3, min_replicas=2, sync=sync)


@pytest.mark.parametrize(
    ("sync", "cuts"),
    [("ddp", [{}, {"cut_from": "lighthouse"}, {"direction": "outbound"}]), ("diloco", [{}])],
    ids=["ddp", "diloco"],
)
def test_a_replica_that_is_cut_off_comes_back(chaos, past_join, sync, cuts):
    faults = [
        Partition(target="replica:2", at_step=6 + 4 * turn, duration=past_join, when="after-recovery", **keys)
        for turn, keys in enumerate(cuts)
    ]
    run = chaos.run(three_replicas(sync), *faults)
    run.assert_quorum_continuity()
    run.assert_recovery_time()


def test_a_replica_whose_link_is_down_comes_back(chaos, past_join):
    run = chaos.run(three_replicas(), LinkDown(target="replica:2", at_step=6, duration=past_join))
    run.assert_quorum_continuity()
    run.assert_recovery_time()


@pytest.mark.smoke
def test_a_flapping_link(chaos, past_heartbeat):
    flapping = Partition(target="replica:0", at_step=6, flap=past_heartbeat, duration=3 * past_heartbeat)
    chaos.run(three_replicas(), flapping).assert_recovery_time()


def test_a_short_cut_between_two_groups(chaos, past_heartbeat):
    """A long one is torchft's livelock: see test_known_defects.py."""
    cut = Partition(target="replica:0,1", cut_from="replica:2,3", at_step=6, duration=past_heartbeat)
    chaos.run(Job(replicas=4, min_replicas=3, sync="ddp"), cut).assert_recovery_time()


@pytest.mark.parametrize("sync", ["ddp", "diloco"])
def test_reset_connections(chaos, sync):
    run = chaos.run(three_replicas(sync), ConnectionReset(target="replica:0", at_step=6))
    run.assert_recovery_time()


def test_latency_only_slows_the_job(chaos, past_heartbeat):
    late = {"target": "replica:1", "delay": "10ms", "jitter": "5ms", "duration": past_heartbeat}
    run = chaos.run(
        three_replicas(),
        Latency(at_step=6, **late),
        Latency(cut_from="lighthouse", at_step=12, when="after-recovery", **late),
    )
    run.assert_quorum_continuity()
    assert not run.crashes


def test_a_bad_network_only_slows_the_job(chaos):
    scenario = load_scenario("bad-network")
    # After the reset, the survivors wait out a collective and then the join timeout.
    longer = Job(duration=scenario.job.duration + 2 * chaos.timeouts.join).over(scenario.job)
    run = chaos.run(scenario.model_copy(update={"job": longer}))
    run.assert_quorum_continuity()


@pytest.mark.parametrize(
    ("sync", "target"), [pytest.param("ddp", "replica:0", marks=pytest.mark.smoke), ("diloco", "replica:2")]
)
def test_a_lost_host_is_replaced(chaos, sync, target):
    run = chaos.run(three_replicas(sync), HostLoss(target=target, at_step=6))
    run.assert_recovery_time()
    run.assert_peer_heal()
