"""The commit and the label that a run records."""

import json
import re
import subprocess
import sys

import pytest

import trainquake
from support import cli
from trainquake import Job, Scenario
from trainquake.controller.secrets import Redactor
from trainquake.runs.commits import trainer_commit
from trainquake.runs.running import prepare
from trainquake.scenario.plan import make_plan


def git(folder, *words):
    who = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *who, *words], cwd=folder, text=True).strip()


def repository(folder):
    folder.mkdir()
    (folder / "train.py").write_text(f"# {folder.name}\n")
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        git(folder, *words)
    return git(folder, "rev-parse", "HEAD")[:12]


def scenario(folder, *words):
    return Scenario(job=Job(command=[sys.executable, *map(str, words)], folder=str(folder), steps=1))


def commit_of(folder, *words):
    return trainer_commit(make_plan(scenario(folder, *words)))


def test_it_is_that_of_the_script_or_else_of_the_job_s_folder(tmp_path, monkeypatch):
    suite, trainer = repository(tmp_path / "suite"), repository(tmp_path / "trainer")
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "suite/.git"))
    assert commit_of(tmp_path / "suite", "../trainer/train.py") == trainer != suite
    assert commit_of(tmp_path / "suite", "-m", "train", "x" * 5000) == suite


def test_edits_show_and_the_repository_is_not_written_to(tmp_path):
    commit, seen = repository(folder := tmp_path / "trainer"), []
    index = (folder / ".git/index").read_bytes()
    (folder / "untracked.log").touch()
    for text in ("a", "b", "# trainer\n"):
        (folder / "train.py").write_text(text)
        seen.append(commit_of(folder, "train.py"))
    assert re.fullmatch(rf"{commit}\+edits\.\w{{6}}", seen[0]) and seen[0] != seen[1] and seen[2] == commit
    assert (folder / ".git/index").read_bytes() == index


@pytest.mark.parametrize("variable", ["GIT_CEILING_DIRECTORIES", "PATH"])
def test_with_no_repository_or_no_git_there_is_none(tmp_path, monkeypatch, variable):
    repository(tmp_path / "trainer")
    (inner := tmp_path / "trainer/inner").mkdir()
    monkeypatch.setenv(variable, str(tmp_path / "trainer"))
    assert commit_of(inner, "-m", "train") == ""


def test_a_secret_in_the_label_is_not_stored(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "s3cr3t-value-1")
    plan = prepare(
        Scenario(), None, seed=None, time_scale=1, repeat="", preflight=False, label="rc1 s3cr3t-value-1"
    )
    stored = Redactor.of(plan).plan(plan.model_dump(mode="json"))
    assert stored["label"] == "rc1 [redacted]" and "s3cr3t" not in json.dumps(stored)


@pytest.mark.slow
def test_the_command_and_the_function_store_both(tmp_path):
    commit = repository(folder := tmp_path / "trainer")
    (file := folder / "job.toml").write_text('[job]\ncommand = "python train.py"\nreplicas = 1')
    assert "rc1" in cli("run", file, "--label", "rc1", "--out", tmp_path / "a").stdout
    trainquake.run(file, label="rc1", out=tmp_path / "b")
    for name in "ab":
        result = trainquake.open_run(tmp_path / name).result
        assert (result.commit, result.label) == (commit, "rc1")


NIGHTLY = """
import pytest
from trainquake import Expect, Job, Kill

def run(chaos, pause, **expect):
    job = Job(replicas=2, steps=10, options={"layers": 1, "pause": pause})
    return chaos.run(job, Kill(at_step=3), expect=Expect(skip=["loss-parity"], **expect))

def test_job(chaos):
    run(chaos, PAUSE)

def test_canary(chaos):
    run(chaos, 0, max_recovery=0.001).assert_fails("recovery-time")

@pytest.mark.xfail(strict=True)
def test_defect(chaos):
    run(chaos, 0, max_recovery=0.001)
"""


@pytest.mark.slow
def test_a_real_nightly_names_the_commit_that_made_its_steps_slower(pytester):
    repository(folder := pytester.path / "project")
    commits = []
    for label, pause in (("fast", "0.01"), ("slow", "0.5")):
        (folder / "test_mine.py").write_text(NIGHTLY.replace("PAUSE", pause))
        git(folder, "add", "test_mine.py")
        git(folder, "commit", "-qm", label)
        commits.append(git(folder, "rev-parse", "HEAD")[:12])
        ran = pytester.runpytest_subprocess(folder, "--chaos-label", label, "--chaos-out", label)
        ran.assert_outcomes(passed=2, xfailed=1)
        done = cli("compare", pytester.path / label / "latest", "--out", pytester.path / "trends")
        assert done.returncode == (label == "slow"), done.stdout + done.stderr
    changed = f"commit {' → '.join(commits)}; label fast → slow; job.options.pause 0.01 → 0.5"
    assert "regression: test_mine.test_job: step time" in done.stdout and changed in done.stdout
    tests = json.loads((pytester.path / "trends/trends.json").read_text())["tests"]
    assert [test["status"] for test in tests] == ["regressed", "expected failure", "expected failure"]
