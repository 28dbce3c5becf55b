"""The suites run the command that the profile has, and `trainquake init -- COMMAND` writes that profile."""

import shutil

import pytest

import trainquake
from support import JOBS, cli
from trainquake import Expect, Job, Kill, Scenario, load_profile, load_scenario
from trainquake.errors import Unsupported
from trainquake.scenario import starter
from trainquake.scenario.plan import make_plan


def profile_with(tmp_path, keys=""):
    (tmp_path / "train.py").touch()
    (tmp_path / "suites").mkdir(exist_ok=True)
    (tmp_path / "p.toml").write_text(f'[job]\ncommand = ["python", "train.py"]\nsteps = 20\n{keys}')
    return load_profile(tmp_path / "p.toml")


def plan_for(tmp_path, profile, **job):
    return make_plan(Scenario(job=Job(**job), source=tmp_path / "suites/test.py"), profile)


def test_a_suite_s_job_runs_the_profile_s_command_where_its_script_is(tmp_path):
    plan = plan_for(tmp_path, profile_with(tmp_path), replicas=4, sync="diloco", sync_every=4)
    assert (plan.job.command, plan.job.replicas, plan.folder) == (["python", "train.py"], 4, str(tmp_path))
    (tmp_path / "suites/train.py").touch()
    assert plan_for(tmp_path, profile_with(tmp_path)).folder == str(tmp_path / "suites")
    assert plan_for(tmp_path, profile_with(tmp_path, 'folder = "."')).folder == str(tmp_path)
    built_in = plan_for(tmp_path, profile_with(tmp_path, 'orchestrator = "own"'), workload="tiny-llama")
    assert (built_in.job.command, built_in.job.orchestrator) == (None, "restart")


@pytest.mark.parametrize(
    ("keys", "job", "said"),
    [
        ('sync = "ddp"', {"sync": "diloco"}, "trains with ddp"),
        ("", {"options": {"fragments": 2}}, "for built-in workloads"),
        ("ranks_per_replica = 1", {"ranks_per_replica": 2}, "command has 1"),
        ('orchestrator = "own"', {"replicas": 4}, "starts 3 replicas"),
        ('orchestrator = "own"', {"replicas": 3, "min_replicas": 3}, "goes on with fewer"),
    ],
)
def test_a_job_that_the_command_is_not_is_skipped(tmp_path, keys, job, said):
    with pytest.raises(Unsupported, match=said):
        plan_for(tmp_path, profile_with(tmp_path, keys), **job)


@pytest.mark.slow
def test_a_command_that_syncs_in_another_way_never_passes_for_it(tmp_path):
    job = Job(command=["python", JOBS / "trainer.py"], replicas=1, sync="diloco", steps=5)
    run = trainquake.run(Scenario(job=job, faults=[Kill(at_step=2)], expect=Expect()), out=tmp_path / "run")
    assert run.verdict == "inconclusive" and "is diloco, and the command trains with ddp" in run.summary
    assert run.timeline.records.ending.code == "refused:job.sync"


@pytest.mark.slow
def test_init_runs_nothing_if_a_file_is_in_the_way_and_makes_nothing_if_the_job_cannot_train(pytester):
    done = cli("init", "--", "python", "-c", "raise KeyError('lr')")
    assert done.returncode == 3 and "KeyError: 'lr'" in done.stdout
    assert not (pytester.path / "suites").exists()
    (pytester.path / "chaos-profile.toml").write_text("mine")
    done = cli("init", "--", "touch", "ran")
    assert (
        done.returncode == 2 and "chaos-profile.toml" in done.stderr and not (pytester.path / "ran").exists()
    )
    assert cli("init", "--").returncode == 2


@pytest.mark.soak
def test_init_fits_a_torchft_trainer_and_the_suites_then_run_it(pytester):
    shutil.copy(JOBS / "trainer.py", pytester.path)
    done = cli("init", "--", "python", "trainer.py", "--sync=diloco", "--timeout=4", "--seed={seed}")
    assert done.returncode == 0, done.stdout + done.stderr
    job = load_profile("chaos-profile.toml").job
    assert (job.sync, job.ranks_per_replica) == ("diloco", 1) and job.timeouts.join > 4
    outcomes = pytester.runpytest_subprocess("suites/", "-k", "kill_inside_the_step").parseoutcomes()
    assert (outcomes.get("passed"), outcomes.get("skipped"), outcomes.get("failed")) == (1, 2, None)


@pytest.mark.soak
def test_init_finds_a_launcher_s_replicas_and_its_lighthouse_s_settings(pytester):
    done = cli("init", "mine", "--", JOBS / "launch.sh", JOBS / "trainer.py", timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    job = load_scenario("mine/faults/my-job.toml").job
    assert (job.orchestrator, job.replicas, job.timeouts.heartbeat, job.timeouts.join) == ("own", 2, 1.5, 3)


@pytest.mark.soak
def test_init_fits_a_job_that_has_no_torchft(pytester):
    done = cli("init", "--", "python", JOBS / "resumable.py", "--out={run_dir}/ck", timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    assert load_profile("chaos-profile.toml").job.stack == "pytorch"
    pytester.runpytest_subprocess("suites/", "-k", "recovery").assert_outcomes(passed=1)


def test_init_replaces_what_it_wrote_until_somebody_changes_it(tmp_path):
    starter.write(tmp_path, {starter.PROFILE: starter.signed("one")})
    assert starter.write(tmp_path, {starter.PROFILE: starter.signed("two")}) == [starter.PROFILE]
    (path := tmp_path / starter.PROFILE).write_text(path.read_text().replace("two", "mine"))
    with pytest.raises(trainquake.BadInput, match="overwrites nothing"):
        starter.write(tmp_path, {starter.PROFILE: starter.signed("three")})
    assert path.read_text().startswith("mine")


def test_a_plain_init_keeps_the_files_that_were_fitted_to_a_command(tmp_path):
    assert cli("init", tmp_path).returncode == cli("init", tmp_path).returncode == 0
    fitted = {starter.PROFILE: starter.signed('job = { command = ["python", "train.py"] }')}
    starter.write(tmp_path, fitted)
    done = cli("init", tmp_path)
    assert done.returncode == 2 and "chaos-profile.toml fitted to a command" in done.stderr
    assert (tmp_path / starter.PROFILE).read_text() == fitted[starter.PROFILE]
