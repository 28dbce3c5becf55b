"""exact-replay and data-accounting, on real runs of tiny-llama."""

import copy
import sys

import msgspec
import pytest

import trainquake
from support import JOBS, TIMEOUTS
from trainquake import BadInput, BitFlip, CollectiveError, Expect, Job, Kill, Scenario, open_run
from trainquake.host.replay import TOLERANCE
from trainquake.runs.replay import feed, process, replayer
from trainquake.runs.replay.script import Script, rounds_of
from trainquake.scenario.plan import make_plan


@pytest.fixture
def llama(tmp_path):
    def run(*faults, sync="ddp", options=None, **job):
        job = {"steps": 14, "sync_every": 4, "min_replicas": 2, "timeouts": TIMEOUTS, **job}
        job = Job(sync=sync, options={"layers": 1, **(options or {})}, **job)
        return trainquake.run(
            Scenario(job=job, faults=faults, expect=Expect(skip=["loss-parity"])), out=tmp_path / "run"
        )

    return run


@pytest.mark.parametrize(
    ("sync", "options", "ranks"),
    [
        ("ddp", {}, 2),
        pytest.param("local-sgd", {}, 2, marks=pytest.mark.slow),
        ("diloco", {"fragments": 2, "fragment_sync_delay": 1}, 1),
    ],
)
def test_a_healthy_job_is_replayed_through_refusals_and_heals(llama, sync, options, ranks):
    faults = [
        CollectiveError(target="replica:0", at_step=3),
        Kill(target="replica:1", at_step=6, phase="before-commit"),
    ]
    run = llama(*faults, sync=sync, options=options, ranks_per_replica=ranks, steps=30)
    run.assert_exact_replay()
    run.assert_data_accounting()
    assert run.heals and list(run.folder.glob("weights/*"))
    # A stored run is judged without replaying it again, and not without its replay.
    assert open_run(run.folder).checks["exact-replay"] == run.checks["exact-replay"]
    (run.folder / "replay.json").unlink()
    assert open_run(run.folder).checks["exact-replay"].verdict == "inconclusive"


@pytest.mark.parametrize(
    ("sync", "tensor", "phase"),
    [("ddp", "gradient", "before-allreduce"), ("diloco", "parameter", "before-quorum")],
)
def test_a_flipped_bit_that_averaging_spreads_to_all_is_caught_at_its_step(llama, sync, tensor, phase):
    run = llama(BitFlip(target="replica:1", tensor=tensor, at_step=7, phase=phase), sync=sync)
    run.assert_replica_agreement()
    run.assert_fails("exact-replay", match="^at step 7 ")


@pytest.mark.parametrize("sync", ["ddp", "local-sgd"])
def test_the_first_step_is_scaled_wrongly_on_all_replicas_alike(llama, sync):
    run = llama(sync=sync, options={"without": ["first-step-scale"]}, steps=4)
    run.assert_replica_agreement()
    run.assert_fails("exact-replay", match="^at step 1 ")
    assert "averaged over replica 0; the job divided by 3" in run.checks["exact-replay"].evidence[1]


@pytest.mark.slow
def test_what_is_replayed_beside_the_job_counts_only_if_the_run_ends_so(llama, tmp_path, monkeypatch):
    run = llama(steps=None, duration="2s")
    subject = replayer._subject(make_plan(Scenario(job=Job(options={"layers": 1}))), "ddp")
    script, answer = tmp_path / "script", tmp_path / "answer"
    argv = ["replay", str(run.folder), str(script), str(answer), msgspec.json.encode(subject).decode()]
    monkeypatch.setattr(sys, "argv", argv)
    monkeypatch.setattr(feed, "_HEAD_START", 0)
    so_far = feed.Feed._so_far

    def gaps_if_it_ends_as(rounds):
        def and_then_it_ends(self):
            seen.extend(early := so_far(self))
            script.write_bytes(msgspec.json.encode(Script(subject, rounds)))
            return early

        seen = []
        script.unlink(missing_ok=True)
        monkeypatch.setattr(feed.Feed, "_so_far", and_then_it_ends)
        process.main()
        assert seen
        return [gap for _, gap in msgspec.json.decode(answer.read_bytes()).values()]

    rounds = rounds_of(run.timeline, run.folder)
    gaps = gaps_if_it_ends_as(rounds)
    # The job may be stopped between its last vote and that step's update.
    assert len(gaps) == len(rounds) - (rounds[-1].sketch is None) and max(gaps) <= TOLERANCE
    revised = copy.deepcopy(rounds)
    revised[0].parts.pop()
    assert gaps_if_it_ends_as(revised)[0] > TOLERANCE


@pytest.mark.slow
def test_a_flipped_bit_is_caught_while_the_job_goes_on(llama):
    flip = BitFlip(target="replica:1", tensor="gradient", at_step=7, phase="before-allreduce")
    llama(flip, steps=None, duration="6s").assert_fails("exact-replay", match="^at step 7 ")


@pytest.mark.slow
def test_a_round_that_failed_before_its_allreduce_is_replayed_too(llama):
    second = Kill(target="healer", phase="reconfigure", at_step=1, when="during-recovery")
    run = llama(Kill(target="replica:1", at_step=3), second, sync="diloco")
    rounds = [each for rank in run.timeline.records.ranks for each in rank.rounds if each.contribution]
    assert any(not each.contribution.counts and not each.started.peer for each in rounds)
    run.assert_exact_replay()


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        pytest.param([], "pass", marks=pytest.mark.soak),
        pytest.param(["--halved"], "fail", marks=pytest.mark.slow),
    ],
)
def test_a_command_can_bring_its_own_replay(tmp_path, flags, verdict):
    job = Job(command=[sys.executable, "replayed.py", "{seed}", *flags], folder=JOBS, replicas=2, steps=8)
    expect = Expect(replay="replayed.py:replayable", skip=["loss-parity"])
    run = trainquake.run(Scenario(job=job, seed=5, expect=expect), out=tmp_path / "run")
    assert (run.verdict, run.checks["exact-replay"].verdict) == (verdict, verdict)


@pytest.mark.soak
@pytest.mark.parametrize("sync", ["local_sgd", "diloco"])
def test_parameter_groups_may_be_in_any_order(tmp_path, sync):
    job = Job(command=[sys.executable, "grouped.py", sync], folder=JOBS, replicas=2, steps=5)
    expect = Expect(replay=f"grouped.py:{sync}", skip=["loss-parity"])
    trainquake.run(Scenario(job=job, expect=expect), out=tmp_path / "run").assert_exact_replay()


def test_a_replay_that_hangs_is_inconclusive(tmp_path, monkeypatch):
    (tmp_path / "hangs.py").write_text("import time; time.sleep(600)")
    monkeypatch.setattr(replayer, "_TIME_TO_START", 0)
    job = Job(replicas=1, steps=2, options={"layers": 1})
    expect = Expect(replay=f"{tmp_path}/hangs.py:f", skip=["loss-parity"])
    run = trainquake.run(Scenario(job=job, expect=expect), out=tmp_path / "run")
    run.assert_inconclusive("exact-replay", match="did not finish")


def test_sampled_digests_give_each_fragment_its_turn(llama):
    run = llama(sync="diloco", options={"layers": 2, "fragments": 2}, digest_every=10, steps=22)
    rounds = run.timeline.records.ranks[0].rounds
    assert [each.step for each in rounds if each.digest and each.digest.state][4:8] == [10, 11, 20, 21]


def test_a_replay_that_is_not_there_is_refused(tmp_path):
    with pytest.raises(BadInput, match=r"expect.replay: there is no"):
        trainquake.run(Scenario(expect=Expect(replay="none.py:f")), out=tmp_path / "run")
