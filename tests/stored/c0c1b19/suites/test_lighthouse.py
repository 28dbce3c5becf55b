"""The lighthouse is a single point of failure. Losing it for a while may pause the job, and nothing more."""

import pytest

from trainquake import ConnectionReset, Freeze, HostLoss, Job, Kill, Latency, Partition

JOB = Job(replicas=3, min_replicas=2, sync="ddp")


def assert_unharmed(run):
    run.assert_quorum_continuity()
    run.assert_recovery_time()
    run.assert_blast_radius()


@pytest.mark.parametrize("kind", [Kill, HostLoss, ConnectionReset])
def test_the_job_outlives_the_lighthouse(chaos, kind):
    assert_unharmed(chaos.run(JOB, kind(target="lighthouse", at_step=6)))


@pytest.mark.parametrize("kind", [Freeze, Partition, Latency])
def test_the_job_waits_for_the_lighthouse(chaos, past_heartbeat, kind):
    assert_unharmed(chaos.run(JOB, kind(target="lighthouse", at_step=6, duration=past_heartbeat)))


def test_the_lighthouse_and_a_replica_are_lost_together(chaos):
    kills = [Kill(target=target, at_step=6, phase="after-commit") for target in ("lighthouse", "replica:2")]
    run = chaos.run(JOB, *kills)
    assert_unharmed(run)
    run.assert_peer_heal()
