"""`trainquake resume`, and what a scenario may say of a job that has no torchft."""

import json
import subprocess
import sys

import pytest
from lxml import etree

from support import JOBS, cli
from trainquake import BadInput, DiskFull, Job, Kill, Partition, PowerLoss, Profile, RaiseException, Scenario
from trainquake.explore.search.space import Space
from trainquake.host.system.source_lines import error_in
from trainquake.scenario.plan import make_plan
from warm_jobs import ALONE
from watched_folder import as_an_ordinary_user

PLAIN = {"stack": "pytorch", "command": ALONE}


@pytest.mark.parametrize(
    ("job", "fault", "said"),
    [
        ({"stack": "pytorch"}, None, "job.command: is missing"),
        (PLAIN | {"replicas": 3}, None, "use job.nodes"),
        (PLAIN | {"orchestrator": "monarch"}, None, "cannot be Monarch"),
        (PLAIN | {"checkpoint_folder": "ck"}, None, "begin with {run_dir}"),
        ({"nodes": 2}, None, 'is for job.stack = "pytorch"'),
        ({"orchestrator": "own"}, None, "needs a command"),
        ({}, lambda: Kill(at_step=2, target="rank:1"), "no target rank:1"),
        ({}, lambda: Kill(at_step=2, phase="before-update"), "no phase before-update"),
        (PLAIN, lambda: Kill(at_step=2, target="donor"), "no target donor"),
        (PLAIN, lambda: Kill(at_step=2, phase="before-quorum"), "use before-forward"),
        (PLAIN, lambda: Kill(at_step=2, target="node:1"), "raise job.nodes"),
        (PLAIN, lambda: Partition(at_step=2), "raise job.nodes"),
        (PLAIN, lambda: Kill(at_step=2, file_operation=3), 'needs phase = "saving"'),
        (PLAIN, lambda: RaiseException(at_step=2, phase="saving"), "cannot land at saving"),
        (PLAIN, lambda: DiskFull(at_step=2, phase="loading"), "use disk-error"),
        (PLAIN | {"orchestrator": "own"}, lambda: PowerLoss(at_step=2), "ends the job's launcher too"),
    ],
)
def test_what_belongs_to_the_other_stack_is_refused(job, fault, said):
    with pytest.raises(BadInput) as error:
        make_plan(Scenario(job=Job(**job), faults=[fault()] if fault else []))
    assert said in str(error.value)


def test_a_torchft_profile_serves_a_plain_job_too():
    job = {"replicas": 4, "min_replicas": 3, "orchestrator": "monarch", "workload": "titan"}
    profile = Profile(backend="slurm", slurm={"nodes_per_replica": 2}, job=job)
    plan = make_plan(Scenario(job=Job(**PLAIN, nodes=2)), profile)
    assert (plan.components, plan.hosts_per_replica, plan.job.orchestrator) == ([0, 1], 1, "restart")


@pytest.mark.parametrize("nodes", [1, 2])
def test_every_plan_of_the_search_is_valid_for_a_plain_job(nodes):
    job = make_plan(Scenario(job=Job(**PLAIN, nodes=nodes))).job
    space = Space(job, lambda fault: fault.needs not in ("gpu", "rccl"))
    for cell in space.cells:
        make_plan(Scenario(job=job, faults=list(space.episode(cell, lambda options: options[0]).faults)))
    kinds = {cell.variant.kind for cell in space.cells}
    assert {"kill", "disk-full"} <= kinds and ("partition" in kinds) == (nodes > 1)
    assert {"saving", "loading"} <= {cell.phase for cell in space.cells}


def test_a_crash_is_named_by_the_users_line_though_two_ranks_print_at_once():
    output = """\
[rank1]: Traceback (most recent call last):
[rank1]:   File "/home/me/train.py", line 7, in <module>
[rank0]:   File "/home/me/train.py", line 9, in <module>
[rank1]:   File "/env/lib/python3.11/site-packages/trainer/load.py", line 30, in load
[rank1]:   File "/env/lib/python3.11/site-packages/torch/serialization.py", line 800, in load
[rank0]: RuntimeError: Connection reset by peer
[rank1]: _pickle.UnpicklingError: data was truncated"""
    said = "UnpicklingError in train.py:7, through trainer/load.py:30: data was truncated"
    assert error_in(output.splitlines()) == said


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "COMMAND: is missing"),
        (["--", "no-such-program"], "COMMAND: cannot find the program"),
        (["--budget", "soon", "--", "python"], "--budget"),
    ],
)
def test_a_bad_command_line_starts_nothing(tmp_path, arguments, said):
    done = cli("resume", *arguments, cwd=tmp_path)
    assert done.returncode == 2 and said in done.stderr
    assert list(tmp_path.iterdir()) == []


def resume(tmp_path, *options, command=ALONE):
    return cli("resume", "--out", tmp_path / "out", *options, "--", *command, cwd=JOBS, timeout=1500)


@pytest.mark.slow
def test_a_job_that_saves_elsewhere_is_stopped_before_it_does(tmp_path):
    done = resume(tmp_path, command=[*ALONE[:2], tmp_path / "mine"])
    assert done.returncode == 2 and f"the job saves to {tmp_path}/mine/next/" in done.stderr
    assert not [each for each in (tmp_path / "mine").rglob("*") if each.is_file()]


def test_the_budget_stops_a_job_that_never_trains_and_that_is_no_pass(tmp_path):
    done = resume(tmp_path, "--budget", "1s", command=["sleep", "100"])
    assert done.returncode == 3 and "not reached" in done.stdout and "had made no step" in done.stdout
    assert json.loads((tmp_path / "out/result.json").read_text())["seconds"] < 30
    assert etree.parse(tmp_path / "out/junit.xml").getroot().get("errors") == "1"


@pytest.mark.slow
def test_an_ordinary_users_read_only_checkpoints_are_cleared_away_and_the_budget_stops_a_try(
    tmp_path, monkeypatch
):
    """Its restarts never end."""
    monkeypatch.setenv("READ_ONLY", "1")
    script = 'test -d "$2" && exec sleep 1000; exec "$0" "$@"'
    options = ["--out", tmp_path / "out", "--budget", "15s", "--", "sh", "-c", script, *ALONE]
    command = [*as_an_ordinary_user(), sys.executable, "-m", "trainquake", "resume", *options]
    done = subprocess.run(command, cwd=JOBS, capture_output=True, text=True, timeout=300)
    assert done.returncode == 3 and "give a longer --budget" in done.stdout, done.stdout + done.stderr
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert {attempt["verdict"] for attempt in result["tries"]} <= {"not reached"} and result["seconds"] < 35
    assert not (tmp_path / "out/job").exists()


@pytest.mark.slow
def test_a_save_in_place_is_found_and_its_finding_repeats(tmp_path, monkeypatch):
    monkeypatch.setenv("BUG", "in-place")
    done = resume(tmp_path)
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert (done.returncode, result["deterministic"], result["not_reached"]) == (1, True, [])
    failure, *warnings = result["findings"]
    assert (failure["severity"], failure["cause"]) == ("fail", "cannot start again")
    assert failure["line"].startswith("resumable.py:") and "ck/4" in failure["operation"]
    # Its checkpoints have their names before their data is synced.
    assert [(warning["severity"], warning["cause"]) for warning in warnings] == [
        ("warning", "does not survive a damaged checkpoint"),
        ("warning", "does not survive a power loss"),
    ]
    assert all("keeps all names" in name for name in warnings[1]["tries"])
    assert failure["repeat"] in done.stdout and (tmp_path / "out" / failure["report"]).is_file()
    assert failure["cause"] in (tmp_path / "out/report.html").read_text()
    failed = int(etree.parse(tmp_path / "out/junit.xml").getroot().get("failures"))
    assert failed == len(failure["tries"]) < len(result["tries"])
    again = cli(*failure["repeat"].split()[1:], "--out", tmp_path / "again")
    assert again.returncode == 1 and "cannot start again" in again.stdout


@pytest.mark.soak
@pytest.mark.parametrize(("bug", "passes"), [("", True), ("no-fsync", False)])
def test_the_pytest_form(pytester, monkeypatch, bug, passes):
    monkeypatch.setenv("BUG", bug)
    command = [sys.executable, str(JOBS / "resumable.py"), "{run_dir}/ck"]
    pytester.makepyfile(f"def test_it(chaos):\n    chaos.resume({command!r}, strict=True)")
    pytester.runpytest_subprocess().assert_outcomes(passed=passes, failed=not passes)


@pytest.mark.soak
@pytest.mark.parametrize(("restart_args", "passes"), [("--resume", True), ("", False)])
def test_the_pytest_form_takes_the_options_of_restarts(pytester, monkeypatch, restart_args, passes):
    monkeypatch.setenv("NEEDS_A_FLAG", "1")
    command = ["torchrun", "--nproc-per-node={ranks}", str(JOBS / "restarting.py"), "{run_dir}/ck"]
    options = {"restart_args": restart_args, "ranks": [1, 2], "steps": 14, "quick": True}
    pytester.makepyfile(f"def test_it(chaos):\n    chaos.resume({command!r}, **{options!r})")
    result = pytester.runpytest_subprocess("-s")
    result.assert_outcomes(passed=passes, failed=not passes)
    result.stdout.fnmatch_lines(["*14 steps before it was stopped*", "*a resume on 2 ranks*"])
    assert ("--restart-args" in result.stdout.str()) is not passes
