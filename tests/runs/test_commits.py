"""The commit and the label that a run records."""

import json
import re
import subprocess
import sys

import pytest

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
