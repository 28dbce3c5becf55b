"""A trainer with an EMA, buffers, a scaler and a data loader: each mistake is named, and its twin passes."""

import re

import pytest

from support import failed
from trainquake import BitFlip, CollectiveAbort, Freeze, Kill
from trainquake.history import events as ev
from trainquake.history import store
from trainquake.history.timeline import Timeline
from trainquake.judge.outcome.assessment import assess

EVERYTHING = ["dropout", "batch-norm", "ema", "shadow", "frozen", "amp", "accumulation", "counter"]
CHECKED = ("replica-agreement", "peer-heal")
KILL = Kill(target="replica:2", at_step=9, phase="before-allreduce")


@pytest.fixture
def full(quake):
    def run(*faults, bug="", uses=EVERYTHING, options=None, **job):
        job = {"workload": "full", "min_replicas": 2, "steps": 14, **job}
        return quake(*faults, bug=bug, options={"uses": uses, **(options or {})}, **job)

    return run


@pytest.fixture
def resumed(full):
    def run(at_step=14, **job):
        job = {"replicas": 2, "steps": 18, "orchestrator": "checkpoint-restart", "checkpoint_every": 5, **job}
        return full(Kill(target="replica:1", at_step=at_step, phase="before-allreduce"), **job)

    return run


@pytest.mark.parametrize("async_quorum", [False, True])
def test_the_healthy_twin_passes_and_says_what_was_compared(full, async_quorum):
    abort = CollectiveAbort(target="replica:0", at_step=7)
    run = full(abort, KILL, options={"async_quorum": async_quorum})
    run.assert_passed()
    run.assert_data_accounting()
    agreement, heal = (" ".join([run.checks[name].summary, *run.checks[name].evidence]) for name in CHECKED)
    compared, _, left_out = agreement.partition("not compared")
    for part in ("`ema` (parameters)", "`shadow` (tensors)", "`scaler` (gradient scaler)", "`scheduler`"):
        assert part in compared and part in heal
    assert "`model` (running statistics)" in left_out and "`model` (calls buffers)" in left_out
    assert "`model` (running statistics)" in heal and "position" in compared


AFTER = r"on replica 2 differs from step \d+, the first after its heal"


@pytest.mark.parametrize(
    ("bug", "agreement", "heal"),
    [
        ("unloaded-ema", rf"^`ema.1.weight` {AFTER}: it was sent, and not loaded", "`ema.1.weight`"),
        ("unsaved-ema", rf"^`ema.1.weight` {AFTER}: it was not sent", None),
        ("unloaded-shadow", rf"^`shadow.0` {AFTER}: it was sent, and not loaded", "`shadow.0`"),
        ("unloaded-scaler", rf"^`scaler.scale` \(gradient scaler\) {AFTER}: it was sent", "gradient scaler"),
        ("unsaved-optimizer", rf"^`optimizer.*` {AFTER}: it was not sent", "optimizer.*: it was not sent"),
        ("unloaded-buffers", None, "`model.2.running_mean` .*: it was sent, and not loaded"),
    ],
)
def test_what_a_heal_leaves_out_is_named_with_its_cause(full, bug, agreement, heal):
    run = full(KILL, bug=bug)
    for name, match in zip(CHECKED, (agreement, heal), strict=True):
        if match:
            run.assert_fails(name, match=match)
        else:
            assert run.checks[name].verdict == "pass"


@pytest.mark.slow
@pytest.mark.parametrize("bug", ["", "unsaved-warm_up"])
def test_a_scratch_copy_of_weights_that_have_diverged_is_not_blamed(full, bug):
    run = full(KILL, bug=bug, uses=["scratch", "counted-rate"], steps=30)
    if not bug:
        return run.assert_passed()
    run.assert_fails("replica-agreement", match=rf"^`warm_up` {AFTER}")
    assert "scratch" not in run.summary


@pytest.mark.slow
@pytest.mark.parametrize("bug", ["", "unsaved-scheduler"])
def test_an_inner_scheduler_has_to_be_sent_even_if_it_has_not_acted(full, bug):
    run = full(KILL, bug=bug, sync="diloco", uses=["late-decay"])
    if not bug:
        return run.assert_passed()
    run.assert_fails("peer-heal", match=r"`scheduler\.last_epoch` differs from the donor's: it was not sent")


@pytest.mark.parametrize("bug", ["", "unloaded-outer"])
def test_an_outer_optimizer_is_named_as_such(full, bug):
    run = full(KILL, bug=bug, sync="diloco", uses=["batch-norm", "dropout"])
    if not bug:
        return run.assert_passed()
    for name in CHECKED:
        run.assert_fails(name, match=r"`outer.*\(outer optimizer\).*it was sent, and not loaded")


@pytest.mark.slow
@pytest.mark.parametrize("uses", [[], ["epochs", "no-reshuffle"]])
def test_data_that_starts_over_after_a_heal_fails_with_no_record_call(full, uses):
    kill, job = (
        Kill(target="replica:2", at_step=28, phase="before-allreduce"),
        {"uses": uses, "options": {"epoch": 20}, "steps": 32},
    )
    run = full(kill, bug="unloaded-position", **job)
    run.assert_fails("data-accounting", match="batches were repeats, from step .* on replica 2")
    assert failed(run) == {"data-accounting"}
    full(kill, **job).assert_data_accounting()


@pytest.mark.slow
def test_batches_that_cannot_be_told_apart_raise_no_alarm(full):
    run = full(KILL, uses=["one-batch"])
    run.assert_passed()
    assert "come again" in run.checks["data-accounting"].summary and "not checked: the data" in run.summary


@pytest.mark.slow
def test_a_restarted_replica_that_draws_its_first_batches_again_fails(full):
    full(KILL, uses=["random-batches"]).assert_fails("data-accounting", match="batches were repeats")


@pytest.mark.slow
def test_an_epoch_of_a_few_steps_raises_no_alarm(full):
    full(
        Kill(target="replica:2", at_step=3), uses=["epochs", "no-reshuffle"], options={"epoch": 3}
    ).assert_passed()


def test_a_right_resume_redoes_its_steps_bit_for_bit(resumed):
    run = resumed(parity=True, expect={"loss_tolerance": 0.05})
    run.assert_passed()
    # The scaler's factor and its overflows are no part of the loss.
    assert max(run.timeline.curve().loss.values()) < 2
    run.assert_resume_parity()
    assert "later steps gave the fault-free run's bits" in run.checks["resume-parity"].summary
    assert not run.result.warnings and [each.name for each in (run.folder / "baselines").iterdir()] == [
        "twin"
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ("unloaded-optimizer", "`optimizer.*: it was saved, and not loaded"),
        ("stale-save", "`ema.1.weight`.*: what was saved is not what the job held; with `ema` restored"),
        ("unsaved-scheduler", "`scheduler.last_epoch`.*: it was not saved"),
        ("unloaded-scaler", r"\(gradient scaler\).*: it was saved, and not loaded"),
        ("unsaved-shadow", "`shadow.0`.*: it was not saved"),
        ("frozen-unseeded", "`model` restored"),
        ("unsaved-position", "were repeats, from step 11 .* with `position` restored"),
    ],
)
def test_what_a_resume_leaves_out_is_named_with_its_cause(resumed, bug, message):
    resumed(bug=bug).assert_fails("resume-parity", match=message)


@pytest.mark.slow
def test_lost_statistics_fail_even_if_the_job_is_stopped_before_its_last_digest(resumed):
    run = resumed(bug="unloaded-buffers")
    run.assert_fails("resume-parity", match="`model.2.running_mean`")
    history = list(store.read_history(run.folder))
    last = {each.replica: each for each in history if isinstance(each, ev.Digest)}.values()
    cut = Timeline(
        run.timeline.plan, [each for each in history if all(each is not one for one in last)], None
    )
    cut.references = run.timeline.references
    assert "lost average" in {failure.kind for failure in assess(cut).failures}


@pytest.mark.slow
def test_a_lost_counter_is_named_by_its_repair(resumed):
    run = resumed(bug="unsaved-warm_up", uses=["warm-up"])
    run.assert_fails("resume-parity", match="with `warm_up` restored")


@pytest.mark.slow
@pytest.mark.parametrize("bug", ["", "unsaved-warm_up"])
def test_a_job_that_does_not_repeat_its_bits_says_so_and_is_warned_of_a_lost_counter(resumed, bug):
    run = resumed(bug=bug, uses=["warm-up", "nondeterministic"])
    assert ("`warm_up` is not after a resume what it was" in "".join(run.result.warnings)) == bool(bug)
    run.assert_passed()
    assert "does not repeat its bits" in run.summary


@pytest.mark.parametrize(
    ("bug", "uses", "said"),
    [
        ("unsaved-random", ["dropout"], "`torch.random`.*it was not saved"),
        ("unsaved-random", [], ""),
        pytest.param("unloaded-random", ["dropout"], "it was saved, and not loaded", marks=pytest.mark.slow),
        pytest.param("loader-draws", ["dropout"], "only the job's noise differs", marks=pytest.mark.slow),
    ],
)
def test_lost_random_state_is_a_warning_if_only_the_noise_differs(resumed, bug, uses, said):
    run = resumed(bug=bug, uses=uses)
    run.assert_passed()
    assert len(run.result.warnings) == len(uses) and re.search(said, "".join(run.result.warnings))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bug", "uses", "said"),
    [
        ("saves-too-soon", ["dropout", "no-random-state"], "learning rate was different.* with `scheduler`"),
        ("unloaded-position", ["dropout", "no-random-state"], "batches were repeats|another batch"),
        ("unloaded-warm_up", ["shadow", "ema-warm-up"], "`shadow`.* with `warm_up` restored"),
    ],
)
def test_a_mistake_fails_behind_other_noise_or_in_an_average_alone(resumed, bug, uses, said):
    resumed(bug=bug, uses=uses).assert_fails("resume-parity", match=said)


def test_going_back_beyond_the_last_checkpoint_fails(resumed):
    resumed(bug="oldest-file").assert_fails(
        "quorum-continuity", match="at step 5, though step 10 had been saved"
    )


@pytest.mark.parametrize("at_step", [11, 14])
@pytest.mark.slow
def test_a_resume_at_the_end_of_an_epoch_repeats_nothing(resumed, at_step):
    run = resumed(at_step, uses=["epochs", "no-reshuffle"], steps=24)
    run.assert_passed()
    assert "0 repeated" in run.checks["data-accounting"].summary


@pytest.mark.slow
def test_a_load_that_a_heal_follows_is_no_resume(full, tmp_path):
    kill = Kill(target="replica:2", at_step=8, phase="before-commit")
    run = full(kill, options={"checkpoints": str(tmp_path / "saves")})
    run.assert_passed()
    assert run.disk_reads and run.checks["resume-parity"].verdict == "skipped"


@pytest.mark.parametrize(("bug", "name"), [("nan", "model.0.weight"), ("nan-shadow", "shadow.0")])
def test_weights_that_are_no_numbers_fail_whatever_is_skipped(full, bug, name):
    run = full(bug=bug, uses=["shadow"], expect={"skip": ["loss-parity", "replica-agreement"]})
    run.assert_fails("loss-parity", match=f"weights are NaN or infinite: `{name}` .* at step 7")


@pytest.mark.parametrize(("steps", "verdict"), [(1000, "inconclusive"), (11, "pass")])
def test_a_job_that_exits_far_short_of_its_length_does_not_pass(full, steps, verdict):
    run = full(options={"own_steps": 10}, steps=steps)
    assert run.verdict == verdict
    assert verdict == "pass" or "exited with status 0 at step 10 of 1,000" in run.summary


@pytest.mark.parametrize(
    ("bug", "message"),
    [("never-commits", "replica 2 never committed"), ("stops-committing", "replica 2 .* after step 8")],
)
@pytest.mark.slow
def test_a_replica_that_does_not_commit_fails_however_short_the_run(full, bug, message):
    run = full(bug=bug, options={"own_steps": 20}, steps=21)
    run.assert_fails("quorum-continuity", match=message)


@pytest.mark.parametrize("bug", ["", "counts-attempts"])
@pytest.mark.slow
def test_a_replica_left_waiting_when_the_others_finish_fails(full, bug):
    run = full(
        Kill(target="replica:2", at_step=3), bug=bug, options={"own_steps": 60, "pause": 0.03}, steps=66
    )
    if not bug:
        return run.assert_passed()
    run.assert_fails("quorum-continuity", match="replica 2 was left waiting for a quorum")


@pytest.mark.slow
def test_a_frozen_replica_s_own_passes_are_no_disagreement(full):
    full(Freeze(target="replica:1", at_step=6, phase="before-commit", duration="2s")).assert_passed()


@pytest.mark.parametrize(
    "faults", [(), (BitFlip(target="replica:1", at_step=9),)], ids=["healthy", "flipped"]
)
def test_the_last_steps_are_compared_when_a_job_with_sampled_digests_exits_by_itself(full, faults):
    run = full(*faults, uses=[], options={"own_steps": 10}, steps=11, digest_every=100)
    assert failed(run) == ({"replica-agreement"} if faults else set())
    assert run.verdict != "inconclusive", run.summary
