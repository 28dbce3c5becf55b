"""Which step a job has resumed from, when only its file operations show its saves."""

import sys

import pytest

from trainquake import Kill
from trainquake.history.resumes import resumes
from warm_jobs import warm_job

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with warm_job([sys.executable, "unseen_saves.py", "{run_dir}/ck"], tmp_path_factory.mktemp("job")) as job:
        yield job


@pytest.mark.parametrize("writer", ["pickle", "thread"])
@pytest.mark.parametrize(("best_at", "the_rename"), [("4", 4), ("4,12", 8)])
def test_a_kill_at_the_rename_leaves_the_checkpoint_before(job, writer, best_at, the_rename):
    kill = Kill(target="all", at_step=12, phase="saving", file_operation=the_rename)
    run = job(kill, writer=writer, best_at=best_at)
    last = [each for each in run.timeline.records.file_operations if each.attempt == 0][-1]
    assert (last.kind, last.to) == ("rename", "ck/checkpoint")
    assert [resume.event.step for resume in resumes(run.timeline)] == [8]
    assert (run.verdict, run.proof.level) == ("pass", "exact")


@pytest.mark.parametrize("best_at", ["4", "4,9"])
def test_a_thread_that_begins_late_writes_an_earlier_step(job, best_at):
    run = job(Kill(target="all", at_step=11, phase="before-update"), writer="late", best_at=best_at)
    assert [resume.event.step for resume in resumes(run.timeline)] == [8]
    assert (run.verdict, run.proof.level) == ("pass", "exact")


@pytest.mark.parametrize("writer", ["pickle", "thread", "late"])
def test_a_checkpoint_with_the_weights_of_the_step_before_fails(job, writer):
    kill = Kill(target="all", at_step=11, phase="before-update")
    assert job(kill, writer=writer, bug="saves-the-step-before").verdict == "fail"
