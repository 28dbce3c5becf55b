"""Cheap digests must hide nothing, and a controller in trouble must not pass a run or slow it."""

import contextlib
import itertools
import signal
import subprocess
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from support import CLI, cli, events, eventually
from trainquake import BitFlip, Kill
from trainquake.history import events as ev
from trainquake.host.probe.agent_link.backlog import Backlog
from trainquake.host.probe.state.commits import Commits
from trainquake.host.probe.state.parts import of_tensors
from trainquake.host.probe.state.readings import Readings
from trainquake.host.probe.tensors import digest


def test_sampled_digests_still_catch_a_divergence_and_follow_each_heal(quake):
    run = quake(BitFlip(target="replica:1", at_step=11), digest_every=10, steps=25)
    run.assert_fails("replica-agreement", match="from step 20 on")
    digests = [digest for digest in events(run, ev.Digest) if digest.replica == 0][:25]
    steps = [step for step, digest in enumerate(digests, 1) if digest.state]
    assert steps == [1, 2, 3, 4, 10, 20, 25]
    quake(Kill(at_step=6), bug="unsaved-scheduler", digest_every=1000).assert_fails("replica-agreement")


def test_a_digest_on_a_device_is_read_off_the_trainer_s_thread(monkeypatch):
    """CPU tensors take the device's path here. It has never run on a GPU."""
    readers, sent, tolist = [], [], torch.Tensor.tolist
    monkeypatch.setattr(digest, "is_on_a_device", lambda tensor: True)
    monkeypatch.setattr(
        torch.Tensor, "tolist", lambda self: readers.append(threading.current_thread()) or tolist(self)
    )
    link = SimpleNamespace(
        event=lambda kind, **fields: kind == "digest" and sent.append(fields),
        backlog=Backlog(contextlib.nullcontext()),
    )
    weights = torch.arange(5000.0)
    optimizers = SimpleNamespace(outer=(), learning_rates=list)
    held = [of_tensors("model", [("weight", weights)])]
    inventory = SimpleNamespace(optimizers=optimizers, parts=lambda _: held, changed_by_forward=())
    Commits(link, Readings(link, inventory)).report(7, 1, None)
    before = digest.TensorDigest([weights.clone()])
    weights += 1
    eventually(lambda: sent)
    assert threading.current_thread() not in readers
    assert (sent[0]["step"], sent[0]["parts"]) == (7, before.result())


LONG = (
    'job = { replicas = 2, duration = "%s", options = { layers = 1,'
    ' batch = 32 } }\nexpect = { skip = ["loss-parity"] }'
)


@pytest.mark.slow
def test_a_controller_that_is_stopped_for_a_while_slows_no_rank_and_loses_nothing(tmp_path):
    (tmp_path / "s.toml").write_text(LONG % "8s")
    with subprocess.Popen([*CLI, "run", tmp_path / "s.toml", "--out", tmp_path / "out"]) as controller:
        eventually(lambda: events(tmp_path / "out", ev.ClockStarted))
        controller.send_signal(signal.SIGSTOP)
        time.sleep(5)
        controller.send_signal(signal.SIGCONT)
        assert controller.wait(120) == 0
    votes = [vote for vote in events(tmp_path / "out", ev.StepEnded) if vote.replica == 0]
    assert [vote.step for vote in votes] == list(range(1, len(votes) + 1))
    assert max(b.t - a.t for a, b in itertools.pairwise(votes)) < 4


@pytest.mark.slow
def test_a_full_disk_never_gives_a_pass(tmp_path):
    (tmp_path / "s.toml").write_text(LONG % "1h")
    (disk := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=300k tmpfs "$0" && "$@"; echo "status $?"; cp -r "$0/out" "$0.copy"'
    run = [*CLI, "run", tmp_path / "s.toml", "--out", disk / "out"]
    done = subprocess.run(
        ["unshare", "--map-root-user", "--mount", "sh", "-c", script, disk, *run],
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert (
        done.stdout.endswith("status 3\n")
        and f"No space left on device: '{disk}/out/" in done.stderr
        and "Traceback" not in done.stderr
    )
    assert cli("check", tmp_path / "disk.copy").returncode == 3


@pytest.mark.slow
@pytest.mark.parametrize("length", [{"steps": 23}, {"steps": None, "duration": "8s"}])
def test_a_large_model_is_sampled_by_default_and_its_last_step_is_not_left_out(quake, length):
    options = {"dim": 512, "layers": 5, "heads": 8, "batch": 1, "context": 8}
    timeouts = {"heartbeat": "5s", "collective": "20s", "join": "30s"}
    run = quake(workload="tiny-llama", replicas=2, options=options, env={}, timeouts=timeouts, **length)
    run.assert_passed()
    assert "that were sampled" in run.checks["replica-agreement"].summary
    ranks = run.timeline.records.ranks
    compared = set.intersection(
        *({r.step for r in rank.rounds if r.digest and r.digest.state} for rank in ranks)
    )
    left_out = [r.step for rank in ranks for r in rank.rounds if r.digest and r.digest.sampled_out]
    assert max(compared) > max(left_out)
