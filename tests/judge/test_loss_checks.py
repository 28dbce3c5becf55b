"""`loss-parity`, on modelled histories."""

import msgspec
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from histories import Model, loss_at, scaled
from trainquake.history import events as ev
from trainquake.history.store import Curve


@given(st.floats(0.7, 1.4))
def test_loss_parity_holds_within_the_floor_on_both_sides(factor):
    assume(abs(abs(1 / factor - 1) - 0.05) > 1e-3)
    found = Model().train(50).end().check("loss-parity", curves=[scaled(factor)])
    assert found.verdict == ("pass" if abs(1 / factor - 1) < 0.05 else "fail")


def test_auto_is_three_standard_deviations_over_the_seeds():
    found = Model().train(50).end().check("loss-parity", curves=[scaled(1), scaled(1.04), scaled(0.96)])
    assert found.figures["tolerance"] == pytest.approx(0.12)


@pytest.mark.parametrize(
    ("curves", "message"),
    [
        ([scaled(1, steps=30)], "no loss for 20 steps"),
        ([scaled(1), scaled(1.6), scaled(0.4)], "learned nothing"),
    ],
)
def test_a_baseline_that_could_not_show_a_difference_is_inconclusive(curves, message):
    found = Model().train(50).end().check("loss-parity", curves=curves)
    assert found.verdict == "inconclusive"
    assert message in found.summary


@pytest.mark.parametrize(
    ("sync", "refusals", "verdict"), [("local-sgd", 3, "pass"), ("local-sgd", 0, "fail"), ("ddp", 3, "fail")]
)
def test_only_refused_syncs_can_put_a_job_ahead_of_its_baseline(sync, refusals, verdict):
    behind = Curve(0, {step: loss_at(step - 3) for step in range(1, 100)})
    model = Model(sync=sync).train(refusals, refusing={0, 1, 2}).train(50).end()
    assert model.check("loss-parity", curves=[behind]).verdict == verdict


@pytest.mark.parametrize(
    ("fragments", "refusals", "verdict"), [(2, 3, "pass"), (2, 0, "fail"), (1, 3, "fail")]
)
def test_only_refused_fragments_can_put_a_job_behind_its_baseline(fragments, refusals, verdict):
    ahead = Curve(0, {step: loss_at(step + 3) for step in range(-3, 100)})
    model = Model(sync="diloco").train(refusals, refusing={0, 1, 2}).train(50).end()
    for event in model.events:
        if isinstance(event, ev.Ready):
            event.fragments = fragments
    assert model.check("loss-parity", curves=[ahead]).verdict == verdict


@pytest.mark.parametrize(
    ("before", "after", "verdict"), [(1.03, 1.07, "pass"), (1, 1.07, "fail"), (1.03, 1.2, "fail")]
)
def test_two_runs_that_differ_before_the_fault_may_differ_somewhat_more_after_it(before, after, verdict):
    model = Model(orchestrator="none").train(20).kill(2).train(30).end()
    other = Curve(0, {step: loss_at(step) * (before if step <= 20 else after) for step in range(1, 100)})
    assert model.check("loss-parity", curves=[other]).verdict == verdict


def test_min_loss_drop():
    verdicts = [Model(min_loss_drop=drop).train(50).end().check("loss-parity").verdict for drop in (0.4, 0.6)]
    assert verdicts == ["pass", "fail"]


def test_an_absent_replica_is_left_out_of_the_baseline_too():
    model = Model(orchestrator="none").kill(2).train(50).end()
    by_replica = {step: {0: loss_at(step), 1: loss_at(step), 2: 2 * loss_at(step)} for step in range(1, 99)}
    uneven = msgspec.structs.replace(scaled(4 / 3), by_replica=by_replica)
    assert model.check("loss-parity", curves=[uneven]).figures["widest_gap"] == pytest.approx(0)


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.2, "fail")])
def test_one_replica_s_held_out_loss_is_judged_though_the_mean_would_hide_it(factor, verdict):
    model = Model(replicas=6)
    for step in range(10, 60, 10):
        model.train(10)
        for replica in range(6):
            model.add(ev.HeldOut, replica, loss=loss_at(step) * (factor if replica == 4 and step > 30 else 1))
    reference = scaled(1)
    reference.held_out_by_replica = {
        step: dict.fromkeys(range(6), loss_at(step)) for step in range(10, 60, 10)
    }
    found = model.end().check("loss-parity", curves=[reference])
    assert found.verdict == verdict
    assert (
        "held-out loss of replica 4" if verdict == "fail" else "held-out loss was within"
    ) in found.summary


@pytest.mark.parametrize(("refusals", "step", "verdict"), [(1, 10, "pass"), (0, 10, "fail"), (1, 40, "fail")])
def test_a_refused_fragment_may_put_the_first_held_out_loss_behind(refusals, step, verdict):
    model = Model(sync="diloco").train(refusals, refusing={0, 1, 2}).train(step)
    model.add(ev.HeldOut, 0, loss=1.5 * loss_at(step))
    for event in model.train(50 - step).end().events:
        if isinstance(event, ev.Ready):
            event.fragments = 2
    reference = scaled(1)
    reference.held_out_by_replica = {at: {0: loss_at(at)} for at in range(10, 60, 10)}
    assert model.check("loss-parity", curves=[reference]).verdict == verdict


@pytest.mark.parametrize(
    ("absent", "pace", "verdict"), [(1, 0.7, "pass"), (0, 0.7, "fail"), (1, 0.3, "fail")]
)
def test_a_job_may_be_behind_by_the_batches_of_an_absent_replica(absent, pace, verdict):
    model = Model(orchestrator="none")
    (model.kill(2) if absent else model).train(100).end()
    for event in model.events:
        if isinstance(event, ev.StepEnded):
            event.loss = loss_at(pace * event.step / 4)
    reference = Curve(0, {step: loss_at(step / 4) for step in range(1, 101)})
    assert model.check("loss-parity", curves=[reference]).verdict == verdict
