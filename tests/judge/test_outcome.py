"""The outcome decides, and a repair proves the cause: on a trainer whose state is in its own variables."""

import re
import sys

import pytest

from support import failed
from trainquake import Kill
from trainquake.stacks import known_defects
from warm_jobs import warm_job

pytestmark = pytest.mark.slow
KILL = Kill(target="all", at_step=10, phase="before-update")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with warm_job([sys.executable, "stateful.py", "{run_dir}/ck"], tmp_path_factory.mktemp("job")) as job:
        yield job


@pytest.mark.parametrize("uses", ["", "by-hand", "pickle", "warm-up", "unfreezing"])
def test_an_unseeded_job_with_a_scratch_copy_is_proved_exact(job, uses):
    run = job(KILL, uses=uses)
    run.assert_passed()
    assert run.summary.endswith("proved exact") and not run.result.warnings
    # Warm-up updates count as steps.
    resumed = [rank.resumed.step for rank in run.timeline.records.ranks if rank.resumed]
    assert resumed == [6 if uses == "warm-up" else 8]


@pytest.mark.parametrize(
    ("uses", "bug", "restored"),
    [
        ("", "updates", ["run.updates"]),
        ("pickle", "queue", ["run.queue"]),
        ("warm-up", "updates", ["run.updates"]),
        ("by-hand", "speeds", ["run.speeds"]),
        ("", "best", ["run.best"]),
        ("", "objective", ["run.objective"]),
        ("dropout", "eval", ["model.training"]),
        ("", "updates queue", ["run.queue", "run.updates"]),
    ],
)
def test_a_lost_variable_is_named_by_its_repair(job, uses, bug, restored):
    run = job(KILL, uses=uses, bug=bug)
    run.assert_fails("resume-parity", match="restored, the job is exact")
    assert sorted(run.checks["resume-parity"].figures["restored"]) == restored
    assert failed(run) == {"resume-parity"}


def test_a_count_of_restarts_is_only_a_warning(job):
    run = job(KILL, uses="restart-count")
    run.assert_passed()
    (warning,) = run.result.warnings
    assert "`run.restarts`" in warning


@pytest.mark.parametrize("bug", ["", "step"])
def test_a_job_that_warms_up_first_can_be_killed_while_it_loads(job, bug):
    while_loading = Kill(target="rank:0", at_step=10, phase="loading", file_operation=1)
    run = job(KILL, while_loading, uses="warm-up", bug=bug)
    assert [fault.landed for fault in run.faults] == [True, True]
    assert run.verdict == ("fail" if bug else "pass"), run.summary


def test_a_lost_counter_is_not_put_down_to_a_known_defect(job):
    run = job(KILL, bug="updates")
    assert run.verdict == "fail" and not run.known_defects
    assert not known_defects.in_finding(run.timeline, run.checks["resume-parity"].anomalies[0])


@pytest.mark.parametrize(
    ("bug", "verdict", "said"),
    [
        ("", "pass", "does not repeat its bits"),
        ("unsaved-average", "fail", "`run.average` .* a NaN put there"),
        ("scale", "fail", "`run.scale` .* a NaN put there"),
        ("assign", "fail", "`model` is no longer trained"),
        ("objective", "fail", "made step 9 again with the same input, .* is `run.objective`"),
        ("updates", "fail", "made step 9 again with the same input, .* is `run.updates`"),
        ("offset", "pass", "made step 9 again with another input, .* is `run.offset`"),
        ("eval", "pass", "`model.training` is not after a resume what it was"),
    ],
)
def test_a_job_that_is_seeded_from_the_clock_is_judged_by_what_it_holds(job, bug, verdict, said):
    run = job(KILL, uses="clock", bug=bug)
    assert run.verdict == verdict and re.search(said, " ".join([run.summary, *run.result.warnings]))
    assert bug or not run.result.warnings


@pytest.mark.parametrize("bug", ["", "bank"])
def test_state_that_is_too_large_to_read_shows_in_a_step_that_is_made_twice(job, bug):
    run = job(KILL, uses="clock bank", bug=bug)
    said = "again with the same input" if bug else "too deep to read, such as `run.bank`"
    assert run.verdict == ("fail" if bug else "pass") and said in run.summary


def test_statistics_that_noise_has_moved_since_their_load_are_not_taken_for_lost(job):
    job(KILL, uses="clock teacher").assert_passed()


def test_a_pass_names_a_lost_counter_that_no_update_depends_on(job):
    run = job(KILL, bug="since_decay")
    run.assert_passed()
    assert run.summary.endswith("not checked: whether losing `run.since_decay` matters in a longer run")


@pytest.mark.parametrize("bug", ["", "unsaved-average"])
def test_a_lost_average_that_is_exported_as_text_fails(job, bug):
    run = job(KILL, uses="text", bug=bug)
    assert run.verdict == ("fail" if bug else "pass") and ("`run.average`" in run.summary) == bool(bug)
