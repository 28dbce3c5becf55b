"""A replica's own collectives abort every 180 s. The profile says how far to compress the schedule."""


def test_each_rccl_abort_leads_to_a_restart_and_a_heal(chaos):
    run = chaos.run("rccl-every-180s", time_scale=chaos.profile.time_scale)
    run.assert_quorum_continuity()
    run.assert_recovery_time()
    run.assert_loss_parity()
    run.assert_peer_heal()
    assert len(run.faults) >= 4
    for fault in run.faults:
        assert fault.recovery.restart is not None
        assert fault.recovery.phases["heal"] > 0
