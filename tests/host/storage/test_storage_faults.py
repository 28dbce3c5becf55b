"""Storage faults and `lost-work`, on real writers."""

import pytest

from support import events, failed
from trainquake import CorruptCheckpoint, DiskError, DiskFull, DiskSlow, Kill, PowerLoss
from trainquake.explore.resume.crash_states import Recording
from trainquake.explore.resume.survey import Survey
from trainquake.explore.resume.tries import kills, preemptions
from trainquake.history import events as ev
from trainquake.host.storage.snapshots import DATA_LOSS, POWER_LOSS
from trainquake.host.storage.snapshots import KILL as KILLED
from warm_jobs import ALONE, warm_job

pytestmark = pytest.mark.slow
WRITERS = ["torch", "safetensors", "dcp", "dcp-async", "pickle"]
KILL = Kill(target="all", at_step=10, phase="before-update")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with warm_job(ALONE, tmp_path_factory.mktemp("alone")) as job:
        yield job


def last_start(run):
    rank = run.timeline.records.ranks[-1]
    return (rank.resumed or rank.began).step


def test_the_first_run_shows_how_the_job_saves(job):
    survey = Survey(job.first.timeline)
    assert (survey.saves, survey.epoch, survey.world) == ([4, 8, 12, 16, 20], 8, 1)
    assert survey.kinds_of_save() == ([4, 8, 12], [])
    writes = [each for each in survey.all_of(8) if each.path == "ck/next/state.pt"]
    assert [each.kind for each in writes] == ["create", "write", "finish writing", "fsync"]
    assert all(each.line.startswith("resumable.py:") for each in writes)


def test_only_one_kill_runs_the_length_of_a_job_that_had_to_be_stopped(job):
    def unlimited(run):
        survey = Survey(run.timeline)
        return [attempt.name for attempt in (*kills(survey), *preemptions(survey)) if attempt.until is None]

    assert len(unlimited(job.first)) == 6
    # A fault that has fewer than two saves after it runs the length too.
    assert {name[:7] for name in unlimited(job(job={"steps": 18}))} - {"SIGTERM"} == {"kill in"}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_full_disk_reaches_each_writer_in_mid_write(job, writer):
    operations = [each for each in events(job(writer=writer), ev.FileOperation) if each.step == 8]
    torn = next(each for each in operations if each.kind == "finish writing" and "random" not in each.path)
    assert torn.background == (writer == "dcp-async")
    run = job(DiskFull(at_step=8, phase="saving", file_operation=torn.number), writer=writer)
    run.assert_passed()
    assert "finish writing" in run.faults[0].proof and "ENOSPC" in run.faults[0].proof
    assert last_start(run) == 4


def test_a_save_on_the_jobs_own_thread_raises_no_alarm(job):
    run = job(DiskSlow(at_step=8, delay=0.02, duration=0.3), Kill(target="all", at_step=19), writer="thread")
    run.assert_passed()


def test_carrying_on_after_a_failed_save_is_a_warning_until_work_is_lost_by_it(job):
    fault = DiskError(at_step=8, phase="saving", file_operation=3)
    run = job(fault, bug="swallows-errors")
    run.assert_passed()
    assert any("carried on after its save of step 8 had failed" in each for each in run.result.warnings)
    job(fault, KILL, bug="swallows-errors").assert_fails("lost-work", match="step 4.*had carried on")
    job(fault, KILL).assert_passed()


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete"])
def test_falling_back_from_a_damaged_checkpoint_is_right(job, damage):
    fault = CorruptCheckpoint(at_step=9, phase="before-forward", damage=damage)
    run = job(fault, KILL)
    run.assert_passed()
    assert last_start(run) == 4 and "ck/8/state.pt" in run.faults[0].proof
    said = "trained on from the checkpoint of step 8" if damage == "flip" else "cannot start again"
    job(fault, KILL, bug="no-checksum").assert_fails("lost-work", match=said)


def test_damage_that_no_resume_meets_shows_nothing(job):
    job(CorruptCheckpoint(at_step=9)).assert_inconclusive("lost-work", match="never had to resume")
    assert job(CorruptCheckpoint(at_step=2)).checks["faults-landed"].verdict == "inconclusive"


@pytest.mark.parametrize("loses", ["all", "data"])
def test_a_power_loss_takes_what_was_not_synced(job, loses):
    fault = PowerLoss(target="all", at_step=10, loses=loses)
    run = job(fault)
    run.assert_passed()
    assert last_start(run) == 8 and "everything had been synced" in run.faults[0].proof
    job(fault, bug="no-fsync").assert_fails("lost-work", match="began again at step 0.*step 8 was complete")


@pytest.mark.parametrize("fault", [Kill, DiskError])
def test_a_fault_lands_in_a_load(job, fault):
    run = job(KILL, fault(target="rank:0", at_step=10, phase="loading", file_operation=2))
    run.assert_passed()
    assert len(run.timeline.records.attempts[0]) == 3 and last_start(run) == 8


@pytest.mark.parametrize(
    "bug",
    ["in-place", *(pytest.param(each, marks=pytest.mark.soak) for each in ("deletes-first", "leftovers"))],
)
def test_built_crash_states_get_the_verdicts_of_real_kills(job, bug, tmp_path):
    recording = {"snapshots": str(tmp_path), "recorded_saves": [8], "waits_for_other_ranks": False}
    recorded = Recording(job(bug=bug, recording=recording).folder, tmp_path, 0)
    states = {each.key: each for kind in (KILLED, POWER_LOSS) for each in recorded.states(kind)}
    outcomes = set()
    for state in states.values():
        both = [job(*state.attempt.faults, bug=bug, state=given, until=9) for given in (state, None)]
        built, real = ((each.verdict, failed(each), each.checks["lost-work"].cause) for each in both)
        assert built == real, state.attempt.name
        outcomes.add(real[0])
    assert outcomes == {"pass", "fail"}


@pytest.mark.parametrize(("bug", "verdict"), [("syncs-late", "fail"), ("no-checksum", "pass")])
def test_a_name_may_outlast_its_data(job, bug, verdict, tmp_path):
    recording = {"snapshots": str(tmp_path), "recorded_saves": [8], "waits_for_other_ranks": False}
    states = list(Recording(job(bug=bug, recording=recording).folder, tmp_path, 0).states(DATA_LOSS))
    after_the_rename = next(state for state in states if "ck/8" in state.snapshot)
    for built in (after_the_rename, None):
        run = job(*after_the_rename.attempt.faults, bug=bug, state=built, until=9)
        assert run.verdict == verdict, run.summary


def test_a_long_save_is_recorded_in_batches_that_begin_with_every_kind_of_operation(job, tmp_path):
    survey = Survey(job(shards="50").timeline)
    operations, batches = survey.operations[8][0], survey.batches([8], 0)
    assert sorted(op.number for batch in batches for op in batch) == [op.number for op in operations]
    assert len(batches[0]) < len(operations) / 4
    assert {(op.kind, op.line) for op in batches[0]} == {(op.kind, op.line) for op in operations}
    others = [[8, op.number] for batch in batches[1:] for op in batch]
    recording = {"snapshots": str(tmp_path), "recorded_saves": [8], "waits_for_other_ranks": False}
    run = job(shards="50", recording=recording | {"not_recorded": others}, until=9)
    recorded = [state.operation.number for state in Recording(run.folder, tmp_path, 0).states(KILLED)]
    assert recorded == sorted(op.number for op in batches[0])


def test_the_time_that_recording_takes_is_no_hang(job, tmp_path, monkeypatch):
    """Each of some 120 operations waits for 0.1 s, for other ranks."""
    monkeypatch.setitem(job.runner.expect, "max_stall", 1)
    recording = {"snapshots": str(tmp_path), "recorded_saves": [4], "waits_for_other_ranks": True}
    run = job(shards="26", recording=recording, until=5, job={"timeouts": {"start": 8}})
    times = [op.t for op in events(run, ev.FileOperation) if op.step == 4]
    assert run.verdict == "pass" and times[-1] - times[0] > 8, run.summary


def test_a_torchft_job_falls_back_on_its_checkpoints_through_storage_faults(quake):
    faults = (
        DiskFull(target="all", at_step=8),
        PowerLoss(target="all", at_step=18, phase="before-quorum"),
    )
    job = {"orchestrator": "checkpoint-restart", "checkpoint_every": 4, "replicas": 2, "steps": 20}
    run = quake(*faults, workload="tiny-llama", expect={"max_recovery": 120}, **job)
    assert [each.landed for each in run.faults] == [True] * 3, run.summary
    run.assert_passed()
