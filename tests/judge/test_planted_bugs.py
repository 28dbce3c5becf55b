"""Each check fails on a real run with a planted bug, and passes on its healthy twin."""

import re

import pytest

from support import events, failed, verdicts
from trainquake import BitFlip, CollectiveAbort, Freeze, GilHold, Kill, Partition, open_run
from trainquake.history.events import Digest, Healed, StepStarted

KILL = Kill(target="replica:2", at_step=6, phase="before-allreduce")


@pytest.mark.parametrize(
    "sync",
    [
        pytest.param("ddp", marks=pytest.mark.slow),
        "diloco",
        pytest.param("local-sgd", marks=pytest.mark.slow),
    ],
)
def test_the_healthy_twin_passes_every_check_with_batch_norm(quake, sync):
    run = quake(KILL, sync=sync, options={"batch_norm": True}, parity=sync == "ddp", steps=25)
    run.assert_passed()
    skipped = {name for name, verdict in verdicts(run).items() if verdict == "skipped"}
    assert skipped - {"exact-replay", "resume-parity", "lost-work"} == (
        set() if sync == "ddp" else {"loss-parity"}
    )
    assert verdicts(open_run(run.folder)) == verdicts(run)


@pytest.mark.slow
def test_tiny_llama_passes_with_streaming_diloco_and_two_ranks(quake):
    run = quake(
        Kill(target="replica:0/rank:1", at_step=4),
        workload="tiny-llama",
        replicas=2,
        ranks_per_replica=2,
        sync="diloco",
        sync_every=4,
        options={"fragments": 2, "fragment_sync_delay": 1, "layers": 1, "evaluate_every": 2},
        env={},
    )
    run.assert_passed()
    assert run.checks["peer-heal"].figures["heals"] == 2
    curve = run.timeline.curve()
    assert not curve.inferred
    assert curve.held_out[10] < curve.held_out[2]


def test_stock_ddp_kills_the_survivors_and_the_job_begins_again(quake):
    run = quake(KILL, bug="stock-ddp")
    assert failed(run) >= {"quorum-continuity", "blast-radius"}
    assert re.match(
        r"replicas 0 and 1 crashed at step 6, [\d.]+ m?s after kill\(replica:2, before-allreduce\): "
        r"AssertionError in torchft/ddp.py:\d+; the job began again at step 0",
        run.summary,
    )


def test_an_unsaved_scheduler_breaks_agreement_under_ddp_at_the_step_after_the_heal(quake):
    run = quake(KILL, bug="unsaved-scheduler")
    (healed,) = events(run, Healed)
    heal_step = [each for each in events(run, StepStarted) if each.peer and each.t < healed.t][
        -1
    ].max_step + 1
    run.assert_fails(
        "replica-agreement", match=rf"replica 2 differs from 0 and 1 from step {heal_step + 1} on"
    )
    assert "learning rate" in run.checks["replica-agreement"].summary


def test_a_slow_replica_that_goes_wrong_at_the_very_last_step_is_waited_for(quake):
    run = quake(bug="late-and-wrong", steps=12)
    run.assert_fails("replica-agreement", match="replica 1 differs from 0 and 2 from step 12 on")


def test_an_unsaved_scheduler_hides_from_agreement_under_diloco_but_not_from_peer_heal(quake):
    run = quake(KILL, bug="unsaved-scheduler", sync="diloco")
    run.assert_fails("peer-heal", match="scheduler.last_epoch` differs from the donor's: it was not sent")
    # This trainer also picks its batches by the scheduler's count.
    assert failed(run) == {"peer-heal", "data-accounting"}


@pytest.mark.slow
def test_an_unsaved_optimizer_fails_peer_heal_under_local_sgd(quake):
    run = quake(KILL, bug="unsaved-optimizer", sync="local-sgd")
    run.assert_fails("peer-heal", match="`optimizer.state.*differs from the donor's: it was not sent")


def test_a_replica_that_never_heals_fails(quake):
    run = quake(KILL, bug="never-heals", expect={"max_recovery": 2})
    run.assert_fails("peer-heal", match="without healing")
    run.assert_fails("recovery-time", match="no recovery")


@pytest.mark.slow
def test_a_restart_from_step_0_fails_although_its_loss_matches(quake):
    run = quake(Kill(target="all", at_step=12), parity=True, steps=25, options={"batch_norm": True})
    run.assert_fails("quorum-continuity", match="the job began again at step 0")
    run.assert_loss_parity()
    run.assert_blast_radius()


def test_an_optimizer_step_after_a_refused_commit_fails(quake):
    run = quake(CollectiveAbort(target="replica:1", at_step=6), bug="steps-anyway")
    run.assert_fails("replica-agreement", match="stepped `.*optimizer` after step [67] was aborted")


@pytest.mark.slow
def test_a_slow_heal_fails_recovery_time_and_the_split_shows_why(quake):
    run = quake(KILL, bug="slow-heal", expect={"max_recovery": "1400ms"})
    run.assert_fails("recovery-time", match="over the limit of 1.4 s")
    recovery = run.faults[0].recovery
    assert recovery.phases["heal"] >= 1.5
    assert sum(recovery.phases.values()) == pytest.approx(recovery.seconds)


def test_a_budget_that_is_far_too_short_is_missed_by_a_measured_time(quake):
    run = quake(KILL, restart_delay=1, expect={"max_recovery": "1ms"})
    run.assert_fails("recovery-time", match=r"took [\d.]+ s, over the limit")
    assert failed(run) == {"recovery-time"} and not run.hangs and run.faults[0].recovery.seconds > 1


def test_a_stall_over_the_budget_fails(quake):
    run = quake(GilHold(target="replica:1", at_step=4, duration="1200ms"), expect={"max_stall": "700ms"})
    run.assert_fails("quorum-continuity", match=r"stalled after step \d+ .* following gil-hold")


def test_a_commit_with_too_few_participants_fails(quake):
    run = quake(KILL, expect={"min_participants": 3})
    run.assert_fails("quorum-continuity", match="2 participants, below min_participants = 3")


def test_a_bystander_that_exits_with_status_0_is_still_a_death(quake):
    run = quake(CollectiveAbort(target="replica:1", at_step=4), bug="quits-quietly", steps=20)
    run.assert_fails("blast-radius", match="replica 0 crashed .* exit status 0 while the job went on")


@pytest.mark.parametrize(("bug", "message"), [("shuffled-labels", "left the baseline's"), ("nan", "NaN")])
def test_damage_that_every_replica_shares_fails_loss_parity_alone(quake, bug, message):
    run = quake(
        CollectiveAbort(target="replica:1", at_step=8),
        bug=bug,
        parity=True,
        steps=20,
        expect={"loss_tolerance": 0.05},
    )
    run.assert_fails("loss-parity", match=message)
    assert failed(run) == {"loss-parity"}


def test_a_learning_rate_that_is_no_number_is_named_and_stored(quake):
    run = quake(bug="nan-rate", steps=8)
    for judged in run, open_run(run.folder):
        judged.assert_fails("replica-agreement", match=r"learning rate \(.*NaN or infinite")


def test_a_baseline_that_did_not_learn_is_inconclusive(quake):
    run = quake(bug="learns-nothing", parity=True, expect={"loss_tolerance": 0.05})
    run.assert_inconclusive("loss-parity", match="did not learn")


def test_a_fault_that_never_fires_is_inconclusive(quake):
    run = quake(Freeze(target="replica:1", at_step=3, phase="sending-to-peer"), Kill(at_step=5000))
    assert run.verdict == "inconclusive"
    assert [fault.landed for fault in run.faults] == [False, False]
    run.assert_inconclusive("faults-landed", match="never reached sending-to-peer")
    with pytest.raises(AssertionError, match="never fired"):
        run.assert_quorum_continuity()


def test_a_job_that_hangs_ends_with_the_cause_and_its_log(quake):
    run = quake(bug="hangs", steps=100, expect={"max_stall": 1})
    run.assert_fails("quorum-continuity", match="stalled after step 12 .* never went on")
    assert "waiting for a lock that nobody holds" in run.result.log_tail


def test_a_replica_that_heals_at_every_step_fails_and_the_run_ends(quake):
    run = quake(bug="always-refuses", expect={"max_recovery": 1})
    run.assert_fails(
        "quorum-continuity", match=r"replica 1 is alive, .* healed \d+ times, and never caught up"
    )


def test_a_flipped_parameter_fails_agreement_at_its_step(quake):
    run = quake(BitFlip(target="replica:1", at_step=7))
    run.assert_fails(
        "replica-agreement", match="replica 1 differs from 0 and 2 from step 7 on, in parameters"
    )
    assert failed(run) == {"replica-agreement"}


def test_a_flipped_gradient_reaches_every_replica_alike(quake):
    flipped = quake(
        BitFlip(target="replica:1", at_step=4, phase="before-allreduce", tensor="gradient"), steps=5
    )
    flipped.assert_replica_agreement()
    states = [
        [each.state for each in events(run, Digest) if each.replica == 0][:4]
        for run in (flipped, quake(steps=5))
    ]
    assert [one == other for one, other in zip(*states, strict=True)] == [True, True, True, False]


def test_a_replica_cut_from_its_peers_alone_is_a_livelock(quake):
    run = quake(
        Partition(target="replica:2", cut_from="peers", at_step=4, duration="forever"),
        expect={"max_stall": 2.5},
    )
    run.assert_fails("quorum-continuity", match="livelock: replica 2 is cut from its peers but still reaches")


@pytest.mark.parametrize("sync", ["diloco", pytest.param("local-sgd", marks=pytest.mark.slow)])
def test_weights_that_no_sync_covers(quake, sync):
    run = quake(bug="syncs-one-layer", sync=sync, replicas=2, steps=3)
    run.assert_fails("replica-agreement", match="trains 2 tensors that no sync covers")
