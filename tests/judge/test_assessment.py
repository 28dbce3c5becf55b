"""Which reference runs are made must not depend on the moment at which a job was stopped."""

from trainquake.history.references import Outcome, StepDigests
from trainquake.judge.outcome.assessment import noise_differs


def outcome(*states):
    """With one state of a generator for each step, or None for a step that has no digest."""
    parts = ({"torch.random (random state)": state} if state else {} for state in states)
    return Outcome(steps={step: {"rank 0": StepDigests(parts=own)} for step, own in enumerate(parts, 1)})


def test_a_generator_differs_only_at_a_step_where_both_runs_have_read_it():
    twin = outcome("a", "b", "c")
    assert noise_differs(outcome("a", "b", "a"), twin)
    assert not noise_differs(outcome("a", "b", None), twin)
    assert not noise_differs(twin, outcome("a", None, "c"))
