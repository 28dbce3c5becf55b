"""A replica's collectives fail every 180 s. The profile says how far to compress the schedule."""

import pytest

pytestmark = pytest.mark.many_gpus


def fits_llama_3_8b(chaos):
    return chaos.profile.device != "cpu" and chaos.profile.job.workload == "titan"


def assert_survived(run):
    run.assert_quorum_continuity()
    run.assert_recovery_time()
    run.assert_peer_heal()
    assert len(run.faults) >= 4


def test_each_rccl_abort_leads_to_a_restart_and_a_heal(chaos):
    run = chaos.run("rccl-every-180s", time_scale=chaos.profile.time_scale)
    assert_survived(run)
    for fault in run.faults:
        assert fault.recovery.restart is not None
        assert fault.recovery.phases["heal"] > 0


def test_errors_inside_rccl_are_survived(chaos):
    """Skips on a CPU. An error in torchft's own allreduce costs a step, and any other a restart."""
    if fits_llama_3_8b(chaos):
        chaos.skip("the run of Llama 3 8B has these errors too")
    assert_survived(chaos.run("rccl-error-every-180s", time_scale=chaos.profile.time_scale))


def test_llama_3_8b_learns_through_rccl_failures(chaos):
    if not fits_llama_3_8b(chaos):
        chaos.skip("it is for TorchTitan on GPUs")
    run = chaos.run("llama3-8b-every-180s", time_scale=chaos.profile.time_scale)
    assert_survived(run)
    run.assert_loss_parity()
