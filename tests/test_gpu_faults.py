"""The GPU faults. All but the first need a GPU, and have never been run."""

import pytest

from support import events
from trainquake import GpuError, GpuHang, Profile, RcclError, Unsupported
from trainquake.backends.abilities import gpu_here
from trainquake.history import events as ev

needs_a_gpu = pytest.mark.skipif(gpu_here() is None, reason="this machine has no GPU")


@pytest.fixture
def on_gpus(quake):
    job = {"workload": "tiny-llama", "replicas": 2, "env": {}, "timeouts": {"collective": 20, "start": 300}}
    return lambda fault: quake(fault, profile=Profile(device=gpu_here()), expect={"max_recovery": 200}, **job)


@pytest.mark.parametrize("kind", [GpuError, GpuHang])
def test_they_are_refused_without_a_gpu(quake, kind):
    with pytest.raises(Unsupported, match="needs a GPU"):
        quake(kind(at_step=1))


@needs_a_gpu
def test_a_gpu_error_takes_the_rank_down(on_gpus):
    run = on_gpus(GpuError(target="replica:1", at_step=4))
    run.assert_passed()
    assert run.faults[0].recovery.restart == "cold"


@needs_a_gpu
def test_a_gpu_hang_holds_the_step_and_lets_go(on_gpus):
    run = on_gpus(GpuHang(target="replica:1", at_step=4, duration="3s"))
    run.assert_passed()
    (ended,) = events(run, ev.FaultEnded)
    assert ended.t - run.faults[0].at > 1.5


@needs_a_gpu
def test_torch_reacts_to_an_error_inside_the_library(on_gpus):
    run = on_gpus(RcclError(target="replica:1", at_step=4, phase="before-allreduce"))
    run.assert_recovery_time()
    assert any(not vote.committed for vote in events(run, ev.Vote))
