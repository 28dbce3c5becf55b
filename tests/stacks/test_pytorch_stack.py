"""A job with no torchft: each mistake in a resume is named, and the healthy twin passes."""

import sys

import pytest

import trainquake
from support import JOBS, failed, verdicts
from trainquake import (
    BitFlip,
    CollectiveAbort,
    CollectiveError,
    CollectiveHang,
    Command,
    Freeze,
    HostLoss,
    Job,
    Kill,
    Partition,
    RaiseException,
    Scenario,
    Terminate,
)
from warm_jobs import ALONE, under_torchrun, warm_job

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    with warm_job(ALONE, tmp_path_factory.mktemp("alone")) as job:
        yield job


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    with warm_job(under_torchrun(2), tmp_path_factory.mktemp("two")) as job:
        yield job


@pytest.fixture(scope="module")
def noisy_inputs(tmp_path_factory):
    command = [sys.executable, "noisy_inputs.py", "{run_dir}/ck"]
    with warm_job(command, tmp_path_factory.mktemp("noisy")) as job:
        yield job


def kill(step, target="all", phase="before-update"):
    return Kill(target=target, at_step=step, phase=phase)


def resumed_from(run):
    return [rank.resumed.step for rank in run.timeline.records.first_ranks[0] if rank.resumed]


@pytest.mark.parametrize("phase", ["before-forward", "before-update", "after-update"])
def test_a_correct_job_redoes_its_steps_bit_for_bit(alone, phase):
    run = alone(kill(6, phase=phase), kill(14, phase=phase))
    run.assert_passed()
    assert resumed_from(run) == [4, 12] and run.steps == 22
    assert "gave the fault-free run's bits" in run.checks["resume-parity"].summary
    assert run.checks["lost-work"].figures["redone"] == (4 if phase == "after-update" else 2)


@pytest.mark.parametrize(
    ("bug", "check", "said"),
    [
        ("model", "resume-parity", r"from step 8, but `model\.0\.weight`.*saved, and not loaded"),
        ("optimizer", "resume-parity", r"`optimizer.*saved, and not loaded"),
        ("scheduler", "resume-parity", r"`scheduler\.last_epoch`.*saved, and not loaded"),
        ("data", "resume-parity", r"step 9.*with `position` restored"),
        ("counter", "resume-parity", r"step 9.*with `warmed_up` restored"),
        ("relative", "resume-parity", r"step 17.*with `position` restored"),
        ("average", "resume-parity", r"other tensors under `average` at step 12"),
        ("sorted-as-text", "lost-work", r"began again at step 8.*step 16 was complete"),
    ],
)
def test_a_mistake_in_a_resume_is_named(alone, bug, check, said):
    # Each kill comes before any step has followed the save, so no first try is there to compare with.
    run = alone(kill(9, phase="before-forward"), kill(17, phase="before-forward"), bug=bug)
    run.assert_fails(check, match=said)


def test_a_job_that_reads_its_checkpoint_and_begins_afresh_is_told_what_it_lacks(alone):
    said = "at step 0.* It read that checkpoint, but does not hold `model`: it was saved, and not loaded"
    alone(kill(10), bug="model optimizer").assert_fails("lost-work", match=said)


def test_a_number_that_is_saved_and_not_loaded_is_a_warning(alone):
    (warning,) = alone(kill(10), bug="best").result.warnings
    assert "`best`" in warning and "8.5 against 0.5" in warning
    assert alone(kill(10)).result.warnings == []


def test_random_state_that_was_never_saved_is_a_warning(alone):
    run = alone(kill(10), bug="no-random-state")
    run.assert_passed()
    assert any("`torch.random`" in each and "it was not saved" in each for each in run.result.warnings)


@pytest.mark.parametrize("generator", ["numpy", "python", "own-numpy", "own-python", "own-torch"])
@pytest.mark.parametrize("step", [9, 10])
def test_a_job_may_draw_between_its_load_and_its_first_pass(noisy_inputs, generator, step):
    # A kill at step 9 leaves no first try of the step after the save.
    fault = kill(step, phase="before-forward")
    (run := noisy_inputs(fault, generator=generator)).assert_passed()
    assert "gave the fault-free run's bits" in run.checks["resume-parity"].summary
    for bug in ("not-loaded", "seeded-again"):
        (run := noisy_inputs(fault, generator=generator, bug=bug)).assert_passed()
        assert "only the job's noise differs" in run.result.warnings[0]


@pytest.mark.parametrize("generator", ["numpy", "python"])
def test_a_global_generator_need_not_be_seeded_to_be_judged(noisy_inputs, generator):
    fault, variables = kill(9, phase="before-forward"), {"generator": generator, "unseeded": "1"}
    noisy_inputs(fault, **variables).assert_passed()
    assert "not loaded" in noisy_inputs(fault, **variables, bug="not-loaded").result.warnings[0]


@pytest.mark.parametrize(("bug", "said"), [("", None), ("optimizer", "not loaded"), ("data", "were repeats")])
def test_a_job_that_is_not_deterministic_is_still_judged(alone, bug, said):
    run = alone(kill(10), noisy="1", bug=bug)
    if said:
        run.assert_fails("resume-parity", match=said)
    else:
        run.assert_passed()
        assert "does not repeat its bits" in run.checks["resume-parity"].summary


def test_a_job_that_saves_on_sigterm_and_exits_with_0_is_started_again(alone):
    run = alone(Terminate(target="all", at_step=6, phase="before-update"))
    run.assert_passed()
    assert resumed_from(run) == [6] and run.steps == 22


def test_a_job_that_does_not_train_again_fails(alone):
    alone(kill(10), job={"orchestrator": "none"}).assert_fails("lost-work", match="stayed down")
    alone(kill(10), bug="takes-itself-for-finished").assert_fails(
        "lost-work", match="exited without training"
    )


@pytest.mark.parametrize(
    "fault",
    [
        HostLoss(target="node:0", at_step=10),
        Command(target="node:0", at_step=10, run=["sh", "-c", "kill -9 $TRAINQUAKE_PIDS; sleep 1"]),
    ],
    ids=lambda fault: fault.kind,
)
def test_a_fault_that_ends_the_job_for_good_still_gives_its_proof(alone, fault):
    run = alone(fault, job={"orchestrator": "none"})
    assert verdicts(run)["faults-landed"] == "pass", run.checks["faults-landed"].summary
    assert failed(run) == {"lost-work"}


def test_a_job_that_exits_with_0_on_sigterm_and_stays_down_does_not_pass(alone):
    run = alone(Terminate(target="all", at_step=6, phase="before-update"), job={"orchestrator": "none"})
    assert verdicts(run)["faults-landed"] == "pass", run.checks["faults-landed"].summary
    assert run.verdict == "inconclusive" and "was not started again" in run.summary


def test_two_ranks_each_need_their_own_random_state(two_ranks):
    two_ranks(kill(10, "rank:1")).assert_passed()
    run = two_ranks(kill(10, "rank:1"), bug="first-ranks-random-state")
    assert "another rank's was loaded" in run.result.warnings[0]
    assert run.faults[0].victim == "rank:1"


@pytest.mark.parametrize(
    "fault",
    [
        RaiseException(target="rank:1", at_step=6),
        Freeze(target="rank:0", at_step=6, duration=0.3),
        CollectiveError(target="rank:1", at_step=6, phase="before-forward"),
        CollectiveAbort(target="rank:1", at_step=6, phase="before-forward"),
        CollectiveHang(target="rank:0", at_step=6, duration=0.3),
    ],
    ids=lambda fault: fault.kind,
)
def test_other_faults_apply_too(two_ranks, fault):
    run = two_ranks(fault)
    run.assert_passed()
    assert run.faults[0].recovery.status == "recovered"


def test_ranks_that_drift_apart_are_named(two_ranks):
    two_ranks(BitFlip(target="rank:1", at_step=6)).assert_fails("replica-agreement", match="rank 1 differs")
    assert "replica-agreement" in failed(two_ranks(kill(6), bug="around-ddp"))


@pytest.mark.parametrize("bug", ["", "scheduler"])
def test_fsdp_with_distributed_checkpoints(two_ranks, bug):
    run = two_ranks(kill(10, "rank:0"), parallel="fsdp", writer="dcp", bug=bug)
    assert failed(run) == ({"resume-parity"} if bug else set())
    assert resumed_from(run) == [8] and run.verdict != "inconclusive"


def cold(tmp_path, command, *faults, expect=None, **job):
    job = Job(stack="pytorch", command=command, folder=str(JOBS), **job)
    expect = {"max_recovery": 200, **(expect or {"skip": ["loss-parity"]})}
    return trainquake.run(Scenario(job=job, faults=faults, expect=expect), out=tmp_path / "run")


@pytest.mark.soak
def test_torchrun_restarts_three_ranks_by_itself(tmp_path):
    command = under_torchrun(3, "--max-restarts=2")
    run = cold(tmp_path, command, kill(6, "rank:2"), kill(14, "node:0"), orchestrator="own")
    run.assert_passed()
    assert len(run.timeline.records.attempts[0]) == 1 and resumed_from(run) == [4, 12]


@pytest.mark.soak
def test_two_nodes_go_through_a_partition_and_a_lost_host(tmp_path):
    faults = Partition(target="node:1", at_step=3, duration=0.5), HostLoss(target="node:0", at_step=10)
    run = cold(tmp_path, under_torchrun(2), *faults, nodes=2, expect={"loss_tolerance": "1%"})
    run.assert_passed()
    assert {name for name, verdict in verdicts(run).items() if verdict != "pass"} == {"exact-replay"}
    assert [fault.victim for fault in run.faults] == ["node:1", "node:0"]


def test_a_command_with_no_torchft_is_told_which_key_to_set(tmp_path):
    job = Job(command=ALONE, folder=str(JOBS), replicas=1)
    run = trainquake.run(Scenario(job=job), out=tmp_path / "run")
    assert (
        run.verdict == "inconclusive" and 'trains without torchft; set job.stack = "pytorch"' in run.summary
    )
