"""What a probe sends reaches its agent, whole and in order, however long the agent waits."""

import json
import os
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import pytest

import trainquake
from support import eventually
from trainquake import Expect, HostLoss, Job, Kill, Scenario
from trainquake.host.agent import batched_reads
from trainquake.host.agent.probes import Probes
from trainquake.host.protocol.messages import ReadyToTrain
from trainquake.host.protocol.settings import VARIABLE, ProbeSettings

RANK = """
import os, sys, time
from trainquake.host.probe.agent_link.link import Link
from trainquake.host.protocol.messages import ReadyToTrain
from trainquake.host.protocol.settings import SETTINGS
SETTINGS.load()
link = Link()
link.open(0, print)
for step in range(3):
    link.event("step-ended", step=step)
    time.sleep(0.05)
exec(sys.argv[1])
time.sleep(600)
"""
FOR_EVER = 600_000


@pytest.fixture
def rank(monkeypatch):
    """Starts a rank that ends three steps and then does as told. Gives what its agent has passed on."""
    heard, started = [], []
    uplink = SimpleNamespace(
        send=heard.append,
        send_line=lambda line: heard.append(json.loads(line)),
        event=lambda kind, **fields: heard.append({"type": kind, **fields}),
    )

    def start(then, poll_ms=batched_reads.POLL_INTERVAL_MS, **env):
        monkeypatch.setattr(batched_reads, "POLL_INTERVAL_MS", poll_ms)
        env |= {"TRAINQUAKE_AGENT": Probes(f"{folder}/probes", uplink).path, "TRAINQUAKE_ATTEMPT": "0/0"}
        command = [sys.executable, "-c", RANK, then]
        started.append(subprocess.Popen(command, env=os.environ | env, stdin=subprocess.PIPE))
        return heard

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield start
    for process in started:
        process.kill()
        process.communicate()


def after_three_steps(heard, count):
    eventually(lambda: len(heard) >= 3 + count, 30)
    assert [(each["type"], each["step"]) for each in heard[:3]] == [("step-ended", step) for step in range(3)]
    return heard[3:]


def test_routine_events_arrive_unannounced_and_after_a_long_silence_too(rank):
    heard = rank("time.sleep(1); link.event('digest', state=None)")
    assert [each["type"] for each in after_three_steps(heard, 1)] == ["digest"]


def test_a_rank_that_is_held_wakes_its_agent(rank):
    heard = rank("link.send(ReadyToTrain())", FOR_EVER)
    assert after_three_steps(heard, 1) == [ReadyToTrain()]


def test_a_message_too_long_for_the_socket_arrives_whole(rank):
    heard = rank("link.event('crashed', traceback='x' * 3_000_000)")
    assert after_three_steps(heard, 1)[0]["traceback"] == "x" * 3_000_000


def test_a_killed_rank_loses_no_event_though_its_child_keeps_the_wakeup(rank):
    heard = rank("os.fork() and os.kill(os.getpid(), 9); sys.stdin.read(); os._exit(0)", FOR_EVER)
    assert [(each["type"], each["clean"]) for each in after_three_steps(heard, 1)] == [("rank-ended", False)]


def test_nothing_is_left_unread_on_a_host_that_may_be_lost(rank):
    assert after_three_steps(rank("", FOR_EVER, **ProbeSettings(loses_hosts=True).as_variable()), 0) == []


@pytest.mark.parametrize(("fault", "told"), [(Kill, False), (HostLoss, True)])
def test_ranks_are_told_whether_their_plan_loses_hosts(tmp_path, fault, told):
    script = f"import os, sys; open(sys.argv[1], 'w').write(os.environ['{VARIABLE}'])"
    job = Job(command=[sys.executable, "-c", script, str(tmp_path / "told")], replicas=1, duration="9s")
    scenario = Scenario(job=job, faults=[fault(at="5s")], expect=Expect(skip=["loss-parity"]))
    trainquake.run(scenario, out=tmp_path / "run")
    assert json.loads((tmp_path / "told").read_text())["loses_hosts"] is told
