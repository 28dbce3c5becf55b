"""Schedules and plans."""

import collections
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainquake import BadInput, Freeze, Job, Kill, Mix, Profile, Scenario
from trainquake.scenario.plan import Plan, make_plan
from trainquake.scenario.values import parse_duration

periods = st.floats(5, 500)
triggers = st.one_of(
    *(st.fixed_dictionaries({name: periods}) for name in ("at", "every", "mtbf")),
    st.fixed_dictionaries({"at_step": st.integers(1, 99)}),
)
faults = st.lists(
    st.builds(lambda kind, trigger: kind(**trigger), st.sampled_from([Kill, Freeze]), triggers), max_size=4
)
seeds = st.integers(0, 2**32)


def plan_of(faults, duration=1000, **options):
    return make_plan(Scenario(job=Job(duration=duration), faults=faults), **options)


def times(plan, entry=None):
    return [each.at for each in plan.occurrences if each.at is not None and entry in (None, each.entry)]


@given(faults, seeds)
def test_a_seed_gives_one_plan_which_is_in_order_and_survives_storage(faults, seed):
    plan = plan_of(faults, seed=seed)
    assert plan == plan_of(faults, seed=seed)
    assert times(plan) == sorted(times(plan))
    assert all(0 <= time < 1000 for time in times(plan))
    assert Plan(**plan.model_dump(mode="json")).model_dump() == plan.model_dump()


@given(faults, seeds, st.sampled_from([0.5, 2, 64]))
def test_time_scale_divides_the_schedule_and_the_duration_and_nothing_else(faults, seed, scale):
    real, scaled = plan_of(faults, seed=seed), plan_of(faults, seed=seed, time_scale=scale)
    assert times(scaled) == pytest.approx([time / scale for time in times(real)])
    assert scaled.job.duration == 1000 / scale
    assert (scaled.faults, scaled.expect, scaled.timeout("join")) == (
        real.faults,
        real.expect,
        real.timeout("join"),
    )


@given(faults, seeds)
def test_adding_an_entry_leaves_the_others_alone(faults, seed):
    more = plan_of([*faults, Kill(mtbf=50)], seed=seed)
    assert [each for each in more.occurrences if each.entry < len(faults)] == plan_of(
        faults, seed=seed
    ).occurrences


def test_every_and_count():
    assert times(plan_of([Kill(every="180s")], duration="15m", time_scale=60)) == [3, 6, 9, 12]
    assert times(plan_of([Kill(every=10, count=2)])) == [10, 20]


def test_mtbf_is_a_poisson_process_and_random_is_uniform():
    plan = plan_of([Kill(mtbf=2)], duration=8000)
    gaps = [later - earlier for earlier, later in zip(times(plan), times(plan)[1:], strict=False)]
    assert (statistics.mean(gaps), statistics.stdev(gaps)) == pytest.approx((2, 2), rel=0.1)
    assert statistics.mean(each.preference(3)[0] for each in plan.occurrences) == pytest.approx(1, abs=0.1)
    assert times(plan) != times(plan_of([Kill(mtbf=2)], duration=8000, seed=1))


@given(st.integers(0, 23), st.integers(0, 59), st.integers(0, 59), st.sampled_from(["", " "]))
def test_compound_durations(hours, minutes, seconds, space):
    text = space.join([f"{hours}{space}h", f"{minutes}{space}m", f"{seconds}{space}s"])
    assert parse_duration(text) == hours * 3600 + minutes * 60 + seconds


def test_a_profile_fills_in_what_the_scenario_leaves_out():
    profile = Profile(
        job=Job(steps=7, sync_every=3, timeouts={"join": 9, "heartbeat": 2}), expect={"max_stall": 99}
    )
    plan = make_plan(Scenario(job=Job(sync="diloco", duration=60, timeouts={"join": 5})), profile)
    assert (plan.job.steps, plan.job.duration, plan.job.sync_every) == (None, 60, 3)
    assert (plan.timeout("join"), plan.timeout("heartbeat"), plan.expect.max_stall) == (5, 2, 99)


def test_a_command_takes_no_workload_from_the_profile_and_no_torchft_timeouts_by_default():
    job = make_plan(
        Scenario(job=Job(command=["x"])), Profile(job=Job(workload="tiny-llama", sync_every=2))
    ).job
    assert (job.workload, job.timeouts.collective, job.timeouts.quorum) == (None, None, None)


def test_default_timeouts_keep_join_above_collective_and_the_reverse_is_only_a_warning():
    plan = make_plan(Scenario(job=Job(timeouts={"collective": 30})))
    assert plan.timeout("join") > 30
    assert not plan.warnings
    (warning,) = make_plan(Scenario(job=Job(timeouts={"collective": 30, "join": 1}))).warnings
    assert "join (1 s) is not above the collective timeout (30 s)" in warning


def test_too_many_occurrences_are_refused():
    with pytest.raises(BadInput, match=r"faults\[0\]: .* limit of 100,000"):
        plan_of([Kill(every="1us")], duration="300d")


def kinds(plan):
    return collections.Counter(plan.fault_of(index).kind for index in range(len(plan.occurrences)))


def test_a_mix_follows_its_weights_and_hands_down_its_keys():
    members = [{"kind": "Kill", "weight": 3}, {"kind": "freeze"}, {"kind": "slow", "duration": 9}]
    plan = plan_of([Mix(mix=members, every=1, duration=2, phase="before-commit")], duration=5000)
    assert kinds(plan) == pytest.approx({"kill": 3000, "freeze": 1000, "slow": 1000}, rel=0.1)
    found = {(fault.kind, fault.lasts, fault.phase) for fault in map(plan.fault_of, range(100))}
    assert found == {
        ("kill", 0, "before-commit"),
        ("freeze", 2, "before-commit"),
        ("slow", 9, "before-commit"),
    }
    assert kinds(Plan(**plan.model_dump(mode="json"))) == kinds(plan)


@pytest.mark.parametrize("name", ["llama3", "llama3-gpu"])
def test_the_llama3_mix_has_the_published_count(name):
    weights = {fault.kind: weight for fault, weight in Mix(mix=name, mtbf=1).choices}
    assert (sum(weights.values()), weights["bit-flip"], weights["partition"]) == (419, 6, 35)
    assert sum(weight for _, weight in Mix(mix=name, mtbf=1, without=["bit-flip"]).choices) == 413


@pytest.mark.parametrize(("gpus", "hours"), [(16_384, 1.8), (131_072, 0.23)])
def test_a_rate_per_node_day_gives_the_published_time_to_failure(gpus, hours):
    fault = Kill(per_node_day=0.0065, nodes=gpus // 8)
    assert fault.mean_gap / 3600 == pytest.approx(hours, abs=0.005)
    assert len(plan_of([fault], duration=3600 * hours * 2000).occurrences) == pytest.approx(2000, rel=0.1)


@given(seeds)
def test_a_burst_hits_different_replicas_close_together(seed):
    plan = plan_of([Kill(every=100, burst=3, burst_within=5)], seed=seed)
    assert len(plan.occurrences) == 27
    for start in range(0, 27, 3):
        burst = plan.occurrences[start : start + 3]
        assert {each.preference(3)[0] for each in burst} == {0, 1, 2}
        assert burst[-1].at - burst[0].at <= 5


def test_burst_chance():
    plan = plan_of([Kill(every=1, burst=2, burst_chance="25%")], duration=4000)
    assert len(plan.occurrences) == pytest.approx(5000, rel=0.03)


@pytest.mark.parametrize("workload", ["tiny-llama", "titan"])
def test_rccl_between_the_replicas_needs_a_gpu(workload):
    scenario = Scenario(job=Job(workload=workload, options={"process_group": "RCCL"}))
    assert make_plan(scenario, Profile(device="rocm")).workload_settings["process_group"] == "nccl"
    with pytest.raises(BadInput, match=r"job\.options\.process_group: needs a GPU"):
        make_plan(scenario)
