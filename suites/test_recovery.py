"""After each fault the victim is back in time, holds its donor's state, and nobody else is hurt.

The trainer, its length and the budgets come from the profile. If that has your own command, the tests for
other sync modes are skipped. Every check runs in every test, asserted or not. A start is slow on GPUs, so a
job takes several faults, each once it has recovered from the last.

`min_replicas` is always above the number of replicas that restart together: torchft lets fresh
replicas form a quorum of their own otherwise, and they begin again at step 0.
"""

import pytest

from trainquake import (
    CollectiveAbort,
    CollectiveDelay,
    CollectiveError,
    CollectiveHang,
    Exit,
    Freeze,
    GilHold,
    Job,
    Kill,
    Oom,
    RaiseException,
    Segfault,
    Slow,
    Terminate,
)

# Replica 0 also hosts the rendezvous store and is the first donor, so it is a test of its own.
FIRST, OTHER = "replica:0", "replica:2"
IN_TURN = {"when": "after-recovery"}


def three_replicas(sync, **keys):
    return Job(replicas=3, min_replicas=2, sync=sync, **keys)


def assert_healed(run):
    run.assert_quorum_continuity()
    run.assert_recovery_time()
    run.assert_peer_heal()


@pytest.mark.many_gpus
@pytest.mark.parametrize(
    ("sync", "targets"),
    [("ddp", [FIRST, OTHER, FIRST]), ("diloco", [FIRST, OTHER, FIRST]), ("local-sgd", [OTHER])],
    ids=["ddp", "diloco", "local-sgd"],
)
def test_recovery_from_a_kill_inside_the_step(chaos, sharded, sync, targets):
    """The same replica is killed twice, so one that has healed is also a donor and a victim."""
    kills = [
        Kill(target=target, at_step=4 + 5 * turn, phase="before-allreduce", **IN_TURN)
        for turn, target in enumerate(targets)
    ]
    assert_healed(chaos.run(three_replicas(sync, **sharded), *kills))


@pytest.mark.long
@pytest.mark.parametrize("sync", ["ddp", "diloco", "local-sgd"])
def test_recovery_from_each_kind_of_crash(chaos, sync):
    """One job takes them all in turn, each at a random moment of its step."""
    crashes = [
        Terminate(target="random", at_step=2),
        Segfault(target="random", at_step=5),
        Exit(target="random", at_step=8),
        RaiseException(target="random", at_step=11),
        Oom(target="random", at_step=14),
    ]
    # A command of one rank may have no process group of its own.
    if not chaos.profile.job.command or (chaos.profile.job.ranks_per_replica or 1) > 1:
        crashes.append(CollectiveAbort(target="random", at_step=17, group="ranks"))
    # With every replica required, no crash can come before the last victim is back.
    run = chaos.run(Job(replicas=3, min_replicas=3, sync=sync), *crashes)
    assert_healed(run)
    assert [fault.recovery.restart is not None for fault in run.faults] == [True] * len(crashes)


@pytest.mark.parametrize("sync", [pytest.param("ddp", marks=pytest.mark.smoke), "diloco", "local-sgd"])
def test_recovery_from_a_failed_collective_needs_no_restart(chaos, sync):
    run = chaos.run(
        three_replicas(sync),
        CollectiveAbort(target=OTHER, at_step=6),
        CollectiveError(target=OTHER, at_step=12, **IN_TURN),
    )
    run.assert_recovery_time()
    assert [fault.recovery.restart for fault in run.faults] == [None, None]


@pytest.mark.parametrize(
    ("sync", "frozen", "hang"),
    [("ddp", OTHER, GilHold), ("diloco", FIRST, CollectiveHang)],
    ids=["ddp", "diloco"],
)
def test_recovery_from_a_freeze_and_from_a_hang_with_heartbeats(
    chaos, past_heartbeat, past_join, sync, frozen, hang
):
    run = chaos.run(
        three_replicas(sync),
        Freeze(target=frozen, at_step=6, phase="before-quorum", duration=past_heartbeat),
        hang(target=OTHER, at_step=12, duration=past_join, **IN_TURN),
    )
    run.assert_quorum_continuity()
    run.assert_recovery_time()
    run.assert_replica_agreement()


@pytest.mark.parametrize("sync", ["ddp", "diloco"])
def test_recovery_from_stragglers(chaos, past_heartbeat, sync):
    run = chaos.run(
        three_replicas(sync),
        Slow(target=FIRST, at_step=4, duration=past_heartbeat),
        CollectiveDelay(target=OTHER, at_step=6, duration=past_heartbeat),
    )
    run.assert_recovery_time()


def test_recovery_when_the_donor_is_killed_in_mid_transfer(chaos):
    run = chaos.run(
        Job(replicas=4, min_replicas=3, sync="ddp"),
        Kill(target=OTHER, at_step=6),
        Kill(target="donor", at_step=6, phase="sending-to-peer"),
    )
    assert_healed(run)
    assert run.faults[1].victim != OTHER


@pytest.mark.smoke
def test_recovery_of_two_replicas_at_once(chaos):
    kills = [Kill(target=target, at_step=6, phase="before-allreduce") for target in (FIRST, OTHER)]
    run = chaos.run(Job(replicas=4, min_replicas=3, sync="ddp"), *kills)
    assert_healed(run)
    assert [fault.step for fault in run.faults] == [6, 6]
