"""AMD's two campaigns. A CPU runs their twins; GPUs run them whole, if the backend is the campaign's own."""

import pytest


@pytest.mark.many_gpus
@pytest.mark.parametrize(("backend", "floor"), [("slurm", 8), ("kubernetes", 30)])
def test_campaign(chaos, backend, floor):
    profile = chaos.profile
    on_cpu = (profile.backend, profile.device) == ("local", "cpu")
    if not on_cpu and (profile.backend != backend or profile.device == "cpu"):
        chaos.skip(f"it is for GPUs on {backend}, and its twin for the local CPU")
    run = chaos.run(f"campaign-{backend}" + "-cpu" * on_cpu)
    run.assert_passed()
    run.assert_peer_heal()
    run.assert_loss_parity()
    assert min(len(quorum.replicas) for quorum in run.quorums) >= floor
