"""The shipped profiles suit the suites, and the nightly. Nothing here starts a job."""

import sys
import tomllib

import pytest

from support import ROOT
from trainquake import load_profile, load_scenario
from trainquake.backends import docker, pods, slurm_commands
from trainquake.explore.doctor.machine import TESTED
from trainquake.scenario.plan import make_plan

sys.path.append(str(ROOT / "containers/rehearsal"))
import night
import rehearse
import workflow
from plans import plan_the_suites

PROFILES = ROOT / "containers/profiles"
#: Only these need the kernel's mechanism.
NETWORK_SKIPS = {
    "mi300-slurm": [
        "test_a_bad_network_only_slows_the_job",
        "test_a_replica_that_is_cut_off_comes_back[ddp-link-down]",
    ],
    "mi355-kubernetes": [],
}


@pytest.fixture(scope="module")
def the_night():
    return plan_the_suites(ROOT / workflow.profile())


@pytest.mark.parametrize("path", sorted(PROFILES.glob("*.toml")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_each_suite_test_plans_with_no_warning_or_says_why_it_skips(path, monkeypatch):
    monkeypatch.setenv("SKYPILOT_NODE_IPS", "10.0.0.1\n10.0.0.2")
    tests = plan_the_suites(path)
    assert {each.test: each.error for each in tests if each.error} == {}
    planned = {each.test: each.plan for each in tests if each.plan}
    assert len(planned) > len(tests) / 2
    skipped = sorted(
        each.test.partition("::")[2] for each in tests if each.skipped and "test_network" in each.test
    )
    assert skipped == NETWORK_SKIPS.get(path.stem, skipped)
    assert {
        name: plan.warnings for name, plan in planned.items() if plan.warnings and "defect" not in name
    } == {}


@pytest.mark.slow
def test_a_profile_with_too_few_gpus_or_too_little_patience_is_caught(tmp_path):
    text = (PROFILES / "mi300-docker.toml").read_text().replace("gpus = 8", "gpus = 6")
    (path := tmp_path / "profile.toml").write_text(text + '[job.monarch]\npatience = "10s"\n')
    tests = {each.test.partition("::")[2]: each for each in plan_the_suites(path)}
    assert "room for only 1 machine with 6" in tests["test_soak"].error
    (warning,) = tests["test_the_job_waits_for_the_lighthouse[Partition]"].plan.warnings
    assert "Monarch may restart the whole job" in warning


def test_the_night_injects_each_rccl_and_gpu_fault_and_fits_its_limit(the_night):
    plans = [each.plan for each in the_night if each.plan]
    kinds = {fault.kind for plan in plans for _, fault in plan.kinds() if fault.needs in ("rccl", "gpu")}
    assert kinds == {"rccl-error", "rccl-async-error", "rccl-hang", "rccl-delay", "gpu-error", "gpu-hang"}
    limit = workflow.suites_step()["timeout-minutes"]
    assert sum(night.estimate(plans)) < limit < sum(night.estimate(plans, start=600))
    assert limit + 60 < workflow.job()["timeout-minutes"] < 24 * 60


def test_the_rehearsal_picks_tests_of_each_file(the_night):
    assert set(rehearse.TESTS) == {path.stem for path in (ROOT / "suites").glob("test_*.py")}
    for file, words in [*rehearse.TESTS.items(), ("", [rehearse.SHORT_TEST, rehearse.SLURM_TEST])]:
        for word in words:
            assert any(file in each.test and word in each.test for each in the_night), word


def test_the_rehearsal_keeps_the_profile_s_timeouts_and_budgets():
    def leaves(table, prefix=""):
        for key, value in table.items():
            yield from (
                leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, str(value))]
            )

    real = tomllib.loads((ROOT / workflow.profile()).read_text())
    rehearsed = rehearse.for_the_lab(real, {"python": "/python", "mounts": ["/usr"]}, ranks=1)
    assert {key for key, _ in set(leaves(real)) ^ set(leaves(rehearsed))} == {
        *("device", "docker.python", "docker.mounts"),
        *("job.options.layers", "job.ranks_per_replica", "job.steps", "job.sync_every", "time_scale"),
    }


def plan_on(name):
    return make_plan(load_scenario("kill-one-replica"), load_profile(PROFILES / f"{name}.toml"))


def test_gpu_hosts_get_what_rocm_needs_and_the_lighthouse_does_not(tmp_path):
    for path in PROFILES.glob("*.toml"):
        plan = plan_on(path.stem)
        assert (plan.variables.get("HSA_NO_SCRATCH_RECLAIM") == "1") == (plan.profile.device == "rocm")

    replica, lighthouse = (
        docker.options_for(plan_on("mi300-docker"), tmp_path, each) for each in (False, True)
    )
    assert (replica["cap_add"], replica["security_opt"]) == (["SYS_PTRACE"], ["seccomp=unconfined"])
    assert not lighthouse["cap_add"] and "security_opt" not in lighthouse

    replica, lighthouse = (
        pods.manifest(plan_on("mi355-kubernetes"), "run", "host", each)["spec"]["containers"][0]
        for each in (False, True)
    )
    assert replica["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
    assert "securityContext" not in lighthouse


@pytest.mark.parametrize(
    ("table", "memory"),
    [
        ({}, ["--mem=0"]),
        ({"memory": 2**30}, ["--mem=1024M"]),
        ({"flags": ["--exclusive", "--mem-per-cpu=4G"]}, ["--mem-per-cpu=4G"]),
        ({"flags": []}, []),
    ],
)
def test_a_whole_slurm_node_comes_with_its_memory(table, memory):
    plan = plan_on("mi300-slurm")
    profile = plan.profile.model_copy(update={"slurm": plan.profile.slurm.model_copy(update=table)})
    plan = plan.model_copy(update={"profile": profile})
    assert [flag for flag in slurm_commands.request(plan, False) if "--mem" in flag] == memory
    assert not [flag for flag in slurm_commands.request(plan, True) if "--mem" in flag]


def test_doctor_calls_tested_what_is_pinned():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [line.replace("-nightly", "").split("==") for line in lines if not line.startswith("#")]
    assert sorted((name, version.removesuffix(".0")) for name, version in pins) == sorted(
        (name, version) for name, versions in TESTED.items() for version in versions
    )
