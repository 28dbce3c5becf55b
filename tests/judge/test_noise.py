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
        # Its targets are noise, which a restart draws again from its seed.
        ("denoising", "", "pass", "exact but for the noise"),
        ("denoising", "position", "fail", "repeats"),
    ],
)
def test_only_the_data_has_to_be_restored(job, uses, bug, verdict, said):
    run = job(KILL, uses=uses, bug=bug)
    assert run.verdict == verdict and said in run.summary, run.summary
