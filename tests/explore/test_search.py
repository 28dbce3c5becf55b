"""The search, its shrinking, the public strategies, and rerun."""

import json
import random

import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st

import trainquake
from support import TIMEOUTS, cli
from trainquake import (
    BadInput,
    CollectiveError,
    Expect,
    Freeze,
    Job,
    Kill,
    Latency,
    Profile,
    Scenario,
    load_scenario,
)
from trainquake.explore.search.coverage import Coverage
from trainquake.explore.search.searcher import Searcher
from trainquake.explore.search.shrinking import shrink
from trainquake.explore.search.space import Space
from trainquake.runs.rerun import plan_to_repeat
from trainquake.runs.running import carry_out
from trainquake.scenario.plan import make_plan
from trainquake.strategies import fault_plans

DEADLY = {"kill", "terminate", "segfault", "exit", "exception", "oom", "host-loss"}


@given(st.data(), st.integers(1, 4), st.sampled_from(["restart", "none"]))
def test_every_plan_is_valid_and_leaves_a_copy_of_the_weights(data, replicas, orchestrator):
    job = Job(replicas=replicas, min_replicas=data.draw(st.integers(1, replicas)), orchestrator=orchestrator)
    faults = data.draw(fault_plans(job))
    make_plan(Scenario(job=job, faults=faults))
    assert "bit-flip" not in {fault.kind for fault in faults}
    for first, second in zip(faults, [*faults[1:], None], strict=True):
        together = [first, second] if second and second.when == "during-recovery" else [first]
        lost = {fault.target for fault in together if fault.kind in DEADLY} - {"lighthouse", "healer"}
        assert len(lost) < replicas and not (lost and orchestrator == "none")
        if first.lasts == float("inf"):
            assert second is None and job.min_replicas < replicas and first.target != "lighthouse"


def test_plans_shrink_towards_one_kill():
    (fault,) = find(fault_plans(), lambda faults: True, settings=settings(max_examples=5, database=None))
    assert fault.kind == "kill"
    assert {fault.kind for fault in find(fault_plans(kinds=["Freeze"]), lambda faults: len(faults) == 1)} == {
        "freeze"
    }
    with pytest.raises(BadInput, match="did you mean 'freeze'"):
        fault_plans(kinds=["freez"])


def test_preferring_what_is_new_covers_more_than_chance():
    cells, dice = Space(Job(), lambda fault: fault.needs not in ("gpu", "rccl")).cells, random.Random(0)
    guided, uniform = Coverage(cells), Coverage(cells)
    for _ in range(30):
        guided.landed.add(guided.newest(cells, dice))
        uniform.landed.add(dice.choice(cells))
    assert guided.figures()["kinds"][0] == guided.figures()["kinds"][1] > uniform.figures()["kinds"][0]
    assert guided.figures()["pairs"] > uniform.figures()["pairs"]


def after_recovery(kind, **keys):
    return kind(at_step=1, when="after-recovery", **keys)


def test_shrinking_keeps_the_two_faults_that_matter_and_makes_them_simple():
    cause = (
        after_recovery(Latency, target="replica:0", phase="before-commit"),
        after_recovery(CollectiveError, target="replica:1"),
    )
    noise = [(after_recovery(Freeze, target="replica:2", duration=seconds),) for seconds in (1, 2, 3, 4)]

    def fails(faults):
        return any(each.kind == "latency" for each in faults) and any(
            each.target == "replica:1" for each in faults
        )

    best = shrink([noise[0], cause[:1], *noise[1:], cause[1:]], fails, Job(replicas=3))
    assert [fault.label() for fault in best] == [
        "latency(replica:0, before-commit)",
        "kill(replica:1, before-quorum)",
    ]


@pytest.mark.slow
def test_faults_wait_for_calm_and_for_trouble(quake):
    run = quake(
        # Inside the allreduce, a freeze can make a second replica refuse the step and heal.
        Freeze(target="replica:1", at_step=3, phase="before-commit", duration="2s"),
        Kill(target="healer", at_step=1, when="during-recovery"),
        Kill(target="replica:0", at_step=1, when="after-recovery"),
        steps=4,
        options={"min_replicas": 2},
    )
    run.assert_passed()
    frozen, healer, last = run.faults
    assert (frozen.kind, healer.victim, last.victim) == ("freeze", "replica:1", "replica:0")
    assert last.at > healer.at + healer.recovery.seconds


@pytest.mark.slow
def test_a_fault_whose_trouble_never_comes_holds_up_no_other(quake):
    faults = [
        CollectiveError(at_step=2),
        Kill(target="healer", at_step=1, when="during-recovery"),
        CollectiveError(at_step=1, when="after-recovery"),
    ]
    run = quake(*faults, steps=4)
    run.assert_inconclusive("faults-landed", match="had recovered from the fault above before")
    assert [fault.landed for fault in run.faults] == [True, True, False]


@pytest.mark.slow
def test_the_search_finds_the_survivor_crash_and_writes_a_scenario_that_repeats_it(tmp_path):
    job = Job(options={"layers": 1, "without": ["ddp-survivor-crash"]}, timeouts=TIMEOUTS)
    searcher = Searcher(Scenario(job=job, expect=Expect(max_stall="5s")), Profile(), print, [])
    assert (
        searcher.search(tmp_path, 280, seed=0, enough=lambda finding: "ddp.py" in finding.symptom.name) == ""
    )
    (path,) = tmp_path.glob("findings/*ddp*.toml")
    assert len(load_scenario(path).faults) == 1
    assert "torchft/ddp.py" in path.with_suffix(".md").read_text() and "Reproduced in" in path.read_text()
    trainquake.run(path, out=tmp_path / "again").assert_fails("blast-radius", match="ddp.py")


@pytest.mark.soak
def test_a_job_that_fails_with_no_fault_is_a_finding_and_one_that_cannot_run_is_none(tmp_path):
    done = cli("search", "defect-first-step-scale", "--budget", "1m", "--out", tmp_path / "a")
    assert done.returncode == 1
    assert json.loads((tmp_path / "a/search.json").read_text())["findings"][0]["faults"] == 0
    (tmp_path / "broken.toml").write_text('job = { command = ["false"] }')
    done = cli("search", tmp_path / "broken.toml", "--out", tmp_path / "b")
    assert done.returncode == 3 and "without any fault" in done.stdout


@pytest.mark.slow
def test_a_rerun_puts_each_timed_random_fault_where_it_landed(quake, tmp_path):
    first = quake(
        CollectiveError(at="100ms", phase="before-allreduce"),
        Kill(at="600ms"),
        steps=None,
        duration="1s",
        options={"min_replicas": 2},
    )
    plan = plan_to_repeat(first.folder, None)
    (tmp_path / "again").mkdir()
    again = carry_out(plan, tmp_path / "again")
    again.assert_passed()
    assert [(each.kind, each.victim) for each in again.faults] == [
        (each.kind, each.victim) for each in first.faults
    ]
    assert again.faults[0].step == first.faults[0].step
    # The controller's count of a timed fault's step can be one behind the victim's.
    assert again.faults[1].step - first.faults[1].step in (0, 1, 2) and again.faults[1].phase is not None


def test_a_rerun_tries_again_a_fault_that_never_landed(quake):
    first = quake(Kill(target="healer", at_step=1), steps=4, expect={"max_recovery": "2s"})
    first.assert_inconclusive("faults-landed")
    assert [fault.label() for fault in plan_to_repeat(first.folder, None).faults] == [
        fault.label() for fault in first.timeline.plan.faults
    ]


def test_shrinking_may_not_kill_the_only_copy_of_the_weights():
    frozen = after_recovery(Freeze, target="replica:1", duration=5)
    faults = (frozen, Kill(target="donor", at_step=1, when="during-recovery"))
    assert Space(Job(replicas=3)).is_survivable(faults)
    assert not Space(Job(replicas=2)).is_survivable(faults)
    assert not Space(Job(orchestrator="none")).is_survivable([after_recovery(Kill)])


@pytest.mark.slow
def test_a_run_whose_replay_fails_is_not_counted_as_survived(tmp_path):
    (tmp_path / "broken.py").write_text("def replica(seed):\n    raise RuntimeError('no such data')\n")
    job = Job(options={"layers": 1}, timeouts=TIMEOUTS)
    expect = Expect(replay=f"{tmp_path}/broken.py:replica")
    searcher = Searcher(Scenario(job=job, expect=expect), Profile(), print, [])
    assert "no such data" in searcher.search(tmp_path, 60, seed=0)
    assert searcher.verdicts == {"inconclusive": 1}
