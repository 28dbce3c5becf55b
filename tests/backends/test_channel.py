"""A start that goes wrong is tried again, and none can block for ever. The agents are real."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import trainquake
from support import events, eventually
from trainquake import Job, Scenario
from trainquake.backends import Host, boot, channel
from trainquake.backends.streams import ProcessStream
from trainquake.controller.hosts import cluster
from trainquake.errors import BackendError
from trainquake.history import events as ev
from trainquake.host.protocol.messages import Hello
from trainquake.host.protocol.spool import GREETING


@pytest.fixture
def start(tmp_path):
    """Opens a channel to an agent that waits for relays. `spoil(n, dial)` stands for the nth dial."""
    name, opened = f"trainquake-test-{tmp_path}"[-100:], []
    agent = subprocess.Popen([sys.executable, *boot.waiting_at(name)], stdout=subprocess.DEVNULL)

    def start(spoil):
        heard, dials = [], []

        def dial(arguments):
            dials.append(arguments)
            return spoil(len(dials), lambda: ProcessStream([sys.executable, *arguments]))

        opened.append(channel.Channel(Host("host", dial, False, name, "127.0.0.1", "lo"), heard.append))
        return eventually(lambda: heard)[0]

    yield start
    for link in opened:
        link.close()
        link.wait(30)
    agent.terminate()
    agent.wait()


def refused(dial):
    raise BackendError("error dialing backend")


def dropped_at_once(dial):
    stream = dial()
    stream.write = lambda data: stream.process.stdin.close()
    return stream


def dropped_in_the_middle(dial):
    stream = dial()
    write = stream.write
    stream.write = lambda data: (write(data[: len(data) // 2]), stream.process.stdin.close())
    return stream


def dropped_before_the_answer(dial):
    stream = dial()
    read = stream.read

    def lose_the_greeting():
        heard = b""
        while GREETING not in heard:
            heard += read()
        stream.process.stdin.close()
        stream.process.stdout.close()
        return b""

    stream.read = lose_the_greeting
    return stream


@pytest.mark.parametrize(
    "spoil", [refused, dropped_at_once, dropped_in_the_middle, dropped_before_the_answer]
)
def test_a_first_stream_that_fails_is_opened_again(start, spoil):
    assert isinstance(start(lambda number, dial: spoil(dial) if number == 1 else dial()), Hello)


def test_a_request_that_is_never_answered_is_made_again_and_then_given_up(start, monkeypatch):
    monkeypatch.setattr(channel, "LEASE", 2.0)
    over, asked = threading.Event(), []

    def hang(number, dial):
        asked.append(number)
        over.wait()
        raise BackendError("too late")

    try:
        closed = start(hang)
    finally:
        over.set()
    assert closed == channel.ChannelClosed(False, ["a request for a channel had no answer in 0.5 s"])
    assert len(asked) > 1


def test_an_agent_whose_code_never_comes_ends_by_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(boot, "_PATIENCE", 1)
    name = f"trainquake-test-{tmp_path}"[-100:]
    with subprocess.Popen([sys.executable, *boot.waiting_at(name)], stderr=subprocess.PIPE) as agent:
        silent = ProcessStream([sys.executable, *boot.relay_to(name, 20)])
        try:
            assert agent.wait(30) == 1 and b"no controller came within 1 s" in agent.stderr.read()
        finally:
            agent.kill()
            silent.close()
            silent.read()


def test_an_agent_that_answers_but_is_stuck_ends_the_run(tmp_path, monkeypatch):
    """It waits to read ROCm's version, as it would on a mount that hangs."""
    (tmp_path / ".info").mkdir()
    os.mkfifo(version := tmp_path / ".info/version")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setattr(cluster, "READY_WITHIN", 3.0)
    out = tmp_path / "run"
    with ThreadPoolExecutor() as pool, open(version, "r+b", buffering=0):
        running = pool.submit(trainquake.run, Scenario(job=Job(replicas=1, command=["true"])), out=out)
        eventually(lambda: (out / "history.jsonl").exists() and events(out, ev.Ending), 60)
        version.unlink()
    assert running.result().verdict == "inconclusive"
    assert "was not ready within 3 s" in running.result().summary
