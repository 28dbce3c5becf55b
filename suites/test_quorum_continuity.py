"""The job keeps committing, in one lineage, whoever leaves and whenever."""

import pytest

from trainquake import Expect, Freeze, Job, Kill


@pytest.mark.parametrize("sync", ["ddp", "diloco"])
def test_quorum_survives_a_kill_at_each_phase(chaos, sync):
    kills = [
        Kill(target="store-host", at_step=step, phase=phase, when="after-recovery")
        for step, phase in ((4, "before-quorum"), (9, "before-commit"), (14, "after-commit"))
    ]
    chaos.run(Job(replicas=3, min_replicas=2, sync=sync), *kills).assert_quorum_continuity()


@pytest.mark.parametrize("phase", ["reconfigure", "receiving-from-peer"])
def test_quorum_survives_a_healer_killed_at(chaos, phase):
    run = chaos.run(
        Job(replicas=3, min_replicas=2, sync="ddp"),
        Kill(target="replica:1", at_step=6),
        Kill(target="healer", at_step=6, phase=phase),
    )
    run.assert_quorum_continuity()


@pytest.mark.parametrize("sync", ["ddp", "diloco"])
def test_quorum_goes_on_without_a_replica_that_is_never_restarted(chaos, sync):
    run = chaos.run(
        Job(replicas=3, min_replicas=2, sync=sync, orchestrator="none"),
        Kill(target="replica:0", at_step=6),
        expect=Expect(min_participants=2),
    )
    run.assert_quorum_continuity()


def test_quorum_goes_on_without_a_replica_frozen_for_ever(chaos):
    run = chaos.run(
        Job(replicas=3, min_replicas=2), Freeze(target="replica:1", at_step=6, duration="forever")
    )
    run.assert_quorum_continuity()


@pytest.mark.many_gpus
def test_quorum_survives_the_loss_of_one_rank(chaos):
    ranks = max(2, chaos.profile.job.ranks_per_replica or 1)
    run = chaos.run(
        Job(replicas=3, min_replicas=2, ranks_per_replica=ranks), Kill(target="replica:0/rank:1", at_step=6)
    )
    run.assert_quorum_continuity()
    run.assert_peer_heal()
