"""After each fault the victim is back in time, holds its donor's state, and nobody else is hurt.

The trainer, its length and the budgets come from the profile. If that has your own command, the tests for
other sync modes are skipped. Every check runs in every test, asserted or not.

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


def three_replicas(sync):
    return Job(replicas=3, min_replicas=2, sync=sync)


def assert_healed(run):
    run.assert_quorum_continuity()
    run.assert_recovery_time()
    run.assert_peer_heal()


@pytest.mark.parametrize(("sync", "target"), [("ddp", OTHER), ("diloco", FIRST)])
def test_recovery_from_a_freeze(chaos, past_heartbeat, sync, target):
    freeze = Freeze(target=target, at_step=6, phase="before-quorum", duration=past_heartbeat)
    run = chaos.run(three_replicas(sync), freeze)
    run.assert_recovery_time()
    run.assert_replica_agreement()


@pytest.mark.parametrize(
    ("sync", "target"),
    [("ddp", FIRST), ("ddp", OTHER), ("diloco", FIRST), ("diloco", OTHER), ("local-sgd", OTHER)],
)
def test_recovery_from_a_kill_inside_the_step(chaos, sync, target):
    assert_healed(chaos.run(three_replicas(sync), Kill(target=target, at_step=6, phase="before-allreduce")))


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


@pytest.mark.parametrize("sync", ["ddp", "diloco", "local-sgd"])
@pytest.mark.parametrize("kind", [CollectiveAbort, CollectiveError])
def test_recovery_from_a_failed_collective_needs_no_restart(chaos, sync, kind):
    run = chaos.run(three_replicas(sync), kind(target=OTHER, at_step=12))
    run.assert_recovery_time()
    assert run.faults[0].recovery.restart is None


@pytest.mark.parametrize(("sync", "kind"), [("ddp", GilHold), ("diloco", CollectiveHang)])
def test_recovery_from_a_hang_with_heartbeats(chaos, past_join, sync, kind):
    run = chaos.run(three_replicas(sync), kind(target=OTHER, at_step=6, duration=past_join))
    run.assert_quorum_continuity()
    run.assert_recovery_time()


@pytest.mark.parametrize("sync", ["ddp", "diloco"])
def test_recovery_from_stragglers(chaos, past_heartbeat, sync):
    run = chaos.run(
        three_replicas(sync),
        Slow(target=FIRST, at_step=4, duration=past_heartbeat),
        CollectiveDelay(target=OTHER, at_step=6, duration=past_heartbeat),
    )
    run.assert_recovery_time()


@pytest.mark.parametrize("sync", ["ddp", "diloco"])
def test_recovery_of_the_same_replica_twice(chaos, sync):
    run = chaos.run(three_replicas(sync), Kill(target=FIRST, at_step=4), Kill(target=FIRST, at_step=14))
    assert_healed(run)


def test_recovery_when_the_donor_is_killed_in_mid_transfer(chaos):
    run = chaos.run(
        Job(replicas=4, min_replicas=3, sync="ddp"),
        Kill(target=OTHER, at_step=6),
        Kill(target="donor", at_step=6, phase="sending-to-peer"),
    )
    assert_healed(run)
    assert run.faults[1].victim != OTHER


def test_recovery_of_two_replicas_at_once(chaos):
    kills = [Kill(target=target, at_step=6, phase="before-allreduce") for target in (FIRST, OTHER)]
    run = chaos.run(Job(replicas=4, min_replicas=3, sync="ddp"), *kills)
    assert_healed(run)
    assert [fault.step for fault in run.faults] == [6, 6]
