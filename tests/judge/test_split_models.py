"""A user's job with tensor-parallel or pipeline-parallel ranks, each compared with its counterparts."""

import pytest

import trainquake
from support import JOBS, failed, verdicts
from trainquake import Expect, Job, Kill, Scenario

pytestmark = pytest.mark.slow


def split(folder, how, target, *flags, steps=12):
    job = Job(
        command=["torchrun", "--nproc-per-node=2", str(JOBS / "split_trainer.py"), how, *flags],
        replicas=3,
        ranks_per_replica=2,
        steps=steps,
        # A `collective` would replace the Manager's longer timeout too: see the known defect `vote-timeout`.
        timeouts={"heartbeat": "1s", "join": "3s"},
    )
    expect = Expect(
        max_stall="60s", max_recovery="3m", run_baseline="if-needed", skip=["loss-parity"] * bool(flags)
    )
    return trainquake.run(
        Scenario(job=job, faults=[Kill(target=target, at_step=6)], expect=expect), out=folder / "run"
    )


@pytest.mark.parametrize(
    ("how", "target"),
    [("pipeline", "replica:2/stage:1"), pytest.param("tensor", "replica:2/rank:1", marks=pytest.mark.soak)],
)
def test_a_healthy_job_passes(tmp_path, how, target):
    run = split(tmp_path, how, target)
    run.assert_passed()
    assert run.faults[0].victim == "replica:2/rank:1"
    for check in ("replica-agreement", "peer-heal", "data-accounting", "gradient-mean"):
        assert verdicts(run)[check] == "pass"
    assert not (run.folder / "baselines").exists()


@pytest.mark.soak
@pytest.mark.parametrize("how", ["tensor", "pipeline"])
@pytest.mark.parametrize(
    ("bug", "check", "cause"),
    [
        ("optimizer-not-healed", "peer-heal", "replica 2 rank 1 .*`optimizer.*sent, and not loaded"),
        ("divided-by-all", "gradient-mean", r"rank 1 is 0\.6667 times the mean"),
    ],
)
def test_a_mistake_in_one_rank_is_caught_there(tmp_path, how, bug, check, cause):
    split(tmp_path, how, "replica:2", f"--bug={bug}").assert_fails(check, match=cause)


@pytest.mark.soak
def test_a_stage_that_no_rank_holds_is_no_pass(tmp_path):
    run = split(tmp_path, "pipeline", "replica:2/stage:2", "--bug=")
    run.assert_inconclusive("faults-landed", match="stage")
    assert not failed(run)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("how", "flags", "bug", "cause"),
    [
        ("fsdp", [], "same-shard", "FSDP averages over 2 ranks"),
        ("pipeline", ["--diloco"], "data-starts-over", "repeats"),
    ],
)
def test_data_is_accounted_for_rank_by_rank(tmp_path, how, flags, bug, cause):
    split(tmp_path / "healthy", how, "replica:2", "--bug=", *flags).assert_passed()
    split(tmp_path, how, "replica:2", f"--bug={bug}", *flags).assert_fails("data-accounting", match=cause)
