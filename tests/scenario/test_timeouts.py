"""Timeouts that follow from one another, and faults that outlast one."""

import importlib.util
from pathlib import Path

import pytest

from support import ROOT
from trainquake import (
    Freeze,
    HostLoss,
    Job,
    Kill,
    Latency,
    Mix,
    Partition,
    Profile,
    RcclHang,
    Scenario,
    load_profile,
)
from trainquake.controller.orchestrators.monarch import timeout_variables
from trainquake.scenario.plan import Plan, make_plan


def plan_of(*faults, expect=None, **job):
    job = Job(**{"orchestrator": "monarch", "duration": "1h", **job})
    return make_plan(Scenario(job=job, faults=faults, expect=expect or {}))


def test_monarch_s_patience_follows_the_join_timeout_and_the_quorum_s_follows_that():
    assert plan_of().job.monarch.patience == 10
    plan = plan_of(timeouts={"collective": 120, "join": 180})
    assert (plan.job.monarch.patience, plan.timeout("quorum")) == (540, 1890)
    assert Plan(**plan.model_dump(mode="json")).job.monarch.patience == 540


def test_a_patience_that_is_given_stays():
    profile = Profile(job=Job(monarch={"patience": 7}, timeouts={"join": 180}))
    assert make_plan(Scenario(job=Job(monarch={"poll": 1})), profile).job.monarch.patience == 7


def test_none_of_monarch_s_other_timeouts_is_shorter_than_its_patience():
    variables = timeout_variables(plan_of(monarch={"patience": 540}).job.monarch)
    shorter = {name for name, value in variables.items() if int(value.removesuffix("ms")) < 540_000}
    assert shorter == {"HYPERACTOR_MESH_SUPERVISION_POLL_FREQUENCY", "HYPERACTOR_PROCESS_EXIT_TIMEOUT"}


def test_monarch_knows_each_of_those_variables():
    (library,) = Path(importlib.util.find_spec("monarch").origin).parent.glob("_rust_bindings*.so")
    code = library.read_bytes()
    assert [name for name in timeout_variables(plan_of().job.monarch) if name.encode() not in code] == []


@pytest.mark.parametrize(
    ("fault", "job", "said"),
    [
        (
            Partition(target="lighthouse", at=1, duration=7.5),
            {},
            "15 s with TCP's back-off, and job.monarch.patience",
        ),
        (Partition(target="lighthouse", at=1, duration="forever"), {}, "may restart the whole job"),
        (Freeze(at=1, duration=11), {}, "may restart the victim"),
        (Mix(mix=[{"kind": "kill"}, {"kind": "freeze"}], at=1, duration=11), {}, "freeze lasts 11 s"),
        (HostLoss(at=1), {"monarch": {"patience": 12}}, "uses up all of expect.max_recovery"),
        (
            Freeze(target="lighthouse", at=1, duration=61),
            {"orchestrator": "restart"},
            "timeouts.quorum is 60 s",
        ),
        (HostLoss(at=1, duration=61), {"min_replicas": 3}, "timeouts.quorum is 60 s"),
    ],
)
def test_a_fault_that_outlasts_a_timeout_is_warned_of(fault, job, said):
    assert any(said in text and text.startswith("faults[0]: ") for text in plan_of(fault, **job).warnings)


@pytest.mark.parametrize(
    "fault",
    [
        Kill(at=1),
        Freeze(at=1, duration=9),
        Freeze(at=1, duration="forever"),
        Partition(at=1, duration=4),
        Partition(at=1, duration=30, cut_from="peers"),
        Latency(at=1, duration=600),
        RcclHang(at=1),
        HostLoss(at=1, duration=61),
    ],
)
def test_others_are_not(fault):
    assert plan_of(fault).warnings == []


def test_a_trace_s_longest_outage_counts(tmp_path):
    (tmp_path / "trace.csv").write_text("time,node,duration\n0,a,2\n100,b,40\n200,a,3\n")
    fault = Freeze(trace=str(tmp_path / "trace.csv"), trace_unit="s", duration="trace")
    (warning,) = plan_of(fault).warnings
    assert "freeze lasts 40 s" in warning


@pytest.mark.parametrize(
    "path", sorted((ROOT / "containers/profiles").glob("*.toml")), ids=lambda path: path.stem
)
def test_a_profile_leaves_time_to_give_up_a_lost_host_and_to_start_on_another(path):
    profile = load_profile(path)
    plan = make_plan(Scenario(faults=[HostLoss(at_step=1)]), profile)
    if plan.job.orchestrator == "monarch":
        given_up = 2.5 * plan.job.monarch.patience
        assert min(plan.expect.max_recovery, plan.timeout("quorum")) >= given_up + 30
