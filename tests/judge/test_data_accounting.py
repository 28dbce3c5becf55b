"""`data-accounting`, on modelled histories."""

import pytest

from histories import Model
from trainquake.history import events as ev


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


@pytest.mark.parametrize(
    ("saved", "killed", "steps", "starts_over", "verdict"),
    [
        (10, 10, 15, False, "pass"),
        (10, 13, 5, False, "pass"),
        (20, 20, 5, False, "pass"),
        (8, 9, 16, False, "pass"),
        (10, 10, 5, False, "inconclusive"),
        (6, 6, 15, True, "fail"),
        (6, 8, 4, True, "fail"),
        (16, 16, 4, True, "fail"),
    ],
)
def test_an_epoch_s_end_is_told_from_data_that_starts_over(saved, killed, steps, starts_over, verdict):
    model = Model(replicas=2, orchestrator="checkpoint-restart").train(killed).kill(0).kill(1)
    model.start(0, saved).start(1, saved).train(steps).end()
    ids_by_step(model, lambda step, life: step - saved * life * starts_over)
    assert model.check("data-accounting").verdict == verdict
