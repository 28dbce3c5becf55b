"""Real jobs of two replicas on one GPU."""

import importlib.util

import pytest

import trainquake
from support import events
from trainquake import (
    BitFlip,
    CollectiveAbort,
    CollectiveDelay,
    CollectiveError,
    CollectiveHang,
    Expect,
    GilHold,
    GpuError,
    GpuHang,
    Job,
    Kill,
    Oom,
    RaiseException,
    RcclAsyncError,
    RcclDelay,
    RcclError,
    RcclHang,
    Scenario,
)
from trainquake.history import events as ev

pytestmark = pytest.mark.gpu

AIM = {"target": "replica:1", "at_step": 4}
TIMEOUTS = {"heartbeat": "2s", "collective": "5s", "join": "8s", "quorum": "5m", "start": "3m"}
ON_A_CPU = {
    GpuError: RaiseException,
    GpuHang: GilHold,
    RcclError: CollectiveError,
    RcclAsyncError: CollectiveAbort,
    RcclHang: CollectiveHang,
    RcclDelay: CollectiveDelay,
}


@pytest.fixture
def fault(device):
    """`group` is where the stand-in acts. A real fault finds its group by its phase."""

    def make(kind, group="replicas", **keys):
        if device != "cpu":
            return kind(**{**AIM, **keys})
        stand_in = ON_A_CPU[kind]
        return stand_in(**{**AIM, **keys}, **({"group": group} if "group" in stand_in.model_fields else {}))

    return make


@pytest.fixture
def train(one_gpu, tmp_path):
    def run(*faults, between="gloo", parity=False, options=None, **job):
        between = "gloo" if one_gpu.device == "cpu" else between
        options = {"layers": 1, "process_group": between, **(options or {})}
        job = Job(**{"steps": 10, "timeouts": TIMEOUTS, **job}, replicas=2, min_replicas=2, options=options)
        skip = [] if parity else ["loss-parity"]
        scenario = Scenario(
            job=job, faults=faults, expect=Expect(skip=skip, max_stall="1m", max_recovery="3m")
        )
        run = trainquake.run(scenario, out=tmp_path / "run", profile=one_gpu)
        logs = "".join(log.read_text() for log in run.folder.glob("logs/*"))
        if between == "nccl" and not run.steps and "Duplicate GPU detected" in logs:
            pytest.skip("this RCCL or NCCL lets no two replicas share a GPU, whatever NCCL_HOSTID says")
        assert {each.device for each in events(run, ev.Ready)} == {one_gpu.device}, run.summary
        assert {each.group.lower() for each in events(run, ev.Joined)} == {f"processgroup{between}"}
        return run

    return run


def assert_restarted_and_healed(run):
    run.assert_passed()
    run.assert_peer_heal()
    run.assert_replica_agreement()
    assert {crash.replica for crash in run.crashes} == {1}
    assert all(fault.recovery.restart is not None for fault in run.faults)


@pytest.mark.parametrize(("sync", "between"), [("ddp", "gloo"), ("diloco", "gloo"), ("ddp", "nccl")])
def test_a_kill_and_a_heal(train, sync, between):
    kill = Kill(**AIM, phase="before-allreduce")
    run = train(kill, sync=sync, sync_every=2, between=between, parity=(sync, between) == ("ddp", "gloo"))
    assert_restarted_and_healed(run)
    assert not run.result.warnings


def test_a_resume_from_disk(train):
    run = train(Kill(**AIM, phase="before-allreduce"), orchestrator="checkpoint-restart", checkpoint_every=2)
    run.assert_passed()
    run.assert_resume_parity()


def test_a_flipped_bit_shows_in_the_digests(train):
    train(BitFlip(**AIM, phase="after-commit")).assert_fails("replica-agreement", match="parameters")


def test_running_out_of_memory(train):
    run = train(Oom(**AIM))
    assert_restarted_and_healed(run)
    assert "memory" in run.crashes[0].cause.lower()


def test_a_gpu_error_takes_the_rank_down(train, fault):
    assert_restarted_and_healed(train(fault(GpuError)))


def test_a_gpu_hang_holds_the_step_and_lets_go(train, fault):
    run = train(fault(GpuHang, duration="3s", phase="before-quorum"))
    run.assert_passed()
    votes = [vote.t for vote in events(run, ev.StepEnded) if vote.committed and vote.step == AIM["at_step"]]
    assert min(votes) - run.faults[0].at > 1.5
    assert not run.crashes


def test_rccl_faults_inside_a_replica(train, fault):
    """With Gloo between the replicas, all calls of RCCL are in a replica's own group."""
    brief = {"group": "ranks", "duration": "1s", "when": "after-recovery"}
    run = train(
        fault(RcclDelay, **brief),
        fault(RcclHang, **brief, at_step=5),
        fault(RcclError, group="ranks", when="after-recovery", at_step=6),
    )
    run.assert_passed()
    run.assert_peer_heal()
    assert [each.recovery.restart is not None for each in run.faults] == [False, False, True]


@pytest.mark.parametrize("kind", [RcclError, RcclAsyncError, RcclHang])
def test_torchft_survives_an_rccl_fault_between_the_replicas(train, fault, kind):
    keys = {"duration": "8s"} if kind is RcclHang else {}
    run = train(fault(kind, phase="before-allreduce", **keys), between="nccl")
    run.assert_passed()
    assert any(not vote.committed for vote in events(run, ev.StepEnded))
    assert all(crash.replica == 1 for crash in run.crashes)


def test_a_job_that_leaves_the_watchdog_on_is_warned(train, device):
    run = train(between="nccl", options={"without": ["rccl-watchdog"]}, steps=2)
    run.assert_passed()
    assert any("TORCH_NCCL_ASYNC_ERROR_HANDLING" in text for text in run.result.warnings) == (device != "cpu")


@pytest.mark.skipif(not importlib.util.find_spec("torchtitan"), reason="TorchTitan is not installed")
def test_titan_heals(train):
    timeouts = {**TIMEOUTS, "collective": "10s", "join": "15s"}
    kill = Kill(**AIM, phase="before-allreduce")
    assert_restarted_and_healed(train(kill, workload="titan", ranks_per_replica=1, timeouts=timeouts))
