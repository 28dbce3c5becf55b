"""Each fault, phase, target and trigger, on real processes, seen by its effect."""

import itertools

import pytest

import trainquake
from support import events
from trainquake import (
    CollectiveAbort,
    CollectiveDelay,
    CollectiveError,
    CollectiveHang,
    Exit,
    Freeze,
    GilHold,
    Kill,
    Oom,
    RaiseException,
    Segfault,
    Slow,
    Terminate,
)
from trainquake.history import events as ev


def deaths(run):
    return [event for event in events(run, ev.Exited) if not event.requested]


def between(run, kind, injection, replica):
    """A replica's events while a hit was in force."""
    start, end = (
        next(e.t for e in events(run, mark) if e.injection == injection)
        for mark in (ev.FaultLanded, ev.FaultEnded)
    )
    return [event for event in events(run, kind) if event.replica == replica and start < event.t < end]


@pytest.mark.slow
def test_each_deadly_fault_ends_its_victim_in_its_own_way(quake):
    kinds = [Kill, Terminate, Segfault, lambda **aim: Exit(code=42, **aim), RaiseException, Oom]
    faults = [kind(target="replica:1", at_step=2 + 3 * index) for index, kind in enumerate(kinds)]
    run = quake(*faults, replicas=2, steps=18)
    run.assert_passed()
    assert [(end.component, end.code) for end in deaths(run)] == [
        (1, code) for code in (-9, -15, -11, 42, 1, 1)
    ]
    raised, exhausted = (crash.error for crash in events(run, ev.Crashed))
    assert raised.endswith("injected by trainquake")
    assert "allocate memory" in exhausted
    assert {fault.recovery.restart for fault in run.faults} == {"warm"}


def test_a_trainer_that_exits_cleanly_on_sigterm_is_restarted(quake):
    run = quake(Terminate(target="replica:1", at_step=3), options={"graceful": True}, steps=6)
    run.assert_recovery_time()
    assert [end.code for end in deaths(run)] == [0]


@pytest.mark.parametrize(("kind", "evicted"), [(Freeze, True), (GilHold, False), (CollectiveHang, False)])
def test_a_lasting_fault_holds_its_victim_and_then_lets_go(quake, kind, evicted):
    """Only a freeze stops the heartbeats, so only then do the others go on within this time."""
    phase = "before-allreduce" if kind is CollectiveHang else "before-quorum"
    fault = kind(target="replica:1", at_step=3, phase=phase, duration="2s")
    run = quake(fault, steps=6, timeouts={"heartbeat": "500ms", "join": "8s"})
    run.assert_recovery_time()
    assert not between(run, ev.StepEnded, 0, replica=1)
    # A peer may finish step 2 a moment after the victim has.
    assert (
        any(vote.committed and vote.step > 2 for vote in between(run, ev.StepEnded, 0, replica=0)) == evicted
    )
    assert not deaths(run)


def test_stragglers_keep_committing_but_slowly(quake):
    slow = Slow(target="replica:1", at_step=3, duration="1s", factor=20)
    delay = CollectiveDelay(target="replica:1", at_step=25, duration="1s", delay="200ms")
    run = quake(slow, delay, replicas=2, steps=26)
    run.assert_passed()
    assert "stopped for" in run.faults[0].proof
    # An unhindered step takes 10 ms and a little.
    assert len(between(run, ev.StepEnded, 0, replica=1)) <= 21
    assert len(between(run, ev.StepEnded, 1, replica=1)) <= 5


@pytest.mark.parametrize("kind", [CollectiveAbort, CollectiveError])
def test_a_failed_collective_between_replicas_costs_a_step_and_kills_nobody(quake, kind):
    run = quake(kind(target="replica:1", at_step=3, phase="before-allreduce"), steps=6)
    run.assert_passed()
    assert {(vote.replica, vote.step) for vote in events(run, ev.StepEnded) if not vote.committed} >= {
        (0, 3),
        (1, 3),
    }
    assert not deaths(run)


@pytest.mark.slow
def test_a_failed_collective_between_ranks_takes_the_replica_down(quake):
    aim = {"target": "replica:1/rank:1", "group": "ranks"}
    run = quake(
        CollectiveAbort(at_step=2, **aim),
        CollectiveError(at_step=6, **aim),
        CollectiveDelay(at_step=10, duration="300ms", **aim),
        workload="tiny-llama",
        replicas=2,
        ranks_per_replica=2,
        options={"layers": 1},
        env={},
    )
    run.assert_passed()
    assert [fault.recovery.restart for fault in run.faults] == ["warm", "warm", None]


def test_aborting_groups_that_a_job_does_not_have_does_not_land(quake):
    run = quake(CollectiveAbort(target="replica:1", at_step=2, group="ranks"), steps=4)
    run.assert_inconclusive("faults-landed", match="no process group of its own")


def test_a_kill_at_each_phase_of_a_step_lands_on_its_line(quake):
    last_seen = {
        "before-quorum": (ev.Digest, -1),
        "before-allreduce": (ev.StepStarted, -1),
        "before-commit": (ev.Contribution, -1),
        "after-commit": (ev.Digest, 0),
    }
    kills = [
        Kill(target="replica:1", at_step=3 + 4 * index, phase=phase) for index, phase in enumerate(last_seen)
    ]
    run = quake(*kills, replicas=2, steps=15)
    run.assert_passed()
    assert [fault.step for fault in run.faults] == [3, 7, 11, 15]
    for attempt, (fault, (kind, behind)) in enumerate(zip(run.faults, last_seen.values(), strict=True)):
        own = [e for e in events(run, ev.RankEvent) if (e.replica, e.attempt) == (1, attempt)]
        assert [type(event) for event in own[-2:]] == [kind, ev.RankEnded]
        assert (
            max(event.step for event in own if isinstance(event, ev.StepEnded) and event.committed)
            == fault.step + behind
        )


def test_roles_pick_the_replica_that_has_them(quake):
    run = quake(
        Kill(target="store-host", at_step=3),
        CollectiveAbort(target="healer", at_step=3, phase="reconfigure"),
        RaiseException(target="healer", at_step=3),
        Freeze(target="donor", at_step=3, duration="100ms"),
        steps=8,
    )
    run.assert_passed()
    victims = {fault.kind: fault.victim for fault in run.faults}
    assert victims == {
        "kill": "replica:0",
        "collective-abort": "replica:0",
        "exception": "replica:0",
        "freeze": "replica:1",
    }
    # An exception in the transfer is torchft's to catch: the heal fails and is tried again.
    assert len(deaths(run)) == 1


def test_the_lighthouse_can_be_killed_and_frozen(quake):
    run = quake(
        Kill(target="lighthouse", at_step=3), Freeze(target="lighthouse", at_step=8, duration="300ms")
    )
    run.assert_passed()
    assert [(end.component, end.code) for end in deaths(run)] == [("lighthouse", -9)]
    assert [fault.recovery.status for fault in run.faults] == ["recovered", "recovered"]


def test_timed_faults_follow_the_fault_clock_and_pick_healthy_victims(quake):
    run = quake(Freeze(every="400ms", duration="500ms"), steps=None, duration="1300ms")
    run.assert_passed()
    (clock,) = events(run, ev.ClockStarted)
    assert [due.t - clock.t for due in events(run, ev.FaultDue)] == pytest.approx([0.4, 0.8, 1.2], abs=1e-4)
    assert all(fault.at >= clock.t + 0.4 * number for number, fault in enumerate(run.faults, 1))
    assert {fault.target for fault in run.faults} == {"random"}
    assert all(
        one.victim != next_one.victim or next_one.at > one.at + 0.5
        for one, next_one in itertools.pairwise(run.faults)
    )


def test_with_no_orchestrator_the_victim_stays_down_and_no_recovery_is_owed(quake):
    run = quake(Kill(target="replica:2", at_step=3), orchestrator="none", steps=8)
    run.assert_passed()
    assert {spawn.attempt for spawn in events(run, ev.Spawned)} == {0}
    with pytest.raises(AssertionError, match="recovery-time was skipped"):
        run.assert_recovery_time()


def test_without_namespaces_hosts_share_loopback_and_restart_delay_holds(quake):
    profile = trainquake.Profile(local={"namespaces": "off"})
    run = quake(Kill(target="replica:2", at_step=3), profile=profile, restart_delay="800ms", steps=8)
    run.assert_passed()
    assert {host.address for host in events(run, ev.HostReady)} == {"127.0.0.1"}
    assert run.faults[0].recovery.phases["restart"] >= 0.8


@pytest.mark.parametrize("kind", [trainquake.GpuError, trainquake.GpuHang])
def test_gpu_faults_are_refused_without_a_gpu(quake, kind):
    with pytest.raises(trainquake.Unsupported, match="needs a GPU"):
        quake(kind(at_step=1))
