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
