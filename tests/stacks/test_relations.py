"""Mistakes that all replicas of a torchft job share, with no replay and no baseline to show them."""

import pytest
from lxml import etree

from support import failed
from trainquake import CollectiveAbort, Kill

FAULTS = (
    CollectiveAbort(target="replica:0", at_step=5),
    Kill(target="replica:2", at_step=9, phase="before-allreduce"),
)


@pytest.fixture
def full(quake):
    def run(bug="", uses=(), **job):
        job = {"workload": "full", "min_replicas": 2, "steps": 14, "restart_delay": 1.5, **job}
        return quake(*FAULTS, bug=bug, options={"uses": uses}, **job)

    return run


@pytest.mark.parametrize(
    "uses",
    [
        ["warm-up", "counts-rounds"],
        pytest.param(["accumulation", "amp", "clipping", "decay", "odds"], marks=pytest.mark.slow),
    ],
)
def test_the_healthy_twin_says_what_it_proved(full, uses):
    run = full(uses=uses)
    run.assert_passed()
    run.assert_gradient_mean()
    assert "proved by relations" in run.summary and not run.result.warnings
    (left_out,) = run.proof.left_out
    assert left_out.startswith("whether losing") and "`attempts`" in left_out
    assert "random" not in run.checks["peer-heal"].summary
    assert etree.parse(run.folder / "junit.xml").xpath("//property[@name='proof']/@value") == [str(run.proof)]


@pytest.mark.parametrize(
    ("bug", "uses", "said"),
    [
        ("divides-by-all", ["clipping"], "is 0.6667 times the mean .* with 2 replicas contributing"),
        pytest.param("keeps-the-gradient", [], "at step [56].* is not the mean", marks=pytest.mark.slow),
    ],
)
def test_a_wrong_gradient_fails_on_all_replicas_alike(full, bug, uses, said):
    run = full(bug, uses)
    run.assert_fails("gradient-mean", match=said)
    assert failed(run) == {"gradient-mean"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bug", "uses"), [("never-zeroes", ["accumulation", "clipping"]), ("zeroes-one-layer", [])]
)
def test_a_gradient_that_is_never_zeroed_fails(quake, bug, uses):
    run = quake(bug=bug, options={"uses": uses}, workload="full", steps=6)
    run.assert_fails("gradient-mean", match="at step 2.* `zero_grad` was not called")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("use", "compared"),
    [
        ("zeroes-in-place", "gradient that was applied"),
        ("assigns-gradients", "gradient that was applied"),
        ("momentum-in-grad", "gradient after the allreduce"),
    ],
)
def test_a_gradient_may_outlive_its_update_if_the_job_sees_to_it(quake, use, compared):
    check = quake(options={"uses": [use]}, workload="full", steps=6).checks["gradient-mean"]
    assert check.verdict == "pass" and compared in check.summary


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bug", "uses", "said"),
    [
        ("schedules-on-abort", [], "`scheduler.last_epoch`.* changed when step [56] was aborted"),
        ("counts-on-abort", ["warm-up"], "`warm_up`.* changed when step [56] was aborted"),
        ("unsaved-warm_up", ["warm-up"], "`warm_up` on replica 2 differs .* after its heal"),
        ("unsaved-warm_up", ["odds"], "`warm_up` on replica 2 differs .* after its heal"),
        ("unsaved-warm_up", ["decay"], "`warm_up` on replica 2 differs .* it had not acted yet"),
    ],
)
def test_state_that_moves_on_an_abort_or_is_not_healed_fails_if_it_matters(full, bug, uses, said):
    full(bug, uses).assert_fails("replica-agreement", match=said)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bug", "how"),
    [
        ("clears-the-optimizer", "emptied"),
        ("rebuilds-the-optimizer", "emptied"),
        ("zeroes-the-momentum", "changed"),
    ],
)
def test_an_optimizer_that_all_replicas_reset_at_a_new_quorum_fails(quake, bug, how):
    run = quake(FAULTS[1], bug=bug, workload="full", min_replicas=2, steps=14, restart_delay=1.5)
    run.assert_fails("replica-agreement", match=f"{how} its optimizer's state before the update of step 9")


@pytest.mark.slow
@pytest.mark.parametrize("use", ["reloads-the-optimizer", "periodic-reset"])
def test_an_optimizer_may_be_reloaded_or_reset_on_a_schedule(full, use):
    full(uses=[use]).assert_passed()


@pytest.mark.slow
def test_a_counter_that_nothing_reads_may_be_lost(full):
    run = full("unsaved-warm_up")
    run.assert_passed()
    assert any(
        "`warm_up`" in line and "changed nothing" in line for line in run.checks["replica-agreement"].evidence
    )


@pytest.mark.slow
def test_a_healer_that_takes_its_donor_s_shard_repeats_its_samples(full):
    full("takes-the-shard").assert_fails("data-accounting", match="it had the same batch as replica [01]")


@pytest.mark.slow
@pytest.mark.parametrize("bug", ["", "divides-by-all"])
def test_micro_batches_and_clipping_by_hand_go_together(full, bug):
    run = full(bug, ["accumulation", "hand-clipping"])
    assert run.checks["gradient-mean"].verdict == ("fail" if bug else "pass")
    assert ("0.6667 times" if bug else "divided by 2") in run.checks["gradient-mean"].summary


@pytest.mark.slow
@pytest.mark.parametrize("bug", ["", "keeps-its-own"])
def test_local_sgd_by_hand_is_held_to_equal_weights(quake, bug):
    job = {"workload": "full", "min_replicas": 2, "steps": 14, "restart_delay": 1.5}
    run = quake(FAULTS[1], bug=bug, options={"uses": ["hand-averaging"]}, **job)
    assert failed(run) == ({"replica-agreement"} if bug else set()), run.summary
