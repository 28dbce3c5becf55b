import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainquake
from histories import STEP, Model, loss_at
from support import TIMEOUTS, cli, events, verdicts
from trainquake import CollectiveError, Expect, Job, Kill, Scenario
from trainquake.history import events as ev
from trainquake.history.goodput import efficiencies, goodput, mttf, project


def test_the_published_efficiencies():
    """PyTorch's blog, June 2025: 30 replicas, with a failure every 60 s."""
    step, _, training = efficiencies(commits=5145, attempts=6249, participants=29.6, replicas=30)
    assert (f"{step:.1%}", f"{training:.1%}") == ("82.3%", "81.2%")


def test_the_published_times_to_failure():
    """arXiv 2410.21680."""
    assert (f"{mttf(16_384) / 3600:.2g}", f"{mttf(131_072) / 3600:.2g}") == ("1.8", "0.23")


def test_each_cause_gets_its_own_time():
    model = (
        Model(replicas=4).train(100).kill(3).wait(2).train(1, refusing=(0, 1, 2)).train(40).start(3).train(50)
    )
    found = goodput(model.end().timeline())
    assert (found.commits, found.attempts) == (190, 191)
    assert found.participation == pytest.approx(1 - 41 / 190 / 4)
    assert found.lost["idling"] == pytest.approx(2, abs=0.05)
    assert found.lost["refused steps"] == pytest.approx(STEP, abs=0.01)
    assert found.lost["absent replicas"] == pytest.approx(41 * STEP / 4, abs=0.05)
    assert found.lost["redone steps"] == 0


def test_a_fault_adds_to_the_lost_time_and_not_to_the_time_of_a_step():
    found = goodput(Model().wait(30).train(50).kill(2).wait(2).train(30).start(2).train(50).end().timeline())
    assert found.step_seconds == pytest.approx(STEP, abs=0.005)
    assert found.lost_in_training == pytest.approx(2 + 31 * STEP / 3, abs=0.05)


def test_a_result_has_the_time_of_its_start_and_its_loss_at_steps_that_other_runs_reach():
    model = Model()
    model.job = model.job.model_copy(update={"steps": 20})
    result = model.wait(7).train(23).end().result()
    assert result.start_seconds == pytest.approx(7 + STEP, abs=0.01)
    assert list(result.loss_by_step) == [1, 2, 4, 8, 16, 20]
    assert result.loss_by_step[20] == pytest.approx(statistics.mean(map(loss_at, range(11, 21))))
    untrained = Model().wait(7).end().result()
    assert (untrained.start_seconds, untrained.loss_by_step, untrained.goodput.step_seconds) == (
        None,
        {},
        None,
    )


@given(st.lists(st.sampled_from(["train", "refuse", "kill", "wait", "all"]), max_size=12))
def test_the_parts_add_up_to_the_wall_clock(moves):
    model = Model().train(3)
    for move in moves:
        if move in ("kill", "all"):
            for replica in range(3 if move == "all" else 1):
                model.kill(replica).wait(0.3).start(replica)
        model.wait(1.7 * (move == "wait")).train(2, refusing=(0, 1, 2) * (move == "refuse"))
    run = model.end().timeline()
    found = goodput(run)
    assert min(found.lost.values()) >= 0
    assert found.productive + sum(found.lost.values()) == pytest.approx(run.end)


def test_a_projection_scales_absences_and_not_stalls():
    run = Model(replicas=4).train(100).kill(3).wait(2).train(80).start(3).train(50).end().timeline()
    small, large = (project(run, goodput(run), replicas, 100) for replicas in (4, 4000))
    assert (small.lost_per_failure, large.lost_per_failure) == pytest.approx((4, 2), abs=0.15)
    assert large.share == pytest.approx(100 / 102, abs=0.002)


def restarting_whole(tmp_path, *faults, sync="ddp", **job):
    job = Job(
        **{
            "orchestrator": "checkpoint-restart",
            "checkpoint_every": 5,
            "steps": 20,
            "timeouts": TIMEOUTS,
            **job,
        },
        sync=sync,
    )
    return trainquake.run(
        Scenario(job=job, faults=faults, expect=Expect(skip=["loss-parity"])), out=tmp_path / "run"
    )


@pytest.mark.parametrize(("sync", "kind"), [("ddp", Kill), ("diloco", CollectiveError)])
def test_checkpoint_restart_redoes_the_steps_since_its_checkpoint_bit_for_bit(tmp_path, sync, kind):
    run = restarting_whole(
        tmp_path,
        kind(target="replica:1", at_step=9, phase="before-allreduce"),
        sync=sync,
        sync_every=2,
        restart_delay=0.3,
    )
    run.assert_passed()
    assert [verdicts(run)[name] for name in ("quorum-continuity", "peer-heal")] == ["skipped"] * 2
    assert [each.step for each in events(run, ev.Ready) if each.attempt] == [5] * 3
    # Any sooner, and the lighthouse could put the dead in the first quorum.
    died = max(
        each.t for each in events(run, ev.Exited) if each.component != "lighthouse" and not each.attempt
    )
    born = min(each.t for each in events(run, ev.Spawned) if each.attempt)
    assert born - died >= 0.6, TIMEOUTS["heartbeat"]
    assert run.goodput.attempts - run.goodput.commits >= 3
    assert min(run.goodput.lost[cause] for cause in ("checkpoint writes", "redone steps", "idling")) > 0
    assert all("model" in read.parts for read in run.disk_reads) and len(run.disk_reads) == 3
    if sync == "ddp":
        first, again = (
            [each.state for each in events(run, ev.Digest) if (each.replica, each.attempt) == (0, n)]
            for n in (0, 1)
        )
        assert first[5:8] == again[:3]


def test_a_restart_of_the_whole_job_that_no_fault_explains_fails():
    model = Model(min_replicas=3, orchestrator="checkpoint-restart").train(10).train(refusing={0, 1, 2})
    for replica in range(3):
        model.add(ev.RankEnded, replica, clean=False)
        model.add(ev.Exited, replica, code=-9, requested=True)
        model.start(replica)
    found = model.train(12).end().check("blast-radius")
    assert found.verdict == "fail" and "no fault explains" in found.summary


def test_a_checkpoint_that_is_not_resumed_from_fails():
    model = Model(min_replicas=3, orchestrator="checkpoint-restart").train(10)
    model.add(ev.CheckpointWritten, 0, step=10, seconds=0.01)
    for replica in range(3):
        model.kill(replica).start(replica)
    assert "though step 10 had been saved" in model.train(12).end().check("quorum-continuity").summary


@pytest.mark.slow
def test_compare_sets_checkpoint_restart_beside_peer_healing(tmp_path):
    settings = ["--set=job.checkpoint_every=7", "--set=expect.skip=loss-parity"]
    done = cli("compare", "kill-one-replica", *settings, "--out", tmp_path / "out")
    assert done.returncode == 0, done.stdout + done.stderr
    healing, whole = (
        trainquake.open_run(tmp_path / "out" / name) for name in ("restart", "checkpoint-restart")
    )
    assert [(each.victim, each.step) for each in healing.faults] == [
        (each.victim, each.step) for each in whole.faults
    ]
    for cause in ("checkpoint writes", "redone steps"):
        assert healing.goodput.lost[cause] == 0 < whole.goodput.lost[cause]
        assert cause in done.stdout and cause in (tmp_path / "out/report.html").read_text()
    assert "projection, not a measurement" in cli("goodput", whole.folder, "--gpus=16384").stdout
