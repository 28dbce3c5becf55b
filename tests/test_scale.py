"""What keeps a large run cheap must hide nothing, and a controller in trouble must not pass a run or slow
it.
"""

import contextlib
import itertools
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import msgspec
import pytest
import torch

from support import CLI, ROOT, cli, events, eventually
from trainquake import BitFlip, Kill
from trainquake.checks.result import judge
from trainquake.history import events as ev
from trainquake.history import records, store
from trainquake.history.timeline import Timeline
from trainquake.probe import digest
from trainquake.probe.commits import Commits

sys.path.append(str(ROOT / "benchmarks"))
from generated import generate


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    generate(folder := tmp_path_factory.mktemp("generated") / "run", replicas=4, ranks=3, steps=80, faults=2)
    return folder


def judged(folder, change=lambda event: event):
    history = (each for event in store.read_history(folder) if (each := change(event)))
    run = Timeline(store.read_plan(folder), history, store.read_baseline(folder))
    return run, {check.name: check for check in judge(run).checks}


def at_step_25(kind, replica, change):
    """Changes one event of rank 2 in the middle of a calm stretch."""
    step = [0]

    def changed(event):
        if (getattr(event, "replica", None), getattr(event, "rank", None)) != (replica, 2):
            return event
        step[0] = event.max_step + 1 if isinstance(event, ev.Quorum) else step[0]
        return change(event) if isinstance(event, kind) and step[0] == 25 else event

    return changed


def test_summing_up_uneventful_rounds_changes_no_finding(generated, monkeypatch):
    run, summed = judged(generated)
    monkeypatch.setattr(records, "_KEPT_AFTER_NEWS", 10**6)
    whole_run, whole = judged(generated)
    assert sum(len(rank.rounds) for rank in run.records.ranks) < 0.7 * sum(
        len(rank.rounds) for rank in whole_run.records.ranks
    )
    assert {name: check.summary for name, check in summed.items()} == {
        name: check.summary for name, check in whole.items()
    }
    assert run.curve().loss == pytest.approx(whole_run.curve().loss)


@pytest.mark.parametrize("replica", [0, 3])
@pytest.mark.parametrize(
    ("kind", "change", "check", "verdict", "said"),
    [
        (
            ev.Digest,
            lambda e: msgspec.structs.replace(e, state=ev.State("x", "y")),
            "replica-agreement",
            "fail",
            "replica {} differs",
        ),
        (
            ev.Digest,
            lambda e: None,
            "replica-agreement",
            "inconclusive",
            "replica {} gave no digest for step 25",
        ),
        (
            ev.Vote,
            lambda e: msgspec.structs.replace(e, loss=None, finite=False),
            "loss-parity",
            "fail",
            "NaN or infinite at step 25",
        ),
    ],
    ids=["differs", "missing", "nan"],
)
def test_one_bad_round_of_one_rank_is_still_seen(generated, replica, kind, change, check, verdict, said):
    found = judged(generated, at_step_25(kind, replica, change))[1][check]
    assert found.verdict == verdict and said.format(replica) in found.summary


def test_a_history_that_stops_short_is_judged_up_to_its_last_vote(generated):
    run, found = judged(generated, lambda e: None if isinstance(e, ev.Ending | ev.RunEnded) else e)
    votes = [each for each in store.read_history(generated) if isinstance(each, ev.Vote)]
    assert run.end == max(vote.t for vote in votes) and run.last_step == 80
    assert found["replica-agreement"].verdict == "inconclusive"


def test_an_event_of_a_rank_that_never_joined_spoils_the_pass(generated):
    stranger = at_step_25(ev.Contribution, 1, lambda e: msgspec.structs.replace(e, incarnation=9))
    found = judged(generated, stranger)[1]["replica-agreement"]
    assert found.verdict == "inconclusive" and "lacks the events before it" in found.summary


def test_sampled_digests_still_catch_a_divergence_and_follow_each_heal(quake):
    run = quake(BitFlip(target="replica:1", at_step=11), digest_every=10, steps=25)
    run.assert_fails("replica-agreement", match="from step 20 on")
    assert sum(each.state is not None for each in events(run, ev.Digest) if each.replica == 0) == 6
    quake(Kill(at_step=6), bug="unsaved-scheduler", digest_every=1000).assert_fails("replica-agreement")


def test_a_digest_on_a_device_is_read_off_the_trainer_s_thread(monkeypatch):
    """CPU tensors take the device's path here. It has never run on a GPU."""
    readers, sent, tolist = [], [], torch.Tensor.tolist
    monkeypatch.setattr(digest, "is_on_a_device", lambda tensor: True)
    monkeypatch.setattr(
        torch.Tensor, "tolist", lambda self: readers.append(threading.current_thread()) or tolist(self)
    )
    link = SimpleNamespace(event=lambda kind, **fields: sent.append(fields), guard=contextlib.nullcontext())
    weights = torch.arange(5000.0)
    Commits(link, SimpleNamespace(outer=())).report(7, 1, lambda: ([weights], []))
    before = digest.Digest([weights.clone()])
    weights += 1
    eventually(lambda: sent)
    assert threading.current_thread() not in readers
    assert (sent[0]["step"], sent[0]["state"]["parameters"]) == (7, before.result())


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
    votes = [vote for vote in events(tmp_path / "out", ev.Vote) if vote.replica == 0]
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
        and "No space left" in done.stderr
        and "Traceback" not in done.stderr
    )
    assert cli("check", tmp_path / "disk.copy").returncode == 3
