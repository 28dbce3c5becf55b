"""The five stages of recovery in "Bringing PyTorch Monarch to AMD GPUs" (PyTorch blog, 2026), each
asserted.
"""

import pytest

from trainquake import Expect, Job, RaiseException

MESSAGE = "a rank of replica 0 crashes"
STATE = {
    "titan": {"model", "optimizer", "lr_scheduler", "train_state"},
    "tiny-llama": {"model", "optimizer", "scheduler", "position"},
}


@pytest.mark.many_gpus
def test_the_five_stages(chaos):
    profile = chaos.profile
    workload, ranks = profile.job.workload or "tiny-llama", max(2, profile.job.ranks_per_replica or 1)
    # The others have to drop replica 0, and then commit without it, before it is back.
    delay = 2 * chaos.timeouts.heartbeat + chaos.timeouts.join
    job = Job(
        orchestrator="monarch",
        replicas=4,
        min_replicas=3,
        ranks_per_replica=ranks,
        sync="diloco",
        sync_every=20,
        steps=8,
        restart_delay=delay,
    )
    crash = RaiseException(target="replica:0/rank:1", at_step=3, phase="before-quorum", message=MESSAGE)
    run = chaos.run(job, crash, expect=Expect(max_recovery=4 * profile.expect.max_recovery + delay))
    (fault,) = run.faults

    # Membership goes 4, 3, 4, over three quorums.
    assert [quorum.replicas for quorum in run.quorums] == [[0, 1, 2, 3], [1, 2, 3], [0, 1, 2, 3]]
    together, without, again = run.quorums
    assert together.id < without.id < again.id

    # 1. All four train.
    assert (together.first_step, together.last_step) == (1, 2)

    # 2. The supervisor has the error, with its whole traceback, and nobody else is hurt.
    (died,) = run.crashes
    assert died.replica == 0 and MESSAGE in died.cause
    assert died.details[0].startswith("Traceback") and MESSAGE in died.details[-1]
    assert any("train" in line for line in died.details[1:-1])
    assert fault.recovery.noticed_after is not None
    run.assert_blast_radius()

    # 3. Replicas 1 to 3 keep committing, and replica 0 starts again on the host that it had.
    assert without.first_step == 3 and again.first_step == without.last_step + 1
    run.assert_quorum_continuity()
    assert fault.recovery.restart is not None
    assert len(run.hosts) == len({host.name for host in run.hosts}) == 1 + 4 * hosts_each(run)

    # 4. Each rank takes all four kinds of state from a live peer, rank 0 from replica 1.
    heals = {heal.rank: heal for heal in run.heals}
    assert [heal.replica for heal in run.heals] == [0] * ranks and sorted(heals) == list(range(ranks))
    assert heals[0].donor == 1
    for heal in heals.values():
        assert heal.donor in (1, 2, 3) and STATE[workload] <= set(heal.parts)
    run.assert_peer_heal()

    # 5. All four sync again. TorchTitan reads its position in the data from disk, and nothing else.
    run.assert_recovery_time()
    run.assert_replica_agreement()
    assert {part for read in run.disk_reads for part in read.parts} <= {"dataloader"}


def hosts_each(run):
    return sum(host.replica == 1 for host in run.hosts)
