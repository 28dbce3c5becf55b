"""`data-accounting`, on modelled histories."""

import random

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


def judged_by_batches(twins, own, saved):
    """Of one replica that is resumed from that step, and whose twin has other batches."""

    def given(model, batches):
        for event in model.end().events:
            if isinstance(event, ev.StepStarted):
                step = event.max_step
            elif isinstance(event, ev.Contribution):
                event.samples = tuple(batches[step])
        return model.timeline()

    model = Model(replicas=1, orchestrator="checkpoint-restart").train(saved).kill(0).start(0, saved)
    run = given(model.train(len(own) - saved), own)
    run.references.twin = outcome_of(given(Model(replicas=1).train(len(twins)), twins))
    return run_check("data-accounting", run).verdict


def shuffled(samples, epochs):
    """Batches of four. Each epoch is a seed, and how many batches it has."""
    orders = ((random.Random(seed).sample(samples, len(samples)), count) for seed, count in epochs)
    return [order[4 * place :][:4] for order, count in orders for place in range(count)]


@pytest.mark.parametrize("seed", [0, 100, 200])
def test_epochs_that_drop_their_last_samples_may_be_shuffled_otherwise(seed):
    twins = shuffled(range(23), [(seed + epoch, 5) for epoch in range(30)])
    other = shuffled(range(23), [(seed + 50 + epoch, 5) for epoch in range(30)])
    assert judged_by_batches(twins, twins[:10] + other[10:], saved=7) == "pass"
    assert judged_by_batches(twins, twins[:7] + other[7:], saved=7) == "fail"


def test_an_epoch_that_ends_at_a_random_step_may_end_sooner():
    twins = shuffled(range(60), [(0, 12), (1, 12), (2, 12)])
    sooner = shuffled(range(60), [(0, 10), (3, 13), (4, 13)])
    assert judged_by_batches(twins, sooner, saved=5) == "pass"
    assert judged_by_batches(twins, twins[:5] + twins[:-5], saved=5) == "fail"


@pytest.mark.parametrize("lengths", [(3, 8), (7, 9), (4, 100)])
@pytest.mark.parametrize("lost", [0, 1])
def test_a_shuffle_may_be_lost_in_either_of_two_streams(lengths, lost):
    def stream(which, seed):
        samples = range(1000 * which, 1000 * which + 4 * lengths[which])
        return shuffled(samples, [(seed + epoch, lengths[which]) for epoch in range(14)])[:40]

    def joined(other_from):
        parts = [stream(which, 0)[:at] + stream(which, 50)[at:] for which, at in enumerate(other_from)]
        return [first + second for first, second in zip(*parts, strict=True)]

    saved, twins = 19, joined([40, 40])
    next_epochs = [-(-saved // length) * length for length in lengths]
    assert judged_by_batches(twins, joined(next_epochs), saved) == "pass"
    next_epochs[lost] = saved
    assert judged_by_batches(twins, joined(next_epochs), saved) == "fail"


def give_samples(model, position):
    """Gives each contribution four ids, from `position(replica, attempt, how many it has sent, step)`."""
    sent, step = {}, {}
    for event in model.end().events:
        replica_id = getattr(event, "replica", None), getattr(event, "attempt", None)
        if isinstance(event, ev.StepStarted):
            step[replica_id] = event.max_step
        elif isinstance(event, ev.Contribution):
            sent[replica_id] = sent.get(replica_id, -1) + 1
            first = position(*replica_id, sent[replica_id], step[replica_id])
            event.samples = tuple(range(4 * first, 4 * first + 4))
    return model.timeline()


def with_samples(model, position):
    run = give_samples(model, position)
    run.references.twin = outcome_of(give_samples(Model().train(30), position))
    return run_check("data-accounting", run)


def faulted(**expect):
    return Model(**expect).train(10).kill(2).train(1, refusing=(0, 1)).train(2).start(2).train(10)


def test_samples_are_counted_by_replica_and_by_fault():
    found = with_samples(
        faulted(), lambda replica, attempt, sent, step: 1000 * replica + 100 * attempt + sent
    )
    assert found.verdict == "pass"
    assert found.figures["by_replica"]["0"] == {"trained": 88, "repeated": 0, "dropped": 4}
    assert found.figures["by_replica"]["2"] == {"trained": 76, "repeated": 0, "dropped": 4}
    assert found.figures["by_fault"] == {"kill(replica:2) at step 11": {"dropped": 12}}
    strict = with_samples(
        faulted(max_dropped="1%"),
        lambda replica, attempt, sent, step: 1000 * replica + 100 * attempt + sent,
    )
    assert "12 samples were dropped" in strict.summary and strict.verdict == "fail"


@pytest.mark.parametrize(
    ("position", "verdict", "said"),
    [
        (lambda replica, _, sent, step: 3 * step + replica, "pass", "0 repeated"),
        (lambda replica, _, sent, step: 3 * sent + replica, "fail", "from step 14 on replica 2"),
        (lambda replica, _, sent, step: step, "fail", "from step 1 on replica 1"),
        (lambda replica, _, sent, step: 3 * (step % 6) + replica, "pass", "0 repeated"),
        (lambda replica, _, sent, step: 3 * ((step - 1) % 10) + replica, "pass", "0 repeated"),
        (lambda replica, _, sent, step: replica, "pass", "0 repeated"),
        (
            lambda replica, replica_id, sent, step: 3 * (sent if replica_id and sent > 1 else step) + replica,
            "fail",
            "on replica 2",
        ),
        (
            lambda replica, replica_id, sent, step: 3 * (sent if replica_id else (step - 1) % 12) + replica,
            "pass",
            "0 repeated",
        ),
    ],
    ids=[
        "healed position",
        "position reset",
        "one shard for all",
        "several epochs",
        "a refusal between epochs",
        "one batch for ever, as with no fault",
        "reset after a prefetched batch",
        "reset just as an epoch begins",
    ],
)
def test_repeats(position, verdict, said):
    found = with_samples(faulted(), position)
    assert found.verdict == verdict and said in found.summary


def test_with_a_limit_on_repeats_no_epoch_is_assumed():
    found = with_samples(faulted(max_repeated="1%"), lambda replica, _, sent, step: 3 * (step % 6) + replica)
    assert found.verdict == "fail" and "from step 7" in found.summary


@pytest.mark.parametrize(("starts_over", "verdict"), [(False, "pass"), (True, "fail")])
def test_a_batch_that_comes_again_by_chance_hides_no_other(starts_over, verdict):
    def position(replica, attempt, sent, step):
        return 0 if (replica, step) == (1, 3) else 3 * (sent if starts_over else step) + replica

    assert with_samples(faulted(), position).verdict == verdict
