"""A lost counter fails if a longer run would have other updates for it, and only then."""

import sys

import pytest

from trainquake import Kill
from warm_jobs import warm_job

pytestmark = pytest.mark.slow
KILL = Kill(target="all", at_step=12, phase="before-update")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with warm_job([sys.executable, "counting.py", "{run_dir}/ck"], tmp_path_factory.mktemp("job")) as job:
        yield job


@pytest.mark.parametrize(
    "uses",
    [
        "threshold",
        "period",
        "negation",
        "milestones",
        "stages",
        "countdown",
        "clock stages",
        "curriculum",
        "longer curriculum",
    ],
)
def test_a_counter_that_would_move_the_updates_later_fails(job, uses):
    name = "left" if uses == "countdown" else "count"
    job(KILL, uses=uses).assert_fails("resume-parity", match=f"`{name}` is not what .* had not acted yet")


@pytest.mark.parametrize(
    "uses", ["saved threshold", "offset", "phase", "remainder", "ring", "evaluation", "limit"]
)
def test_one_that_is_made_up_for_or_moves_no_update_passes(job, uses):
    run = job(KILL, uses=uses)
    run.assert_passed()
    assert "proved exact" in run.summary


@pytest.mark.parametrize(
    ("uses", "said"),
    [
        ("queue", "made step 10 again with the same input, .* `count`"),
        ("average", "made step 10 again with the same weights, and `average` .* `count`"),
    ],
)
def test_with_no_twin_s_bits_the_steps_that_are_made_twice_show_it(job, uses, said):
    job(KILL, uses=f"clock {uses}").assert_fails("resume-parity", match=said)
    job(KILL, uses=f"clock saved {uses}").assert_passed()


def test_a_scheduler_that_is_built_anew_passes_only_if_it_is_shifted(job):
    job(KILL, uses="shifted").assert_passed()
    job(KILL, uses="unshifted").assert_fails("resume-parity", match="`scheduler.last_epoch`.* may act later")


@pytest.mark.parametrize(
    ("uses", "said"),
    [("left-in-eval", "`model.training` is not"), ("clipping", "`norms` .* a NaN put there")],
)
def test_with_no_twin_s_bits_a_mode_or_a_list_that_is_in_use_fails(job, uses, said):
    job(KILL, uses=f"clock {uses}").assert_fails("resume-parity", match=said)
