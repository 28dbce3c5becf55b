"""A replica's collectives fail every 180 s. The profile says how far to compress the schedule."""


def assert_survived(run):
    run.assert_quorum_continuity()
    run.assert_recovery_time()
    run.assert_loss_parity()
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
    assert_survived(chaos.run("rccl-error-every-180s", time_scale=chaos.profile.time_scale))
