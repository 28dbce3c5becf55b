"""The timelines and the checks, on modelled histories. Above all: damage and missing evidence never pass."""

import dataclasses
import random

import msgspec
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from histories import STEP, Model, loss_at, scaled
from trainquake import Freeze, HostLoss, Kill, Latency, Profile
from trainquake.history import events as ev
from trainquake.history.timeline import Timeline
from trainquake.host.plugins.registry import IMPORTED
from trainquake.report import junit, markdown
from trainquake.runs.judging import judge


@st.composite
def healthy_runs(draw):
    """A correct job under survivable faults, one after another."""
    model = Model(replicas=draw(st.integers(2, 5)), sync=draw(st.sampled_from(["ddp", "diloco"]))).train(10)
    everyone = set(model.holds)
    for _ in range(draw(st.integers(1, 4))):
        victim, away = draw(st.sampled_from(sorted(everyone))), draw(st.integers(0, 4))
        if draw(st.booleans()):
            model.kill(victim).wait(draw(st.floats(0, 5))).train(away).start(victim)
        else:
            injection = model.injection(victim, Freeze)
            model.wait(draw(st.floats(0, 5))).train(away, only=everyone - {victim}).undo(injection)
        model.train(draw(st.integers(0, 2)), refusing=everyone).train(draw(st.integers(4, 7)))
    return model.end()


@given(healthy_runs())
def test_a_correct_job_passes(model):
    result = model.result()
    assert result.verdict == "pass", result.summary


@given(healthy_runs())
def test_the_lineage_has_each_step_once_and_recovery_phases_add_up(model):
    run = model.timeline()
    assert [commit.step for commit in run.surviving] == list(range(1, max(model.holds.values()) + 1))
    assert run.curve().loss == pytest.approx({commit.step: loss_at(commit.step) for commit in run.surviving})
    for recovery in run.recoveries:
        assert min(recovery.phases.values()) >= 0
        assert sum(recovery.phases.values()) == pytest.approx(recovery.seconds)
        assert recovery.injection.component in run.surviving[recovery.step - 1].contributors


@given(healthy_runs(), st.integers())
def test_the_order_in_which_hosts_report_does_not_matter(model, seed):
    streams = {}
    for event in model.events[:-2]:
        host = event.component if isinstance(event, ev.ProcessEvent) else getattr(event, "replica", None)
        streams.setdefault(host, []).append(event)
    turns = [host for host, stream in streams.items() for _ in stream]
    random.Random(seed).shuffle(turns)
    assert model.result(events=[streams[host].pop(0) for host in turns] + model.events[-2:]) == model.result()


@given(healthy_runs(), st.data())
def test_a_history_cut_short_never_passes_any_check(model, data):
    result = model.result(events=model.events[: data.draw(st.integers(0, len(model.events) - 1))])
    assert result.verdict == "inconclusive"
    assert "pass" not in {check.verdict for check in result.checks}
    assert not any("crashed" in check.summary for check in result.checks)


@pytest.mark.parametrize(
    "kind",
    [
        ev.FaultLanded,
        ev.FaultEnded,
        ev.Joined,
        ev.StepStarted,
        ev.Contribution,
        ev.StepEnded,
        ev.Digest,
        ev.Sent,
        ev.Healed,
    ],
)
def test_a_run_with_no_evidence_of_one_kind_never_passes(kind):
    model = Model().train(10).kill(1).train(2).start(1).train(5).end()
    assert model.result().verdict == "pass"
    assert (
        model.result(events=[event for event in model.events if not isinstance(event, kind)]).verdict
        != "pass"
    )


@given(
    healthy_runs(),
    st.data(),
    st.sampled_from([{"parameters": "x"}, {"optimizer": "x"}, {"learning_rates": (7.0,)}]),
)
def test_one_wrong_digest_fails_agreement_at_its_step(model, data, change):
    shared = [commit for commit in model.timeline().surviving if len(commit.committers) > 1]
    commit = data.draw(st.sampled_from(shared))
    vote = data.draw(st.sampled_from(commit.rounds)).ended
    digest = model.events[model.events.index(vote) + 1]
    digest.state = msgspec.structs.replace(digest.state, **change)
    found = model.check("replica-agreement")
    assert (found.verdict, found.figures["first_bad_step"]) == ("fail", commit.step)


@pytest.mark.parametrize(
    ("cut_off", "when"),
    [((), "at step 4"), ((ev.Digest,), "from step 4 on"), ((ev.StepEnded, ev.Digest), "from step 4 on")],
)
def test_a_difference_lasts_until_that_replica_is_seen_to_agree_again(cut_off, when):
    model = Model().train(4)
    model.events[-1].state = ev.State("x", "x")
    model.train()
    del model.events[len(model.events) - len(cut_off) :]
    assert model.end().check("replica-agreement").summary.startswith(f"replica 2 differs from 0 and 1 {when}")


@given(st.floats(0, 20))
def test_a_stall_is_the_pause_less_the_usual_interval(pause):
    assume(abs(pause - 10) > 0.01)
    found = Model().train(10).wait(pause).train(10).end().check("quorum-continuity")
    assert found.figures["longest_stall"] == pytest.approx(pause, abs=0.01)
    assert found.verdict == ("fail" if pause > 10 else "pass")


@given(st.floats(0, 60))
def test_recovery_ends_at_the_first_commit_after_the_heal(delay):
    assume(abs(delay + 2 * STEP - 30) > 0.05)
    model = Model(min_replicas=3).train(10).kill(2).wait(delay).start(2).train(5).end()
    (recovery,) = model.timeline().recoveries
    assert (recovery.step, recovery.seconds) == (12, pytest.approx(delay + 2 * STEP, abs=0.02))
    assert model.check("recovery-time").verdict == ("fail" if delay + 2 * STEP > 30 else "pass")
    # With too few healthy replicas, no stall counts.
    assert model.check("quorum-continuity").verdict == "pass"


def test_a_stall_up_to_the_end_counts():
    assert "never went on" in Model().train(10).wait(11).end().check("quorum-continuity").summary


def test_a_dead_bystander_does_not_excuse_a_stall():
    model = Model(min_replicas=3).train(10).die(0, code=1).wait(11).start(0).train(5).end()
    assert model.check("quorum-continuity").verdict == "fail"
    assert model.check("blast-radius").summary == "replica 0 crashed at step 11: exit status 1"


@pytest.mark.parametrize(("steps", "verdict"), [(10, "inconclusive"), (310, "fail")])
def test_a_victim_that_never_returns(steps, verdict):
    model = Model().train(10).kill(1).train(steps).end()
    assert model.check("recovery-time").verdict == verdict
    assert model.check("peer-heal").verdict == "inconclusive"


def test_a_second_hit_restarts_the_clock_only_while_it_runs():
    def twice(between):
        model = Model(max_stall=100).train(10).kill(1).wait(between).start(1).train().kill(1)
        return model.wait(20).start(1).train(5).end().check("recovery-time").verdict

    assert (twice(20), twice(40)) == ("pass", "fail")


def test_a_victim_is_a_bystander_again_once_it_has_recovered():
    model = Model().train(10)
    model.undo(model.injection(1, Freeze)).train(5).die(1, code=1).start(1).train(5).end()
    assert model.check("blast-radius").verdict == "fail"


def test_a_new_attempt_that_dies_by_itself_is_no_victim():
    model = Model().train(10).kill(1).start(1).die(1, code=1).start(1).train(5).end()
    assert model.check("blast-radius").figures == {"bystanders": 1}


def test_a_step_that_only_part_of_its_quorum_committed_may_be_redone():
    model = Model().train(10).train(refusing={1, 2}).kill(0).train(2).start(0).train(5).end()
    assert model.result().verdict == "pass"
    assert len(model.timeline().lineage.commits) == len(model.timeline().surviving) + 1


def test_a_forked_lineage_fails():
    model = Model(replicas=2).train(10).train(only={0}).train(only={1}).train(3).end()
    assert "forked" in model.check("quorum-continuity").summary


def test_fresh_replicas_that_train_alone_fail_although_they_heal_later():
    model = Model().train(20).kill(1).kill(2).start(1).start(2).train(only={1, 2}).train(5).end()
    assert model.check("quorum-continuity").summary.startswith("replicas 1 and 2 began again at step 0")
    assert model.check("peer-heal").verdict == "fail"


@pytest.mark.parametrize("checkpoint", [0, 15, 20])
def test_a_whole_restart_fails_even_from_a_checkpoint(checkpoint):
    model = (
        Model(replicas=2).train(20).kill(0).kill(1).start(0, checkpoint).start(1, checkpoint).train(25).end()
    )
    assert model.check("quorum-continuity").summary.startswith(f"the job began again at step {checkpoint}")
    assert model.check("loss-parity").verdict == "pass"


def test_a_commit_below_min_replicas_fails():
    model = Model(min_replicas=3).train(10).kill(1).train().start(1).train(5).end()
    assert "below min_replicas = 3" in model.check("quorum-continuity").summary


def test_a_heal_at_the_very_end_is_not_followed_far_enough():
    assert Model().train(10).kill(1).start(1).train(2).end().check("peer-heal").verdict == "inconclusive"


def test_a_check_that_crashes_is_inconclusive(monkeypatch):
    broken = dataclasses.replace(IMPORTED.checks["blast-radius"], function=lambda run: 1 / 0)
    monkeypatch.setitem(IMPORTED.checks, "blast-radius", broken)
    assert Model().train(20).end().result().verdict == "inconclusive"


def test_a_profile_that_asks_for_rocm_cannot_pass_on_cpu():
    model = Model().train(20).end()
    plan = model.timeline().plan.model_copy(update={"profile": Profile(device="rocm")})
    assert Timeline(plan, model.events).gaps == ["the profile asks for rocm, but replica 0 ran on cpu"]


def test_gloo_between_gpu_replicas_is_judged_and_named():
    model = Model(skip=["loss-parity"]).train(20).end()
    plan = model.timeline().plan.model_copy(update={"profile": Profile(device="rocm")})
    on_gpus = [
        msgspec.structs.replace(each, device="rocm") if type(each) is ev.Ready else each
        for each in model.events
    ]
    result = judge(Timeline(plan, on_gpus))
    assert (result.verdict, result.device, result.process_group) == ("pass", "rocm", "ProcessGroupGloo")
    for text in (markdown.for_run(result), junit.for_run(result)):
        assert "rocm" in text and "ProcessGroupGloo" in text


@pytest.mark.parametrize("checkpoint", [0, 5])
@pytest.mark.parametrize("refusal", [0, 1])
def test_a_job_that_rolls_itself_back_fails(checkpoint, refusal):
    model = Model().train(20).train(refusal, refusing={0, 1, 2})
    model.holds = dict.fromkeys(model.holds, checkpoint)
    found = model.train(25).end().check("quorum-continuity")
    assert found.verdict == "fail"
    assert f"the job went back from step 20 to step {checkpoint}" in found.evidence


def test_leaving_with_status_0_in_the_middle_of_a_step_is_a_death():
    model = Model(replicas=2).train(20)
    for replica in (0, 1):
        model.add(ev.StepStarted, replica, group_id=1, step=20, max_step=20)
        model.add(ev.Contribution, replica, counts=True)
    found = model.die(0, code=0).die(1, code=0).end("job-ended").check("blast-radius")
    assert found.summary.endswith("exit status 0 in the middle of a step")


@pytest.mark.parametrize(("baseline", "verdict"), [(20, "pass"), (30, "inconclusive")])
def test_a_job_that_ends_by_itself_must_get_as_far_as_its_baseline_and_may_take_its_time(baseline, verdict):
    model = Model(replicas=2).train(20).wait(50).die(0, code=0).die(1, code=0).end("job-ended")
    assert model.result(curves=[scaled(1, steps=baseline)]).verdict == verdict


def test_a_fault_with_no_commit_after_it_shows_nothing():
    model = Model(orchestrator="none", skip=["loss-parity"]).train(20).kill(2).end("job-ended")
    assert model.result().verdict == "inconclusive"


@pytest.mark.parametrize(("replicas", "verdict"), [(3, "fail"), (2, "inconclusive")])
def test_losing_the_donor_does_not_hide_a_wrong_rate(replicas, verdict):
    model = (
        Model(replicas, sync="diloco", orchestrator="none")
        .train(10)
        .kill(1)
        .start(1)
        .train()
        .kill(0)
        .train(5)
    )
    for vote in model.events:
        if isinstance(vote, ev.StepEnded) and vote.replica == 1 and vote.step > 11:
            vote.learning_rates = (0.5,)
    assert model.end().check("peer-heal").verdict == verdict


def test_a_bystander_that_is_stuck_for_good_fails():
    found = Model(max_recovery=5).train(10).train(60, only={1, 2}).end().check("quorum-continuity")
    assert found.summary.startswith("replica 0 is alive, but the others went on without it")


def test_a_background_fault_does_not_hide_a_late_recovery():
    model = Model(max_recovery=10).train(10)
    injection = model.injection(1, Latency, duration=30)
    model.kill(1).train(150).start(1).train(5).undo(injection).train(5).end()
    assert model.check("recovery-time").verdict == "fail"


def test_faults_that_only_slow_replicas_do_not_excuse_a_stall():
    model = Model(min_replicas=2).train(10)
    injections = [model.injection(replica, Latency, duration=60) for replica in range(3)]
    model.wait(59)
    for injection in injections:
        model.undo(injection)
    assert model.train(5).end().check("quorum-continuity").verdict == "inconclusive"


@pytest.mark.parametrize(
    ("kind", "tries", "started", "verdict"),
    [
        (HostLoss, 1, False, "pass"),
        (HostLoss, 2, False, "fail"),
        (HostLoss, 1, True, "fail"),
        (Kill, 1, False, "fail"),
    ],
)
def test_only_one_try_on_a_lost_host_is_no_death_of_a_bystander(kind, tries, started, verdict):
    model = Model(orchestrator="monarch").train(10)
    model.undo(model.injection(1, kind)).die(1)
    for _ in range(tries):
        model.attempt[1] += 1
        if started:
            model.add(ev.Spawned, 1, pid=1, warm=False, log="log")
        model.wait(0.01).events.append(
            ev.Noticed(t=model.t, component=1, attempt=model.attempt[1], report="timeout", acted=True)
        )
    assert model.start(1).train(20).end().check("blast-radius").verdict == verdict


@pytest.mark.parametrize("returns", [0.1, 40])
def test_a_victim_that_is_able_to_train_does_not_excuse_a_stall(returns):
    model = Model(replicas=2, min_replicas=2, max_recovery=100).train(10)
    model.kill(1).wait(returns).start(1).wait(28).train(5).end()
    assert model.check("quorum-continuity").figures["longest_stall"] == pytest.approx(28, abs=0.2)
    thawed = Model(replicas=2, min_replicas=2, max_recovery=100).train(10)
    injection = thawed.injection(1, Freeze)
    found = thawed.wait(returns).undo(injection).wait(28).train(5).end().check("quorum-continuity")
    assert (found.verdict, found.figures["longest_stall"]) == ("fail", pytest.approx(28, abs=0.2))


def test_no_garbled_or_lost_line_blames_the_job(tmp_path):
    model = Model(skip=["loss-parity"]).train(3).kill(1).train(1).start(1).train(4)
    model.add(ev.Ending, reason="completed")
    for replica in range(3):
        model.die(replica)
    model.add(ev.RunEnded, events=len(model.events))
    lines, plan = [msgspec.json.encode(each) + b"\n" for each in model.events], model.timeline().plan

    def verdicts(kept):
        (tmp_path / "history.jsonl").write_bytes(b"".join(kept))
        result = judge(Timeline.read(tmp_path, plan))
        return {result.verdict, *(check.verdict for check in result.checks)} - {"skipped"}

    assert verdicts(lines) == {"pass"}
    for number, line in enumerate(lines):
        for damaged in (line[:20] + b"\xff#" + line[30:], line[:-1], b""):
            if damaged != line[:-1] or line is not lines[-1]:
                assert verdicts([*lines[:number], damaged, *lines[number + 1 :]]) == {"inconclusive"}, line


@pytest.mark.parametrize(("steps", "verdict"), [(4, "inconclusive"), (5, "pass")])
def test_a_resumed_job_that_ends_before_a_step_it_had_reached_does_not_pass(steps, verdict):
    model = (
        Model(replicas=2, orchestrator="checkpoint-restart", skip=["loss-parity", "resume-parity"])
        .train(15)
        .kill(0)
        .kill(1)
    )
    model.start(0, 10).start(1, 10).train(steps).die(0, code=0).die(1, code=0).end("job-ended")
    assert model.result().verdict == verdict


@pytest.mark.parametrize(("version", "verdict"), [(1, "skipped"), (2, "inconclusive")])
def test_a_resume_that_reported_nothing_is_not_passed_over(version, verdict):
    model = Model(replicas=2, orchestrator="checkpoint-restart").train(15).kill(0).kill(1)
    model.start(0, 10).start(1, 10).train(10).end().events[0].format = version
    assert model.check("resume-parity").verdict == verdict


@pytest.mark.parametrize(("has_samples", "verdict"), [(True, "pass"), (False, "inconclusive")])
def test_a_run_that_compared_neither_updates_nor_data_does_not_pass(has_samples, verdict):
    model = Model().train(30).kill(2).train(5).start(2).train(30).end()
    for event in model.events:
        if isinstance(event, ev.Contribution) and not has_samples:
            event.samples = ()
    result = model.result()
    assert result.verdict == verdict
    assert ("proved by relations; not checked: the updates" if has_samples else "neither") in result.summary
