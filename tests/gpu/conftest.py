"""Every GPU path that one GPU can exercise: `make test-gpu`.

With TRAINQUAKE_TEST_DEVICE=cpu the same bodies run on the CPU, each GPU fault replaced by its nearest kin.
"""

import os

import pytest

from trainquake import Profile
from trainquake.backends.abilities import gpu_here

ON_CPU = os.environ.get("TRAINQUAKE_TEST_DEVICE") == "cpu"
NO_GPU = "this machine has no GPU, so no GPU path was tested"


def pytest_terminal_summary(terminalreporter):
    if any(NO_GPU in str(report.longrepr) for report in terminalreporter.stats.get("skipped", ())):
        terminalreporter.line(f"SKIPPED: {NO_GPU}", yellow=True)


@pytest.fixture(autouse=True)
def device():
    """As torch names it."""
    import torch

    if ON_CPU:
        return "cpu"
    if gpu_here() and not torch.cuda.is_available():
        pytest.fail(f"this machine has a GPU, and torch {torch.__version__} cannot use it", pytrace=False)
    if not torch.cuda.is_available():
        pytest.skip(NO_GPU)
    return "cuda"


@pytest.fixture
def one_gpu(device):
    """A profile whose replicas all share the first GPU."""
    import torch

    if device == "cpu":
        return Profile(baseline_runs=1)
    chosen = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    local = {"hosts_per_gpu": 2, "gpus": None if chosen else [0]}
    return Profile(device="rocm" if torch.version.hip else "cuda", baseline_runs=1, local=local)
