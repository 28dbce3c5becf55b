"""The lighthouse is a single point of failure. Losing it for a while may pause the job, and nothing more."""

import pytest

from trainquake import ConnectionReset, Freeze, HostLoss, Job, Kill, Latency, Partition

JOB = Job(replicas=3, min_replicas=2, sync="ddp")


def assert_unharmed(run):
    run.assert_quorum_continuity()
    run.assert_recovery_time()
    run.assert_blast_radius()


def in_turn(kinds, **keys):
    return [
        kind(target="lighthouse", at_step=6 + 4 * turn, when="after-recovery", **keys)
        for turn, kind in enumerate(kinds)
    ]


@pytest.mark.smoke
def test_the_job_outlives_the_lighthouse(chaos):
    assert_unharmed(chaos.run(JOB, *in_turn([Kill])))


def test_the_job_outlives_the_lighthouse_s_host(chaos):
    assert_unharmed(chaos.run(JOB, *in_turn([HostLoss])))


def test_the_job_waits_for_the_lighthouse(chaos, past_heartbeat):
    assert_unharmed(chaos.run(JOB, *in_turn([Freeze], duration=past_heartbeat)))


def test_the_job_gets_over_a_bad_link_to_the_lighthouse(chaos, past_heartbeat):
    reset = ConnectionReset(target="lighthouse", at_step=14, when="after-recovery")
    assert_unharmed(chaos.run(JOB, *in_turn([Partition, Latency], duration=past_heartbeat), reset))


def test_the_lighthouse_and_a_replica_are_lost_together(chaos):
    kills = [Kill(target=target, at_step=6, phase="after-commit") for target in ("lighthouse", "replica:2")]
    run = chaos.run(JOB, *kills)
    assert_unharmed(run)
    run.assert_peer_heal()
