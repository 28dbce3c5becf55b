"""One wrong event of one rank among many is still seen."""

import sys

import msgspec
import pytest

from guarded_jobs import plant, run_guarded
from support import ROOT
from trainquake.history import events as ev
from trainquake.history import store
from trainquake.history.timeline import Timeline
from trainquake.runs.judging import judge

sys.path.append(str(ROOT / "benchmarks"))
from generated import generate


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    generate(folder := tmp_path_factory.mktemp("generated") / "run", replicas=4, ranks=3, steps=80, faults=2)
    return folder


def judged(folder, *changes, device="cpu"):
    """Each change gives the events that take an event's place."""
    history, plan = store.read_history(folder), store.read_plan(folder)
    for change in changes:
        history = [each for event in history for each in change(event)]
    plan = plan.model_copy(
        update={
            "profile": plan.profile.model_copy(update={"device": device}),
            "expect": plan.expect.model_copy(update={"min_participants": 2}),
        }
    )
    run = Timeline(plan, history, store.read_baseline(folder))
    return run, {check.name: check for check in judge(run).checks}


def at_step(wanted, kind, replica, change):
    """Changes one event of rank 2. No fault is near steps 25 and 78 to 80."""
    step = [0]

    def changed(event):
        if (getattr(event, "replica", None), getattr(event, "rank", None)) != (replica, 2):
            return [event]
        step[0] = event.max_step + 1 if isinstance(event, ev.StepStarted) else step[0]
        return change(event) if isinstance(event, kind) and step[0] == wanted else [event]

    return changed


def with_(**fields):
    return lambda event: [msgspec.structs.replace(event, **fields)]


def then(kind, **fields):
    return lambda e: [e, kind(t=e.t, replica=e.replica, attempt=e.attempt, rank=e.rank, **fields)]


def dropped(event):
    return []


def on_a_gpu():
    """There a digest names its step, and comes after the next round has begun."""
    steps, waiting = {}, {}

    def changed(event):
        who = tuple(getattr(event, field, None) for field in ("replica", "attempt", "rank"))
        match event:
            case ev.Joined():
                return with_(group="NCCL")(event)
            case ev.Ready():
                return with_(device="cuda")(event)
            case ev.StepEnded():
                steps[who] = event.step
            case ev.Digest():
                waiting[who] = with_(step=steps[who])(event)
                return []
            case ev.Contribution():
                return [event, *waiting.pop(who, [])]
        return [event]

    return changed


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_unchanged_history_passes(generated, device):
    run, _ = judged(generated, *[on_a_gpu()] * (device == "cuda"), device=device)
    assert judge(run).verdict == "pass"


OTHER = ev.State("x", "y")
BAD_ROUNDS = {
    "differs": (ev.Digest, with_(state=OTHER), "replica-agreement", "fail", "replica {} differs"),
    "missing": (
        ev.Digest,
        dropped,
        "replica-agreement",
        "inconclusive",
        "replica {} gave no digest for step 25",
    ),
    "nan": (
        ev.StepEnded,
        with_(loss=None, finite=False),
        "loss-parity",
        "fail",
        "NaN or infinite at step 25",
    ),
    "not-finite": (ev.StepEnded, with_(finite=False), "loss-parity", "fail", "NaN or infinite at step 25"),
    "alone": (
        ev.StepEnded,
        with_(participants=1),
        "quorum-continuity",
        "fail",
        "step 25 was committed with 1",
    ),
    "behind": (ev.StepStarted, with_(step=23), "peer-heal", "fail", "replica {} rank 2 went on from step 23"),
    "rolled-back": (ev.StepStarted, with_(step=21, max_step=21), "quorum-continuity", "fail", "went back"),
    "no-donor": (
        ev.Contribution,
        then(ev.Healed, state=OTHER),
        "peer-heal",
        "inconclusive",
        "replica {} rank 2",
    ),
}


@pytest.mark.parametrize("replica", [0, 3])
@pytest.mark.parametrize("name", BAD_ROUNDS)
def test_one_bad_round_of_one_rank_is_still_seen(generated, replica, name):
    kind, change, check, verdict, said = BAD_ROUNDS[name]
    found = judged(generated, at_step(25, kind, replica, change))[1][check]
    assert found.verdict == verdict and said.format(replica) in found.summary


def going_back(steps, first=0):
    """After step 25 the job redoes that many in the same quorum. Rank `first` hears of it first."""

    def changed(event):
        if isinstance(event, ev.StepStarted) and event.max_step >= 25:
            t, max_step = event.t - 0.2 * (event.rank == first), event.max_step - steps
            return with_(t=t, step=max(0, event.step - steps), max_step=max_step)(event)
        if isinstance(event, ev.StepEnded) and event.step > 25:
            return with_(step=event.step - steps)(event)
        return [event]

    return changed


@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize("steps", [1, 15])
def test_a_rollback_fails_whichever_rank_is_first(generated, steps, first):
    found = judged(generated, going_back(steps, first))[1]["quorum-continuity"]
    assert (
        found.verdict == "fail" and f"the job went back from step 25 to step {25 - steps}" in found.evidence
    )


@pytest.mark.parametrize("replica", [0, 3])
def test_a_step_that_is_redone_is_not_mixed_with_its_first_try(tmp_path, replica):
    generate(folder := tmp_path / "run", replicas=4, ranks=3, steps=50, faults=0)

    def same_states(event):
        return with_(state=ev.State("same", "same"))(event) if isinstance(event, ev.Digest) else [event]

    changes = same_states, at_step(36, ev.Digest, replica, with_(state=OTHER)), going_back(15)
    _, found = judged(folder, *changes)
    assert f"replica {replica} differs" in found["replica-agreement"].summary


@pytest.mark.parametrize(("rate", "verdict"), [(3e-4, "pass"), (1.0, "fail")])
def test_a_healer_whose_donor_is_lost_is_followed_by_another_replica(tmp_path, rate, verdict):
    generate(tmp_path / "run", replicas=5, ranks=3, steps=60, faults=1)
    events = list(store.read_history(tmp_path / "run"))
    donor, healed = (next(e for e in events if isinstance(e, kind)) for kind in (ev.Sent, ev.Healed))
    bystander = min({0, 1, 2} - {donor.replica, healed.replica})
    late = []

    def changed(event):
        if not isinstance(event, ev.RankEvent) or event.t < healed.t + 1.9:
            return [event]
        if event.replica == donor.replica:
            return []
        if isinstance(event, ev.StepEnded) and (event.replica, event.rank) == (healed.replica, 2):
            return with_(learning_rates=(rate,))(event)
        # One host's events come late.
        if event.replica == bystander and healed.t + 11.9 < event.t < healed.t + 51.9:
            late.append(event)
            return []
        return [*(late.pop(0) for _ in list(late) if event.replica == bystander), event]

    found = judged(tmp_path / "run", changed)[1]["peer-heal"]
    assert found.verdict == verdict and not any("for only" in line for line in found.evidence)


def test_losses_whose_sum_overflows_fail_parity(generated):
    huge = [at_step(25, ev.StepEnded, replica, with_(loss=1.7e308)) for replica in (0, 3)]
    found = judged(generated, *huge)[1]["loss-parity"]
    assert found.verdict == "fail" and "NaN or infinite at step 25" in found.summary


def test_a_held_out_loss_that_comes_during_the_next_round_keeps_its_step(generated):
    late = at_step(26, ev.Contribution, 3, then(ev.HeldOut, loss=5.0))
    assert judged(generated, late)[0].curve().held_out == {25: 5.0}


@pytest.mark.parametrize(("step", "verdict"), [(78, "inconclusive"), (79, "pass")])
def test_a_gpu_may_owe_only_its_last_two_digests(generated, step, verdict):
    found = judged(generated, at_step(step, ev.Digest, 3, dropped), on_a_gpu(), device="cuda")[1]
    assert found["replica-agreement"].verdict == verdict


def test_a_history_that_stops_short_is_judged_up_to_its_last_vote(generated):
    run, found = judged(generated, lambda e: [] if isinstance(e, ev.Ending | ev.RunEnded) else [e])
    votes = [each for each in store.read_history(generated) if isinstance(each, ev.StepEnded)]
    assert run.end == max(vote.t for vote in votes) and run.last_step == 80
    assert found["replica-agreement"].verdict == "inconclusive"


def test_an_event_of_a_rank_that_never_joined_spoils_the_pass(generated):
    stranger = at_step(25, ev.Contribution, 1, with_(attempt=9))
    found = judged(generated, stranger)[1]["replica-agreement"]
    assert found.verdict == "inconclusive" and "lacks the events before it" in found.summary


#: After a restart, rank 1 begins to train only once rank 0 has been killed at its load.
LATE_SIBLING = """\
import os, sys, time, torch
path, model, step = sys.argv[1] + os.environ["RANK"], torch.nn.Linear(2, 1), 0
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
is_second_start = os.environ["TRAINQUAKE_ATTEMPT"].endswith("/1")
if os.path.exists(path):
    # In the third start, rank 0 has finished by then.
    time.sleep(int(os.environ["RANK"]) * (1 if is_second_start else 6))
    weights, step = torch.load(path)
    model.load_state_dict(weights)
while (step := step + 1) <= 8:
    time.sleep(0.05)
    optimizer.zero_grad()
    model(torch.full([2], float(step))).sum().backward()
    optimizer.step()
    if step == 2:
        torch.save((model.state_dict(), step), path)
        # Or else the kill could come before one rank has begun.
        while not all(os.path.exists(sys.argv[1] + rank) for rank in "01"):
            time.sleep(0.01)
    time.sleep(20 * (step == 3 and is_second_start))
"""


@pytest.mark.slow
def test_a_rank_that_joins_after_its_sibling_was_killed_or_has_finished_is_no_crash(tmp_path):
    work = plant(tmp_path / "work", {"train.py": LATE_SIBLING})
    faults = [
        {"kind": "kill", "target": "all", "at_step": 6},
        {"kind": "kill", "target": "rank:0", "at_step": 6, "phase": "loading", "file_operation": 1},
    ]
    command = "torchrun", "--nproc-per-node=2", "--monitor-interval=4", "train.py", "{run_dir}/ck"
    run = run_guarded(work, *command, faults=faults)
    assert [fault.landed for fault in run.faults] == [True, True]
    run.assert_blast_radius()


@pytest.mark.slow
def test_a_rank_that_first_joins_after_its_sibling_has_saved_is_no_restart(tmp_path):
    late = "time.sleep(3 * int(os.environ['RANK']))\nif os.path.exists(path):"
    script = LATE_SIBLING.replace("if os.path.exists(path):", late).replace("while not all(", "while 0 and (")
    work = plant(tmp_path / "work", {"train.py": script})
    run = run_guarded(work, "torchrun", "--nproc-per-node=2", "train.py", "{run_dir}/ck")
    assert run.checks["lost-work"].verdict == "skipped"
