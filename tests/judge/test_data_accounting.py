"""`data-accounting`, on modelled histories."""

import pytest

from histories import Model
from trainquake.history import events as ev
from trainquake.history.outcomes import outcome_of
from trainquake.judge.running import run_check


def ids_by_step(model, position_of):
    """Each replica reads its half of 200 samples in order, ten to a step, from where `position_of` says."""
    step = {}
    for event in model.events:
        if isinstance(event, ev.StepStarted):
            step[event.replica] = event.max_step
        elif isinstance(event, ev.Contribution):
            start = 100 * event.replica + 10 * (position_of(step[event.replica], event.attempt) % 10)
            event.samples = tuple(range(start, start + 10))
    return model


def resumed(saved, killed, steps, starts_over):
    model = Model(replicas=2, orchestrator="checkpoint-restart").train(killed).kill(0).kill(1)
    model.start(0, saved).start(1, saved).train(steps).end()
    return ids_by_step(model, lambda step, life: step - saved * life * starts_over).timeline()


def twin_of(steps):
    return outcome_of(ids_by_step(Model(replicas=2).train(steps).end(), lambda step, life: step).timeline())


@pytest.mark.parametrize(
    ("saved", "killed", "steps", "starts_over", "verdict"),
    [
        (10, 10, 15, False, "pass"),
        (10, 10, 5, False, "pass"),
        (10, 13, 5, False, "pass"),
        (20, 20, 5, False, "pass"),
        (8, 9, 16, False, "pass"),
        (6, 6, 15, True, "fail"),
        (6, 8, 4, True, "fail"),
        (16, 16, 4, True, "fail"),
        # One or two steps before an epoch's end.
        (8, 8, 4, True, "fail"),
        (9, 9, 3, True, "fail"),
        (19, 19, 3, True, "fail"),
    ],
)
def test_an_epoch_s_end_is_told_from_data_that_starts_over(saved, killed, steps, starts_over, verdict):
    run = resumed(saved, killed, steps, starts_over)
    run.references.twin = twin_of(saved + steps + 3)
    assert run_check("data-accounting", run).verdict == verdict


def test_samples_that_come_again_are_not_judged_without_a_fault_free_run():
    found = run_check("data-accounting", resumed(10, 10, 15, False))
    assert found.verdict == "inconclusive" and "whether an epoch had ended" in found.summary
