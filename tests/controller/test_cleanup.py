"""However the controller ends, nothing that it started is left, and what it wrote can be read."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import uuid

import pytest

from hosts import dialler
from support import CLI, cli, events, eventually, marked_processes
from trainquake.backends import Host, channel
from trainquake.history import events as ev
from trainquake.host.protocol.messages import Spawn
from trainquake.host.system import scratch

DAEMONISING = (
    "import os, time; os.fork() or (os.setsid(), os.fork() and os._exit(0)); print('up'); time.sleep(999)"
)

TROUBLED = """
job = { replicas = 4, min_replicas = 2, duration = "1h", options = { layers = 1 } }
faults = [
    { kind = "freeze", target = "replica:0", at = 0, duration = "forever" },
    { kind = "partition", target = "replica:1", at = 0, duration = "forever" },
    { mix = { freeze = 1, latency = 1, kill = 1 }, mtbf = "500ms", duration = "300ms" },
]
"""


@pytest.fixture
def temporary():
    """A TMPDIR short enough to hold sockets, which pytest's own folders are not."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield folder


@pytest.fixture
def controller(tmp_path, temporary):
    started = []

    def start(scenario):
        (tmp_path / "scenario.toml").write_text(scenario)
        mark = uuid.uuid4().hex
        process = subprocess.Popen(
            [*CLI, "run", tmp_path / "scenario.toml", "--out", tmp_path / "out"],
            env={**os.environ, "MARK": mark, "TMPDIR": temporary},
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        started.append(process)
        return process, mark

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    ("number", "training"),
    [
        (signal.SIGINT, False),
        (signal.SIGTERM, False),
        (signal.SIGKILL, False),
        pytest.param(signal.SIGINT, True, marks=pytest.mark.slow),
    ],
)
def test_a_signal_to_the_controller_leaves_nothing(controller, tmp_path, number, training):
    out = tmp_path / "out"
    if training:
        process, mark = controller(
            '[job]\nduration = "1h"\n[[faults]]\nkind = "freeze"\nat_step = 3\nduration = "forever"'
        )
        eventually(lambda: events(out, ev.FaultLanded))
    else:
        process, mark = controller(f'[job]\ncommand = ["python", "-c", "{DAEMONISING}"]')
        eventually(lambda: [log.read_text().count("up") for log in out.glob("logs/replica*")].count(2) == 3)
    assert len(marked_processes(mark)) > 10

    # A terminal signals the whole group.
    os.killpg(process.pid, number)
    assert process.wait(60) == (-9 if number == signal.SIGKILL else 3)
    # The namespaces have no names, so they go with their last process.
    eventually(lambda: not marked_processes(mark), 30)
    assert (out / "report.html").exists() == (number != signal.SIGKILL)
    checked = cli("check", out)
    assert checked.returncode == 3
    assert ("stops short" if number == signal.SIGKILL else "interrupted") in checked.stdout


def test_a_killed_agent_takes_its_processes_with_it_and_the_run_is_inconclusive(controller, tmp_path):
    process, mark = controller(f'[job]\nreplicas = 1\ncommand = ["python", "-c", "{DAEMONISING}"]')
    (spawned,) = eventually(
        lambda: [each for each in events(tmp_path / "out", ev.Spawned) if each.component == 0]
    )
    os.kill(parent_of(parent_of(spawned.pid)), signal.SIGKILL)
    assert process.wait(60) == 3
    eventually(lambda: not marked_processes(mark), 30)
    assert "the agent on host-0 was lost" in (tmp_path / "out" / "result.json").read_text()


def parent_of(pid):
    with open(f"/proc/{pid}/stat") as file:
        return int(file.read().rpartition(")")[2].split()[1])


def test_an_agent_whose_lease_runs_out_ends_what_it_started(monkeypatch):
    monkeypatch.setattr(channel, "LEASE", 2.0)
    monkeypatch.setattr(channel.Channel, "_renew_lease", lambda self: None)
    heard = []
    link = channel.Channel(
        Host("host", dialler([sys.executable]), False, "", "127.0.0.1", "lo"), heard.append
    )
    eventually(lambda: heard)
    link.send(Spawn(component=0, argv=["sleep", "999"], is_module=False, env={}, log="log"))
    eventually(lambda: isinstance(heard[-1], channel.ChannelClosed))
    link.close()
    assert [each["type"] for each in heard if isinstance(each, dict)] == ["spawned", "gap", "exited"]
    assert not os.path.exists(f"/proc/{heard[1]['pid']}")


@pytest.mark.soak
def test_twenty_sigkills_at_random_moments_leave_no_process_rule_or_namespace(tmp_path, temporary):
    """Rules live only in the run's namespaces, which have no names, and so go with their last process."""
    scenario = tmp_path / "scenario.toml"
    scenario.write_text(TROUBLED)
    dice, in_force = random.Random(0), 0
    for number in range(20):
        out, mark = tmp_path / f"out-{number}", uuid.uuid4().hex
        env = {**os.environ, "MARK": mark, "TMPDIR": temporary}
        with subprocess.Popen(
            [*CLI, "run", scenario, "--out", out], env=env, stdout=subprocess.DEVNULL
        ) as process:
            try:
                # One in four is killed while it is still starting up.
                if number % 4:
                    eventually(lambda out=out: len(events(out, ev.FaultLanded)) >= 2)
                else:
                    eventually((out / "history.jsonl").exists)
                time.sleep(dice.uniform(0, 2))
                namespaces = set(marked_processes(mark).values()) - {os.readlink("/proc/self/ns/net")}
            finally:
                process.kill()
        in_force += len(events(out, ev.FaultLanded)) - len(events(out, ev.FaultEnded)) >= 2
        eventually(lambda mark=mark: not marked_processes(mark), 30)
        assert not namespaces & set(marked_processes("").values())
        assert not [name for name in os.listdir(temporary) if name.startswith(scratch.PREFIX)]
    assert in_force >= 15


@pytest.mark.slow
def test_cleanup_removes_what_a_dead_run_left_and_only_that(controller, tmp_path, temporary, monkeypatch):
    monkeypatch.setattr(scratch, "parent", lambda: temporary)
    process, mark = controller(f'[job]\nreplicas = 1\ncommand = ["python", "-c", "{DAEMONISING}"]')
    eventually(lambda: [log.read_text().count("up") for log in tmp_path.glob("out/logs/replica*")] == [2])
    os.mkdir(f"{temporary}/trainquake-notes")
    assert list(scratch.abandoned()) == []

    # Only the death of the controller, the agent and the subreaper together leaves a process.
    (spawned,) = eventually(
        lambda: [each for each in events(tmp_path / "out", ev.Spawned) if each.component == 0]
    )
    is_removed = [parent_of(spawned.pid), parent_of(parent_of(spawned.pid)), process.pid]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in is_removed:
            os.kill(pid, number)
    eventually(lambda: len(marked_processes(mark)) == 2)
    env = {**os.environ, "TMPDIR": temporary}
    assert "and 2 processes" in cli("cleanup", "--dry-run", env=env).stdout
    assert len(marked_processes(mark)) == 2
    assert cli("cleanup", env=env).returncode == 0
    assert not marked_processes(mark)
    assert os.listdir(temporary) == ["trainquake-notes"]
    assert (tmp_path / "out" / "history.jsonl").exists()
