"""Restarts with other arguments or ranks, after a scheduler's signal, and of a job that has finished."""

import sys
from dataclasses import replace

import pytest

from trainquake import BadInput, Job, Kill, Scenario, Terminate
from trainquake.explore.resume import tries
from trainquake.explore.resume.survey import Survey
from trainquake.explore.resume.trials import ResumeTrials
from trainquake.history.outcomes import outcome_of
from trainquake.judge.running import run_check
from trainquake.report.resume import ResumeResult
from trainquake.scenario.plan import make_plan
from warm_jobs import warm_job

SCRIPT = ["restarting.py", "{run_dir}/ck"]
ON_RANKS = ["torchrun", "--nproc-per-node={ranks}", *SCRIPT]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    with warm_job([sys.executable, *SCRIPT], tmp_path_factory.mktemp("alone")) as job:
        yield job


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with warm_job(ON_RANKS, tmp_path_factory.mktemp("two"), ranks=[2]) as job:
        yield job


def kill(step, **keys):
    return Kill(target="all", at_step=step, phase="before-update", **keys)


@pytest.mark.parametrize(
    ("job", "said"),
    [
        ({"ranks": [2, 1]}, "job.ranks: needs {ranks} in the command"),
        ({"command": ON_RANKS}, "job.ranks: is missing"),
        ({"command": ON_RANKS, "ranks": "2,0"}, "ranks[1]: must be greater than or equal to 1"),
        (
            {"command": ON_RANKS, "ranks": [2, 1], "orchestrator": "own"},
            "needs trainquake to make the restarts",
        ),
        ({"restart_args": "--resume", "orchestrator": "none"}, "needs trainquake to make the restarts"),
        ({"restart_args": "--from 'a"}, "restart_args: No closing quotation"),
        ({"stack": "torchft", "restart_when_finished": True}, 'is for job.stack = "pytorch"'),
    ],
)
def test_a_restart_that_cannot_be_made_is_refused(job, said):
    with pytest.raises(BadInput) as error:
        make_plan(Scenario(job=Job(**{"stack": "pytorch", "command": ["python", *SCRIPT]} | job)))
    assert said in str(error.value)


@slow
def test_a_job_that_ignores_its_checkpoint_is_told_of_restart_args_and_passes_with_them(alone):
    alone(kill(10), needs_a_flag="1").assert_fails("lost-work", match="--restart-args")
    run = alone(kill(10), job={"restart_args": "--resume"}, needs_a_flag="1")
    assert (run.verdict, run.proof.level) == ("pass", "exact")


@slow
@pytest.mark.parametrize("fault", [kill(2), Kill(target="all", at_step=4, phase="saving", file_operation=3)])
def test_a_job_that_has_no_checkpoint_yet_is_started_as_at_first(alone, fault):
    run = alone(fault, job={"restart_args": "--resume"}, needs_a_flag="1")
    assert run.steps == 22 and run.verdict != "fail"


@slow
@pytest.mark.parametrize(
    ("bug", "said"),
    [
        ("ends-on-equality", "started again it trained on"),
        ("ships-nothing", "left other tensors in `ck/final.pt`"),
        ("waits-for-data", "had not ended after"),
    ],
)
def test_a_finished_job_that_is_started_again_has_to_end_and_leave_its_results(alone, bug, said):
    limits = {"timeouts": {"start": 12}} if bug == "waits-for-data" else {}
    run = alone(job={"restart_when_finished": True, **limits}, bug=bug)
    run.assert_fails("lost-work", match=said)
    run.assert_blast_radius()


@slow
@pytest.mark.parametrize("warms_up", ["pass", "update"])
@pytest.mark.parametrize("reads", [{}, {"reads_first": "1"}])
def test_a_finished_job_that_warms_up_before_it_loads_is_judged_by_what_it_exports(alone, warms_up, reads):
    given = {"job": {"restart_when_finished": True}, "warms_up": warms_up, **reads}
    alone(**given).assert_passed()
    alone(**given, bug="ships-nothing").assert_fails("lost-work", match="left other tensors")


@slow
@pytest.mark.parametrize("fetches", [{}, {"fetches_all": "1"}])
def test_an_export_is_no_checkpoint_of_a_job_that_saves_on_its_own_thread(alone, fetches):
    run = alone(job={"restart_when_finished": True}, own_thread="1", **fetches)
    run.assert_passed()
    assert run.timeline.records.ranks[1].resumed.step == 20


@slow
def test_a_finished_job_that_just_ends_passes_and_one_that_is_stopped_first_proves_nothing(alone):
    run = alone(job={"restart_when_finished": True})
    assert run.verdict == "pass" and "changed nothing" in run.checks["lost-work"].summary
    stopped = alone(job={"restart_when_finished": True, "steps": 2}, slow_steps="1")
    stopped.assert_inconclusive("faults-landed", match="not started again")


@slow
@pytest.mark.parametrize(
    ("count", "variables"),
    [
        (1, {"sharding": "fsdp"}),
        (1, {"sharding": "zero", "per_rank": "1"}),
        (3, {"sharding": "fsdp", "per_rank": "1"}),
    ],
)
def test_a_right_resume_on_other_ranks_passes(two, count, variables):
    run = two(kill(6), job={"ranks": [2, count]}, **variables)
    run.assert_passed()
    assert "whole tensors" in run.checks["resume-parity"].summary
    assert "none skipped or repeated" in run.checks["data-accounting"].summary


@slow
def test_zero_passes_on_the_same_ranks_too(two):
    assert two(kill(6), sharding="zero", per_rank="1").proof.level == "exact"


@slow
@pytest.mark.parametrize(
    ("count", "variables", "check", "said"),
    [
        (
            1,
            {"sharding": "fsdp", "bug": "swaps-shards"},
            "resume-parity",
            r"\(parameters\), as whole tensors from 2 to 1",
        ),
        (1, {"sharding": "zero", "per_rank": "1", "bug": "drops-optimizer"}, "resume-parity", r"\(exp_avg\)"),
        (
            1,
            {"sharding": "zero", "per_rank": "1", "bug": "position-in-steps"},
            "data-accounting",
            "came again at step 5",
        ),
        pytest.param(
            3,
            {"per_rank": "1", "bug": "position-in-steps"},
            "data-accounting",
            "12 of 47",
            marks=pytest.mark.soak,
        ),
        pytest.param(
            3,
            {"bug": "first-rank-loads-optimizer"},
            "resume-parity",
            "rank [12] .*exp_avg",
            marks=pytest.mark.soak,
        ),
    ],
)
def test_what_is_lost_on_other_ranks_is_named(two, count, variables, check, said):
    two(kill(6), job={"ranks": [2, count]}, **variables).assert_fails(check, match=said)


@slow
def test_an_epoch_that_is_made_twice_on_other_ranks_fails(two):
    two(kill(10), job={"ranks": [2, 1]}, per_rank="1").assert_passed()
    run = two(kill(10), job={"ranks": [2, 1]}, per_rank="1", bug="same-epoch-again")
    run.assert_fails("data-accounting", match="step 9 went back to the samples of step 1")


@slow
def test_samples_that_cannot_be_recognised_on_other_ranks_prove_nothing(two):
    run = two(kill(6), job={"ranks": [2, 1]}, per_rank="1", blurs="1", warms_up="1", bug="position-in-steps")
    run.assert_inconclusive("data-accounting", match="trainquake.record")


@slow
def test_a_lost_counter_that_each_epoch_sets_back_is_judged_at_its_real_threshold(alone):
    alone(kill(6), job={"steps": 7}, count="guard", slow_steps="1").assert_passed()
    run = alone(kill(6), job={"steps": 7}, count="decay", slow_steps="1")
    run.assert_fails("resume-parity", match="progress.batches")


def terminate(**keys):
    return Terminate(**{"target": "all", "at_step": 10, "phase": "before-update", "grace": 30} | keys)


@slow
@pytest.mark.parametrize(
    "fault",
    [
        terminate(target="rank:1"),
        terminate(staggered=True, signal="SIGUSR1"),
        terminate(signal="SIGUSR1", at_step=8, phase="saving", file_operation=3),
    ],
)
def test_ranks_that_agree_to_leave_pass(two, fault):
    run = two(fault, handler="1")
    run.assert_preemption()
    assert (run.verdict, run.proof.level) == ("pass", "exact")


@slow
def test_a_job_that_calls_itself_finished_at_a_signal_fails_unless_it_was(alone):
    alone(terminate(at_step=22), handler="1", bug="finishes-at-a-signal").assert_passed()
    run = alone(terminate(), handler="1", bug="finishes-at-a-signal")
    run.assert_fails("lost-work", match="exited without training")


@slow
def test_a_save_at_a_signal_that_is_never_loaded_is_a_warning(alone):
    assert not alone(terminate(), handler="1").result.warnings
    (warning,) = alone(terminate(), handler="1", bug="ignores-signal-save").result.warnings
    assert "saved step 10, and then resumed from step 8" in warning


@slow
def test_a_handler_that_is_installed_after_a_warm_up_is_tried(alone):
    assert Survey(alone(handler="1", warms_up="pass").timeline).handles == ["SIGTERM", "SIGUSR1"]
    assert Survey(alone(warms_up="pass").timeline).handles == []


@slow
def test_resume_finds_a_save_at_a_signal_that_hides_later_ones(alone):
    attempts = tries.preemptions(Survey(alone(handler="1").timeline))
    (attempt,) = (each for each in attempts if each.is_quick)
    alone(*attempt.faults, handler="1").assert_passed()
    run = alone(*attempt.faults, handler="1", bug="prefers-signal-save")
    run.assert_fails("lost-work", match="began again at step 6.* step 12 was complete")


@slow
def test_resume_leaves_out_that_kill_if_the_job_trains_on_to_its_end(alone, tmp_path):
    twin = alone(handler="trains-on").timeline
    (attempt,) = (each for each in tries.preemptions(Survey(twin)) if each.is_quick)
    env = {"env": {"HANDLER": "trains-on"}}
    attempt = replace(attempt, job=env, fallback=replace(attempt.fallback, job=env))
    result = ResumeResult(verdict="inconclusive", summary="", command=[], strict=False)
    ResumeTrials(alone.runner, tmp_path, result, 600, print).make(attempt)
    assert [(each.name, each.verdict) for each in result.tries] == [(attempt.fallback.name, "pass")]


@slow
def test_arguments_that_the_job_refuses_are_shown_in_its_own_words(alone):
    run = alone(kill(6), job={"restart_args": "--typo"})
    run.assert_fails("lost-work", match="exit status 1: no such option: --typo")


@slow
def test_a_job_with_no_handler_only_dies(two):
    run = two(terminate(target="rank:1", signal="SIGUSR1"))
    assert (run.verdict, run.checks["preemption"].verdict) == ("pass", "skipped")


@slow
def test_ranks_that_wait_for_each_other_fail_with_the_signal_and_their_lines(two):
    run = two(terminate(target="rank:1", signal="SIGUSR1", grace=6), handler="1", bug="own-flag")
    said = r"SIGUSR1 reached rank 1 in step 10.*rank 0 .*restarting.py:\d+ .*backward.*rank 1 .*dist.barrier"
    run.assert_fails("preemption", match=said)
    # All that was left of it was killed, and it went on.
    assert run.steps == 22


@slow
@pytest.mark.parametrize(
    ("phase", "said"),
    [
        ("before-update", "has rank 0 at step 9 and rank 1 at step 10"),
        ("after-update", "has `counts.step` with rank 0 at 9 and rank 1 at 10"),
    ],
)
def test_ranks_that_save_different_steps_fail(two, phase, said):
    fault = terminate(staggered=True, phase=phase)
    two(fault, until=12, handler="1", bug="saves-alone", slow_steps="1").assert_fails(
        "preemption", match=said
    )


@slow
def test_an_epoch_that_begins_after_a_stopped_twin_has_ended_is_no_repeat(alone):
    twin = alone(job={"steps": 4}, slow_steps="1").timeline
    run = alone(kill(6), slow_steps="1").timeline
    assert twin.last_step < 8 < run.last_step
    run.references.twin = outcome_of(twin)
    assert run_check("data-accounting", run).verdict == "pass"


@slow
@pytest.mark.parametrize(
    ("bug", "variables", "said"),
    [
        ("misses-an-update", {}, "its update took 2 batches, and not 1"),
        ("updates-early", {"accumulates": "1"}, "its update took 1 batch, and not 2"),
        ("ends-later", {"one_order": "1"}, "went on to step 32, and without a fault it ends at step 22;"),
        ("skips-an-epoch", {"one_order": "1"}, "ended at step 14, .* so it made 1 whole epoch fewer"),
    ],
)
def test_the_twins_batches_in_other_steps_or_to_another_end_are_not_called_repeats(
    alone, bug, variables, said
):
    run = alone(kill(6), bug=bug, **variables)
    run.assert_fails("resume-parity", match=said)
    run.assert_data_accounting()
