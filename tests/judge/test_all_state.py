"""A trainer with an EMA, buffers, a scaler and a data loader: each mistake is named, and its twin passes."""

import pytest

from support import failed
from trainquake import CollectiveAbort, Freeze, Kill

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
    assert "`model` (running statistics)" in heal and "could not compare `position`" in heal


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


@pytest.mark.parametrize("bug", ["", "unloaded-outer"])
def test_an_outer_optimizer_is_named_as_such(full, bug):
    run = full(KILL, bug=bug, sync="diloco", uses=["batch-norm", "dropout"])
    if not bug:
        return run.assert_passed()
    for name in CHECKED:
        run.assert_fails(name, match=r"`outer.*\(outer optimizer\).*it was sent, and not loaded")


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


@pytest.mark.parametrize(("uses", "why"), [("random-batches", "at random"), ("one-batch", "come again")])
def test_batches_that_cannot_be_told_apart_raise_no_alarm(full, uses, why):
    run = full(KILL, uses=[uses])
    run.assert_passed()
    assert run.checks["data-accounting"].verdict == "skipped" and why in run.checks["data-accounting"].summary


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
    assert "3 redone steps gave the same bits" in run.checks["resume-parity"].summary
    assert not run.result.warnings and not (run.folder / "twin.json").exists()


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ("unloaded-optimizer", "`optimizer.*: it was saved, and not loaded"),
        ("unsaved-scheduler", "`scheduler.last_epoch`.*: it was not saved"),
        ("stale-save", "`ema.1.weight`.*: what was saved is not what the job held"),
        ("unloaded-random", "`torch.random` .*: it was saved, and not loaded"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("unloaded-scaler", r"\(gradient scaler\).*: it was saved, and not loaded"),
                ("unloaded-buffers", "`model.2.running_mean`"),
                ("unsaved-shadow", "`shadow.0`.*: it was not saved"),
                ("frozen-unseeded", "`model.0.weight`"),
                ("unsaved-position", "step 11, redone .* was given another batch"),
                ("loader-draws", "step 11, redone .* `torch.random` .* drawn from before the step"),
            ]
        ),
    ],
)
def test_what_a_resume_leaves_out_is_named_with_its_cause(resumed, bug, message):
    resumed(bug=bug).assert_fails("resume-parity", match=message)


@pytest.mark.parametrize(("uses", "verdict"), [([], "fail"), (["nondeterministic"], "pass")])
def test_a_counter_that_the_probe_cannot_see_shows_in_the_redone_steps(resumed, uses, verdict):
    found = resumed(bug="unsaved-warm_up", uses=["warm-up", *uses]).checks["resume-parity"]
    assert found.verdict == verdict
    assert ("such as a counter" if verdict == "fail" else "not deterministic") in found.summary


@pytest.mark.parametrize("uses", [["dropout"], []])
def test_random_state_that_was_never_saved_is_a_warning_if_the_steps_draw_from_it(resumed, uses):
    run = resumed(bug="unsaved-random", uses=uses)
    run.assert_passed()
    assert sum("`torch.random`" in each for each in run.result.warnings) == len(uses)


def test_a_save_before_the_scheduler_s_step_fails_though_random_state_is_not_saved(resumed):
    run = resumed(bug="saves-too-soon", uses=["dropout", "no-random-state"])
    run.assert_fails("resume-parity", match="it was saved before its step had updated it")


@pytest.mark.slow
def test_a_lost_counter_that_moves_only_the_ema_fails(resumed):
    run = resumed(bug="unloaded-warm_up", uses=["shadow", "ema-warm-up"])
    run.assert_fails("resume-parity", match=r"step 12, redone .* other bits in `shadow`")


@pytest.mark.slow
def test_another_batch_is_a_warning_where_the_bits_cannot_be_compared(resumed):
    run = resumed(bug="unloaded-position", uses=["dropout", "no-random-state"])
    assert any("step 11 was given another batch" in each for each in run.result.warnings)


def test_going_back_beyond_the_last_checkpoint_fails(resumed):
    resumed(bug="oldest-file").assert_fails(
        "quorum-continuity", match="at step 5, though step 10 had been saved"
    )


@pytest.mark.parametrize("at_step", [11, 14])
def test_a_resume_at_the_end_of_an_epoch_repeats_nothing(resumed, at_step):
    run = resumed(at_step, uses=["epochs", "no-reshuffle"], steps=24)
    run.assert_passed()
    assert "0 repeated" in run.checks["data-accounting"].summary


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
