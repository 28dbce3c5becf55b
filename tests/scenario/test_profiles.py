"""The shipped profiles suit the suites, and the nightly. Nothing here starts a job."""

import sys
import tomllib
from pathlib import Path

import pytest

from support import ROOT
from trainquake import Job, Profile, Scenario, load_profile, load_scenario
from trainquake.backends import docker, pods, slurm_commands, slurm_jobs
from trainquake.backends.mounts import with_run_dir
from trainquake.errors import BackendError
from trainquake.explore.doctor.machine import TESTED
from trainquake.scenario.backend_configs import Mount
from trainquake.scenario.faults import KINDS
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
        "test_a_replica_whose_link_is_down_comes_back",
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
    text = (PROFILES / "mi300-docker.toml").read_text().replace("gpus = 8", "gpus = 3")
    (path := tmp_path / "profile.toml").write_text(text + '[job.monarch]\npatience = "10s"\n')
    tests = {each.test.partition("::")[2]: each for each in plan_the_suites(path)}
    assert "room for only 1 machine with 3" in tests["test_soak"].error
    (warning,) = tests["test_the_job_gets_over_a_bad_link_to_the_lighthouse"].plan.warnings
    assert "Monarch may restart the whole job" in warning


def test_the_night_injects_each_rccl_and_gpu_fault_and_fits_its_limit(the_night):
    plans = [each.plan for each in the_night if each.plan]
    kinds = {fault.kind for plan in plans for _, fault in plan.kinds() if fault.needs in ("rccl", "gpu")}
    assert kinds == {"rccl-error", "rccl-async-error", "rccl-hang", "rccl-delay", "gpu-error", "gpu-hang"}
    assert night.estimate(plans).length < night.MINUTES_IN_A_NIGHT < night.estimate(plans, start=180).length
    assert night.estimate(plans, start=180).length < workflow.minutes_for_the_suites()


def test_the_night_has_each_fault_that_a_torchft_job_survives_and_each_mode(the_night):
    plans = [each.plan for each in the_night if each.plan]
    kinds = {fault.kind for plan in plans for _, fault in plan.kinds()}
    # These are for a job that resumes from checkpoints, or do damage that no job survives.
    others = {
        "bit-flip",
        "bucket-error",
        "bucket-slow",
        "command",
        "corrupt-checkpoint",
        "disk-error",
        "disk-full",
        "disk-slow",
        "power-loss",
    }
    assert kinds >= KINDS.keys() - others - {"mix"}
    assert {(plan.job.sync, plan.job.ranks_per_replica > 1) for plan in plans} == {
        (sync, is_sharded) for sync in ("ddp", "diloco", "local-sgd") for is_sharded in (False, True)
    }
    assert "8b" in {plan.job.options["size"] for plan in plans}


def test_the_first_half_hour_tries_each_family_of_faults(the_night):
    plans = [each.plan for each in the_night if each.plan]
    early = [plan for plan, end in zip(plans, night.estimate(plans).ends, strict=True) if end <= 30]
    kinds = {fault.kind for plan in early for fault in plan.faults}
    assert kinds >= {
        "kill",
        "collective-error",
        "partition",
        "host-loss",
        "rccl-error",
        "gpu-error",
        "rdma-error",
    }
    assert any(plan.job.options["planted_bug"] for plan in early)


def test_jobs_overlap_only_where_the_gpus_allow():
    jobs = [[10], [10], [10], [10, 5]]
    assert night.side_by_side(jobs, [4] * 4, free=8, workers=2) == [10, 20, 10, 25]
    assert max(night.side_by_side(jobs, [6] * 4, free=8, workers=2)) == 45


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
        *("job.options.layers", "job.steps", "job.sync_every", "time_scale"),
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


def pyxis_words(run_folder, **table):
    plan = make_plan(Scenario(job=Job(command=["train", "{run_dir}/ck"])), Profile())
    config = plan_on("mi300-slurm").profile.slurm.model_copy(update=table)
    mounts = with_run_dir(plan, Path(run_folder), config.mounts)
    return slurm_commands.python_in_wrapper(config, mounts, "rocm", "run", "host", starts=True)


def test_a_pyxis_container_can_write_its_caches_and_its_checkpoints():
    assert pyxis_words("/data/run", container_flags=["--container-readonly"])[1:] == [
        "--container-writable",
        "--container-mounts=/data:/data:ro,/data/run/job:/data/run/job",
        # The last one counts.
        "--container-readonly",
        "python3",
    ]
    with pytest.raises(BackendError, match="Pyxis cannot mount /a,b/job"):
        pyxis_words("/a,b")


@pytest.mark.parametrize(
    ("job", "given", "expected"),
    [
        ({"command": ["train"]}, [], []),
        ({"command": ["train", "--out={run_dir}"]}, [], ["/p/run/job"]),
        ({"command": ["train"], "checkpoint_folder": "{run_dir}/ck"}, [], ["/p/run/job"]),
        ({"orchestrator": "checkpoint-restart"}, [], ["/p/run/job"]),
        ({"orchestrator": "checkpoint-restart", "checkpoint_folder": "/ck"}, [], []),
        ({"command": ["train"]}, [{"source": "/p"}], ["/p", "/p/run:ro", "/p/run/job"]),
        ({}, [{"source": "/p", "target": "/q"}], ["/q", "/q/run:ro", "/q/run/job"]),
    ],
)
def test_of_the_run_s_folder_a_container_can_write_only_the_job_s_part(job, given, expected):
    plan = make_plan(Scenario(job=Job(**job)))
    mounts = with_run_dir(plan, Path("/p/run"), [Mount(**mount) for mount in given])
    assert [mount.at + (":ro" if mount.read_only else "") for mount in mounts] == expected


@pytest.mark.parametrize(
    ("line", "is_whole"),
    [
        ("OverSubscribe=NO Contiguous=0", True),
        ("OverSubscribe=OK Contiguous=0", False),
        ("OverSubscribe=USER Contiguous=0", False),
        # From SLURM 26.05 on.
        ("OverSubscribe=NO Exclusive=NODE Contiguous=0", True),
        ("OverSubscribe=NO Exclusive=NO Contiguous=0", False),
        ("OverSubscribe=NO Exclusive=USER Contiguous=0", False),
    ],
)
def test_a_job_with_whole_nodes_is_told_from_others_in_old_and_new_slurm(line, is_whole, monkeypatch):
    shown = f"JobId=7 JobName=a OverSubscribe=NO Exclusive=NODE\n   {line}\n"
    monkeypatch.setattr(slurm_jobs, "ask", lambda *_: shown)
    assert slurm_jobs.has_whole_nodes("7") == is_whole


@pytest.mark.parametrize(
    ("resources", "count"),
    [
        ("", 0),
        ("gpu:mi300x:8(IDX:0-7)", 8),
        ("gpu:2080:2(IDX:0,3)", 2),
        ("gpu(CNT:4)", 4),
        ("nic:2(IDX:0-1),gpu:a:1(IDX:0),gpu:b:2(IDX:1-2),gpumem(CNT:64)", 3),
    ],
)
def test_a_job_s_gpus_are_counted_however_the_site_names_them(resources, count, monkeypatch):
    shown = f"JobId=7\n     Nodes=n1 CPU_IDs=0-3,8 Mem=0 GRES={resources}\n   MinCPUsNode=1\n"
    monkeypatch.setattr(slurm_jobs, "ask", lambda *words: "n1" if "hostnames" in words else shown)
    assert slurm_jobs.gpus_by_node("7") == {"n1": count}


def test_doctor_calls_tested_what_is_pinned():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [line.replace("-nightly", "").split("==") for line in lines if line.startswith("torch")]
    assert sorted((name, version.removesuffix(".0")) for name, version in pins) == sorted(
        (name, version) for name, versions in TESTED.items() for version in versions
    )
