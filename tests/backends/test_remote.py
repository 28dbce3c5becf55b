"""What holds on every backend whose hosts are elsewhere."""

import json
import os
import signal
import sys

import pytest
from sites import IDLE, LAB, all_up, on_machine, processes_with, profile

import trainquake
from interposed_hosts import AS_NOBODY, knock
from support import cli, events, eventually
from trainquake import Expect, Freeze, Job, Scenario
from trainquake.backends import channel
from trainquake.controller.dispatch import Dispatcher
from trainquake.history import events as ev
from trainquake.host.system import scratch

ODD = "a b 'c' \"d\" $HOME $(id) $$ `x` \\n ü"
NO_BASELINE = Expect(skip=["loss-parity"])


@pytest.fixture
def left_behind():
    """The folders of runs that have died since the test began."""
    before = set(scratch.abandoned())
    return lambda: set(scratch.abandoned()) - before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_the_controller_leaves_nothing_and_spares_a_bystander(
    site, controller, left_behind, number
):
    with site.bystander():
        process, out = controller(IDLE)
        all_up(out)
        assert site.ours()
        os.killpg(process.pid, number)
        assert process.wait(120) == (3 if number == signal.SIGINT else -9)
        # Well within an agent's lease, so this is the controller's or the reaper's doing.
        eventually(lambda: not site.ours() and not left_behind(), 45)
    assert cli("check", out).returncode == 3


def test_a_sigkill_while_hosts_are_being_made_leaves_nothing(site, controller, left_behind):
    process, _ = controller(IDLE)
    eventually(site.ours)
    process.kill()
    process.wait()
    eventually(lambda: not left_behind() and not site.ours(), 45)


def test_cleanup_finishes_what_a_killed_reaper_could_not(site, controller):
    process, out = controller(IDLE)
    all_up(out)
    for pid in (*processes_with("trainquake.backends.reaper"), process.pid):
        os.kill(pid, signal.SIGKILL)
    process.wait()
    assert f"whatever the {LAB} run trainquake-" in cli("cleanup", "--dry-run").stdout
    assert site.ours()
    assert cli("cleanup").returncode == 0
    eventually(lambda: not site.ours(), 30)


def test_a_host_that_somebody_else_takes_away_is_reported_as_such(site, controller):
    process, out = controller(IDLE)
    all_up(out)
    cause = site.take_away("host-1")
    assert process.wait(120) == 3
    result = json.loads((out / "result.json").read_text())
    assert cause in result["summary"]
    assert "fail" not in {check["verdict"] for check in result["checks"]}
    eventually(lambda: not site.ours(), 30)


SERVER = """
import socket
server = socket.create_server(("", 0))
print("up", server.getsockname()[1], flush=True)
while True:
    with server.accept()[0] as client:
        try: client.sendall(client.recv(5))
        except OSError: pass
"""


def test_a_jobs_server_turns_away_other_machines_and_other_users(site, controller):
    process, out = controller(
        f"job = {{ replicas = 2, command = {json.dumps([sys.executable, '-c', SERVER])} }}"
    )
    all_up(out)
    hosts = {host.component: host for host in eventually(lambda: events(out, ev.HostReady))}
    server = hosts[0].address, (out / "logs/replica-0.0.log").read_text().split()[1]
    # The controller's machine is none of the run's hosts.
    assert knock([], *server) == "refused"
    if LAB in ("slurm", "ssh"):
        own, other = (on_machine(hosts[replica].machine) for replica in (0, 1))
        assert knock([*own, *AS_NOBODY], *server) == knock([*other, *AS_NOBODY], *server) == "refused"
        assert knock([*own, "setpriv", f"--reuid={os.getuid()}"], *server) == "answered"
    eventually(lambda: any("turned away" in warning.text for warning in events(out, ev.Warned)))
    process.terminate()
    assert process.wait(120) == 3
    eventually(lambda: not site.ours(), 30)


def test_odd_text_arrives_intact_and_a_failed_run_leaves_nothing(site, tmp_path, odd_folder, monkeypatch):
    (odd_folder / "note").write_text("found")
    python = odd_folder / "py thon$X"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    monkeypatch.setenv("PASSED", ODD)
    table = {"python": str(python), "env": {"SET": ODD}, "pass_env": ["PASSED"], "workdir": str(odd_folder)}
    if LAB in ("docker", "kubernetes"):
        table["mounts"] = [*profile().backend_config.mounts, str(odd_folder)]
    script = (
        "import json, os, sys; print(json.dumps([sys.argv[1], *map(os.getenv, ('SET', 'PASSED',"
        " 'OWN')), open('note').read()])); sys.exit(5)"
    )
    job = Job(replicas=1, command=[sys.executable, "-c", script, ODD], env={"OWN": ODD})
    run = trainquake.run(Scenario(name=ODD, job=job), out=tmp_path / ODD, profile=profile(**table))
    assert "exit status 5" in run.summary
    assert json.loads((run.folder / "logs/replica-0.0.log").read_text()) == [*[ODD] * 4, "found"]
    eventually(lambda: not site.ours(), 30)


ASKS = """
import os, urllib.request
for url in (os.environ["TORCHFT_LIGHTHOUSE"] + "/status", "http://outside.invalid/"):
    print(urllib.request.urlopen(url, timeout=60).headers.get("Server", "lighthouse").split("/")[0])
"""


def test_only_the_job_s_outside_traffic_goes_to_the_proxy(site, tmp_path):
    # With -I it has no code of trainquake's in it, and stands for any other program.
    job = Job(replicas=1, command=[sys.executable, "-Ic", ASKS])
    run = trainquake.run(Scenario(job=job), out=tmp_path / "run", profile=profile())
    assert (run.folder / "logs/replica-0.0.log").read_text().split() == ["lighthouse", "BaseHTTP"]
    eventually(lambda: not site.ours(), 30)


def on_each_vote(monkeypatch, act):
    """Calls `act(cluster, vote)` inside the controller, where a test can reach the channels."""
    take = Dispatcher._take

    def watched(self, replica, node, message):
        if isinstance(message, dict) and message.get("type") == "step-ended":
            act(self._cluster, dict(message))
        return take(self, replica, node, message)

    monkeypatch.setattr(Dispatcher, "_take", watched)


def test_dropped_channels_are_reattached_with_nothing_lost(site, tmp_path, monkeypatch):
    def drop(cluster, vote):
        if vote["step"] in (10, 60) and vote["replica"] == 0:
            for (each,) in cluster.channels.values():
                each.hang_up()

    on_each_vote(monkeypatch, drop)
    scenario = Scenario(
        job=Job(replicas=2, steps=120), faults=[Freeze(at_step=12, duration=0.2)], expect=NO_BASELINE
    )
    run = trainquake.run(scenario, out=tmp_path / "run", profile=profile())
    run.assert_passed()
    assert len(events(run, ev.Reattached)) >= 3
    for replica in (0, 1):
        steps = [
            vote.step for vote in events(run, ev.StepEnded) if vote.replica == replica and vote.committed
        ]
        assert steps == list(range(1, len(steps) + 1)) and len(steps) >= 120
    eventually(lambda: not site.ours(), 30)


def test_a_channel_lost_for_good_is_inconclusive(site, tmp_path, monkeypatch):
    def refuse(arguments):
        raise trainquake.errors.BackendError("the cable is cut")

    def cut(cluster, vote):
        if vote["step"] == 10 and vote["replica"] == 1:
            cluster.channels[1][0].host.dial = refuse
            cluster.channels[1][0].hang_up()

    monkeypatch.setattr(channel, "LEASE", 8.0)
    on_each_vote(monkeypatch, cut)
    # The other replica gets to the end by itself, and the budgets are over long before the lease is.
    expect = Expect(skip=["loss-parity"], max_recovery="2s", max_stall="3s")
    run = trainquake.run(
        Scenario(job=Job(replicas=2, min_replicas=1, steps=40, options={"pause": "50ms"}), expect=expect),
        out=tmp_path / "run",
        profile=profile(),
    )
    assert run.verdict == "inconclusive"
    assert "was lost" in run.summary
    eventually(lambda: not site.ours(), 30)
