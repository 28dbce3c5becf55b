"""Real Monarch, around real jobs."""

import sys

import pytest

import trainquake
from support import JOBS, events
from trainquake import Expect, Freeze, HostLoss, Job, Kill, RaiseException, Scenario
from trainquake.history import events as ev
from trainquake.host.monarch.attempts import Attempts, attempt_in

PATIENT = {"heartbeat": "2s", "collective": "3s", "join": "4s", "quorum": "4m", "start": "3m"}
EXPECT = Expect(skip=["loss-parity"], max_recovery="2m", max_stall="30s")


def test_only_the_first_report_of_the_present_attempt_leads_to_a_restart():
    attempts = Attempts(component=1, in_place=1)
    first = attempts.begin()
    assert [attempts.is_news(attempt_in(f"<Trainer {first}{{'gpus': 0/2}}>")) for _ in range(3)] == [
        True,
        False,
        False,
    ]
    second = attempts.begin()
    assert not attempts.is_news(attempt_in(f"{first}-late")) and not attempts.used_up
    assert attempts.is_news(attempt_in(f"{second}-x")) and attempts.used_up
    assert attempt_in("logger-abc failed") is None


@pytest.mark.slow
def test_a_kill_an_exception_a_freeze_a_lost_host_and_a_dead_lighthouse(tmp_path):
    faults = [
        Kill(at_step=3),
        RaiseException(at_step=6, message="<b>boom</b>"),
        Freeze(at_step=9, duration="1m"),
        HostLoss(at_step=12),
        Kill(target="lighthouse", at_step=14),
    ]
    job = Job(
        orchestrator="monarch",
        monarch={"patience": "5s"},
        replicas=2,
        min_replicas=2,
        steps=20,
        timeouts=PATIENT,
    )
    run = trainquake.run(Scenario(job=job, faults=faults, expect=EXPECT), out=tmp_path / "run")
    run.assert_passed()
    run.assert_peer_heal()

    # One restart for each fault, however many reports Monarch made of it.
    reports = events(run, ev.Noticed)
    assert sum(report.acted for report in reports) == 5 < len(reports)
    assert sum(each.attempt > 0 for each in events(run, ev.Spawned)) == 5
    (escalated,) = events(run, ev.Escalated)
    by_kind = {fault.kind: fault for fault in run.faults if fault.target != "lighthouse"}
    assert f"replica:{escalated.component}" == by_kind["host-loss"].victim
    for kind in ("freeze", "host-loss"):
        assert 4 < by_kind[kind].recovery.noticed_after < 40
    assert by_kind["kill"].recovery.phases["detect"] == pytest.approx(by_kind["kill"].recovery.noticed_after)

    (raised,) = (report.report for report in reports if report.acted and "boom" in report.report)
    assert "train_ddp" in raised
    assert "&lt;b&gt;boom" in run.report.read_text() and "in train_ddp" in run.report.read_text()


@pytest.mark.soak
def test_a_command_that_keeps_failing_on_its_host_is_given_another(tmp_path):
    command = [sys.executable, str(JOBS / "trainer.py"), "--min-replicas=2", "--steps=12"]
    job = Job(
        command=command,
        orchestrator="monarch",
        monarch={"restarts_in_place": 1},
        replicas=2,
        min_replicas=2,
        timeouts=PATIENT,
    )
    faults = [Kill(target="replica:1", at_step=step, phase="after-commit") for step in (2, 5)]
    run = trainquake.run(Scenario(job=job, faults=faults, expect=EXPECT), out=tmp_path / "run")
    run.assert_passed()
    assert [each.reason for each in events(run, ev.Escalated)] == ["it failed 2 times on its host"]
    assert [host.name for host in run.hosts if host.replica == 1] == ["host-1", "host-1.1"]
    assert events(run, ev.Ending)[0].reason == "job-ended"


def test_a_job_that_cannot_start_is_not_started_for_ever(tmp_path):
    job = Job(command=["sh", "-c", "echo no such flag; exit 7"], orchestrator="monarch", replicas=1)
    run = trainquake.run(Scenario(job=job), out=tmp_path / "run")
    assert run.verdict == "inconclusive"
    assert "exit status 7" in run.summary
    assert "no such flag" in (run.folder / "logs/replica-0.0.log").read_text()
