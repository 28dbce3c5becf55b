"""Faults in RCCL, the GPU and the NIC. They skip where there is none, and have never run on AMD hardware."""

import pytest

from trainquake import GpuError, GpuHang, Job, RcclAsyncError, RcclDelay, RcclError, RcclHang, RdmaError

JOB = Job(replicas=3, min_replicas=2, sync="ddp")
VICTIM = {"target": "replica:2", "at_step": 6}


def assert_back_in_step(run):
    run.assert_quorum_continuity()
    run.assert_recovery_time()
    run.assert_blast_radius()
    run.assert_replica_agreement()


@pytest.mark.smoke
def test_rccl_fails_between_the_replicas(chaos):
    """The next allreduce after that phase is torchft's."""
    where = {**VICTIM, "phase": "before-allreduce", "operation": "allreduce", "when": "after-recovery"}
    assert_back_in_step(chaos.run(JOB, *(kind(**where) for kind in (RcclError, RcclAsyncError, RcclHang))))


@pytest.mark.many_gpus
def test_rccl_fails_inside_a_replica(chaos):
    """Under DiLoCo, the next call after a commit is between the replica's own ranks. Nothing catches that."""
    ranks = max(2, chaos.profile.job.ranks_per_replica or 1)
    job = Job(replicas=3, min_replicas=2, ranks_per_replica=ranks, sync="diloco")
    run = chaos.run(job, RcclError(**VICTIM, phase="after-commit"))
    assert_back_in_step(run)
    run.assert_peer_heal()


def test_slow_rccl_only_slows_the_job(chaos, past_heartbeat):
    run = chaos.run(JOB, RcclDelay(**VICTIM, duration=past_heartbeat))
    assert_back_in_step(run)
    assert not run.crashes


@pytest.mark.smoke
def test_a_gpu_error_leads_to_a_restart_and_a_heal(chaos):
    run = chaos.run(JOB, GpuError(**VICTIM))
    assert_back_in_step(run)
    run.assert_peer_heal()
    assert run.faults[0].recovery.restart is not None


def test_a_hung_gpu_is_left_behind_and_comes_back(chaos, past_join):
    assert_back_in_step(chaos.run(JOB, GpuHang(**VICTIM, duration=past_join)))


@pytest.mark.smoke
def test_a_nic_fails_for_a_moment(chaos):
    if chaos.profile.device == "cpu":
        chaos.skip("Gloo uses no RDMA")
    assert_back_in_step(chaos.run(JOB, RdmaError(**VICTIM, phase="before-allreduce")))
