"""A run that fails says why, and what to do: hangs, slow heals and known defects."""

import sys
from xml.etree import ElementTree

import pytest

from histories import Model
from support import JOBS, ROOT, cli
from trainquake import Freeze, Kill
from trainquake.history import events as ev
from trainquake.history.store import Baseline
from trainquake.runs.judging import judge
from trainquake.stacks.known_defects import _FACTS, known_defects

sys.path.append(str(ROOT / "docs"))
import defect_tables

INSIDE = Kill(target="replica:2", at_step=4, phase="before-allreduce")


def line_of(text):
    lines = (JOBS / "trainer.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line) + 1


def everywhere(run):
    """What the terminal, the page and the JUnit file say."""
    junit = "".join(ElementTree.parse(run.folder / "junit.xml").getroot().itertext())
    return cli("check", run.folder).stdout, run.report.read_text(), junit


def test_the_rank_that_holds_the_gil_is_named_with_its_line_and_the_collective_s_timeout(quake):
    run = quake(bug="one-holds-the-gil", options={"timeout": 70}, expect={"max_stall": 1})
    run.assert_fails("quorum-continuity", match="stalled after step 5")
    (hang,) = run.hangs
    line = f"trainer.py:{line_of('one-holds-the-gil')}"
    assert hang.summary.startswith(f"the others wait for replica 1 holding the GIL at {line}")
    assert "replicas 0 and 2 in gloo:all_reduce number 6" in hang.summary
    assert hang.summary.endswith("the process group's timeout of 70 s")
    assert [group.ranks for group in hang.groups] == [["replica 1"], ["replica 0", "replica 2"]]
    assert all(line in text for text in everywhere(run))


@pytest.mark.slow
def test_ranks_that_wait_for_a_quorum_name_its_timeout(quake):
    timeouts = {"heartbeat": 1, "join": 50, "quorum": 100}
    run = quake(bug="one-sleeps", options={"timeout": 0.5}, timeouts=timeouts, expect={"max_stall": 2})
    summary = run.hangs[-1].summary
    assert f"wait for replica 1 at trainer.py:{line_of('one-sleeps')} (`time.sleep(3600)`)" in summary
    assert "waiting for a quorum" in summary and summary.endswith("the lighthouse's join timeout of 50 s")


@pytest.mark.slow
def test_a_stall_that_passes_its_budget_and_then_ends_has_its_stacks_and_one_within_it_has_none(quake):
    timeouts = {"heartbeat": 20, "join": 30}
    freeze = Freeze(target="replica:0", at_step=4, phase="before-quorum", duration=3)
    run = quake(freeze, timeouts=timeouts, expect={"max_stall": 1})
    assert run.steps >= 12 and "wait for replica 0 stopped by a signal" in run.hangs[0].summary
    assert run.hangs[0].summary.endswith("the lighthouse's heartbeat timeout of 20 s")
    twin = quake(freeze, timeouts=timeouts, expect={"max_stall": 30})
    assert twin.verdict == "pass" and not twin.timeline.records.stack_dumps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bug", "whose", "part"),
    [("slow-state-dict", "state_dict on replica 0", 0), ("slow-heal", "load_state_dict on replica 2", 2)],
)
def test_a_slow_heal_says_whose_time_it_was(quake, bug, whose, part):
    expect = {"max_recovery": 1.4, "max_stall": 1.4}
    run = quake(
        INSIDE, bug=bug, options={"timeout": 4}, expect=expect, timeouts={"join": 5, "heartbeat": 0.6}
    )
    assert any(f"most of it in {whose}" in line for line in run.checks["quorum-continuity"].evidence)
    run.assert_fails("recovery-time", match=f"most of it in {whose} .* transfer of [\\d.]+ kB at .*B/s")
    heal = run.heals[0]
    times = [heal.state_dict_seconds, heal.transfer_seconds, heal.load_seconds]
    assert times.pop(part) >= 1.5 > max(times)
    # The weights, and Adam's two moments and its count for each of the four tensors.
    assert heal.bytes == 4 * (3 * (17 * 32 + 33 * 4) + 4)


@pytest.mark.slow
def test_a_replica_that_heals_again_and_again_is_reported_as_that(quake):
    # A failed heal frees donor and healer at once, and the next quorum leaves out whichever comes second.
    # The slow load makes that the healer every time.
    options, timeouts = {"timeout": 0.5}, {"heartbeat": 2, "join": 1}
    expect = {"max_recovery": 12}
    run = quake(INSIDE, bug="slow-on-both-sides", options=options, timeouts=timeouts, expect=expect)
    run.assert_fails("recovery-time", match=r"replica 2 healed \d+ times, and never caught up")
    assert "most of it in state_dict on replica" in run.summary
    assert run.summary.endswith("give up a collective after 0.5 s: raise that, or heal faster")


def test_a_known_defect_is_named_with_its_workaround(quake):
    run = quake(INSIDE, bug="stock-ddp")
    assert [each.name for each in run.known_defects] == ["ddp-survivor-crash"]
    for text in everywhere(run):
        assert "ddp-survivor-crash" in text and "_comm_hook = staticmethod(comm_hook)" in text
    with pytest.raises(AssertionError, match="known defect ddp-survivor-crash"):
        run.assert_blast_radius()


def test_ranks_that_wait_for_different_things_each_get_their_timeout():
    model = Model(max_stall=1).train(10).wait(5)
    model.add(ev.StacksWanted, number=0)
    own = ev.Frame("/x/train.py", 20, "main")
    model.add(ev.Stacks, 0, number=0, state="stopped")
    pending = ev.RecordedCollective("gloo:all_reduce", 11, (), False, 5.0, 1800.0)
    model.add(ev.Stacks, 1, number=0, state="running", frames=(own,), collectives=(pending,))
    model.add(
        ev.Stacks,
        2,
        number=0,
        state="running",
        frames=(ev.Frame("/x/torchft/manager.py", 9, "wait_quorum"), own),
    )
    for joined in (each for each in model.events if isinstance(each, ev.Joined)):
        joined.quorum_timeout = 60.0
    (hang,) = model.end("stalled").result().hangs
    assert hang.summary.endswith("timeout of 30 min on replica 1 and the quorum timeout of 60 s on replica 2")


def test_the_manual_has_the_table_that_failures_are_matched_against():
    page = defect_tables.PAGE.read_text()
    assert defect_tables.with_tables(page) == page, "run: make docs"
    for name, defect in known_defects().items():
        assert f"| `{name}` |" in page and set(defect.when) <= _FACTS.keys()
        assert bool(defect.anomalies or defect.error) == (defect.table != "titan-unseen")


def test_a_run_whose_baseline_was_left_out_does_not_pass_once_it_no_longer_fails():
    for budget, verdict, parity in ((0.5, "fail", "skipped"), (30, "inconclusive", "inconclusive")):
        run = (
            Model(max_recovery=budget).train(30).kill(2).wait(1).train(5).start(2).train(30).end().timeline()
        )
        run.baseline = Baseline(left_out=True)
        result = judge(run)
        assert (result.verdict, result.checks[3].verdict) == (verdict, parity)
