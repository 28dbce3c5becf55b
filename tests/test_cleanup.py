"""However the controller ends, nothing that it started is left, and what it wrote can be read."""

import os
import signal
import subprocess
import sys
import uuid

import pytest

from support import CLI, cli, events, eventually, marked_processes
from trainquake.backends import Host, channel
from trainquake.history import events as ev

DAEMONISING = (
    "import os, time; os.fork() or (os.setsid(), os.fork() and os._exit(0)); print('up'); time.sleep(999)"
)


@pytest.fixture
def controller(tmp_path):
    started = []

    def start(scenario):
        (tmp_path / "scenario.toml").write_text(scenario)
        (tmp_path / "tmp").mkdir()
        mark = uuid.uuid4().hex
        process = subprocess.Popen(
            [*CLI, "run", tmp_path / "scenario.toml", "--out", tmp_path / "out"],
            env={**os.environ, "MARK": mark, "TMPDIR": str(tmp_path / "tmp")},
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
        (signal.SIGKILL, True),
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
        eventually(lambda: [log.read_text() for log in out.glob("logs/replica*")].count("up\nup\n") == 3)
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
        lambda: [each for each in events(tmp_path / "out", ev.Spawned) if each.replica == 0]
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
    link = channel.Channel(Host("host", "127.0.0.1", [sys.executable], isolated=False), heard.append)
    eventually(lambda: heard)
    request = {
        "op": "spawn",
        "replica": 0,
        "incarnation": 0,
        "rank": None,
        "argv": ["sleep", "999"],
        "env": {},
    }
    flags = dict.fromkeys(("module", "warm", "listens", "new_port"))
    link.send({**request, **flags, "cwd": "/", "log": "log", "port_variables": []})
    eventually(lambda: heard[-1].get("op") == "closed")
    link.close()
    assert [message["type"] for message in heard if "type" in message] == ["spawned", "gap", "exited"]
    assert not os.path.exists(f"/proc/{heard[1]['pid']}")
