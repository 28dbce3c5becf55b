"""Noise is told from data, on a trainer whose inputs never come twice."""

import sys

import pytest

from trainquake import Kill
from warm_jobs import warm_job

pytestmark = pytest.mark.slow
KILL = Kill(target="all", at_step=10, phase="before-update")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with warm_job([sys.executable, "noisy.py", "{run_dir}/ck"], tmp_path_factory.mktemp("job")) as job:
        yield job


@pytest.mark.parametrize(
    ("uses", "bug", "verdict", "said"),
    [
        ("labelled", "", "pass", "proved exact"),
        ("labelled", "order", "fail", "with `order_seed` restored"),
        ("unlabelled", "", "pass", "proved exact"),
        ("unlabelled", "order", "inconclusive", "samples cannot be recognised"),
        ("sampling", "", "pass", "proved exact"),
        ("sampling", "sampler", "fail", "with `sampler` restored"),
        # Its targets are noise, which a restart draws again from its seed.
        ("denoising", "", "pass", "exact but for the noise"),
        ("denoising", "position", "fail", "repeats"),
    ],
)
def test_only_the_data_has_to_be_restored(job, uses, bug, verdict, said):
    run = job(KILL, uses=uses, bug=bug)
    assert run.verdict == verdict and said in run.summary, run.summary


@pytest.mark.parametrize(("step", "bug", "verdict"), [(14, "", "pass"), (10, "position", "fail")])
def test_an_epoch_that_gets_the_first_one_s_noise_again_is_no_repeat(job, step, bug, verdict):
    """The save of step 12 is at an epoch's end, so the inputs that follow are those of step 1."""
    run = job(Kill(target="all", at_step=step, phase="before-update"), uses="in-order", bug=bug)
    assert run.verdict == run.checks["data-accounting"].verdict == verdict, run.summary


@pytest.fixture(scope="module")
def mixing(tmp_path_factory):
    with warm_job([sys.executable, "mixing.py", "{run_dir}/ck"], tmp_path_factory.mktemp("mixing")) as job:
        yield lambda **variables: job(Kill(target="all", at_step=12, phase="before-update"), **variables)


@pytest.mark.parametrize("uses", ["weights", "ahead evaluation"])
def test_odds_that_begin_again_are_no_noise(mixing, uses):
    """No one number tells both pairs of odds apart."""
    odds = "0.05 0.45" if uses == "weights" else "0.55 0.95"
    mixing(uses=uses, odds=odds, bug="schedule").assert_fails("resume-parity", match="another batch")
    healthy = mixing(uses=uses, odds=odds)
    assert healthy.verdict == "pass" and "exact but for the noise" in healthy.summary, healthy.summary


@pytest.mark.parametrize("uses", ["loader", "loader worker"])
def test_a_loader_s_choices_show_their_odds_and_may_be_drawn_again(mixing, uses):
    mixing(uses=uses, odds="0.4 0.9", bug="schedule").assert_fails("resume-parity", match="another batch")
    healthy = mixing(uses=uses, odds="0.4 0.9")
    assert healthy.verdict == "pass" and "exact but for the noise" in healthy.summary, healthy.summary


@pytest.mark.parametrize("rows", ["32", "200"])
def test_each_stream_of_a_batch_has_its_own_epochs(mixing, rows):
    """With 200 rows, the first stream is still in its first epoch at the end."""
    mixing(uses="streams", rows=rows, bug="shuffle").assert_fails("data-accounting", match="were repeats")
    healthy = mixing(uses="streams", rows=rows)
    assert healthy.verdict == healthy.checks["data-accounting"].verdict == "pass", healthy.summary
