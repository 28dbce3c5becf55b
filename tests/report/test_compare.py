"""`trainquake compare` on the folders of pytest invocations and of `resume`."""

import os
import shutil

import pytest
from lxml import etree
from typer.testing import CliRunner

from support import ROOT
from trainquake.cli import app
from trainquake.report import resume
from trainquake.report.files import write_invocation_reports
from trainquake.report.invocation import Invocation, JudgedResume
from trainquake.report.invocation import TestRecord as Record

NAME = "test_mine.test_resumes"


def stored_resume(folder, verdict, day, script="train.py"):
    folder.mkdir(parents=True)
    result = resume.ResumeResult(verdict=verdict, summary=f"a {verdict}", command=[script], strict=False)
    resume.write(folder, result)
    os.utime(folder / "result.json", (day * 86400, day * 86400))
    details = "\n".join(resume.conclusion(result))
    return JudgedResume(
        folder=folder.name, command=[script], verdict=verdict, summary=result.summary, details=details
    )


def stored_night(folder, day, outcome, verdict=None, stopped=""):
    """Of one test, whose `chaos.resume` got as far as a verdict or did not."""
    folder.mkdir(parents=True)
    test = Record("test_mine.py::test_resumes", outcome, "E   it broke", folder=NAME)
    if outcome == "unfit":
        test.outcome, test.unfit = "skipped", "no compiler"
    if verdict:
        test.resumes = [stored_resume(folder / NAME, verdict, day)]
        test.resumes[0].declared = outcome == "passed" and verdict == "fail"
    started = f"1970-01-{day + 1:02}T00:00:00.000+00:00"
    write_invocation_reports(folder, Invocation([test] if outcome else [], "pytest", started, stopped))


def compare(tmp_path):
    done = CliRunner().invoke(app, ["compare", str(tmp_path / "nights"), "--out", str(tmp_path / "out")])
    regressions = [line for line in done.stdout.splitlines() if line.startswith("regression: ")]
    assert (tmp_path / "out/report.html").is_file(), done.exception
    assert done.exit_code == bool(regressions)
    return regressions


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        (("passed", "pass"), ("passed", "pass"), ""),
        (("failed", "fail"), ("passed", "pass"), ""),
        (("failed", "fail"), ("failed", "fail"), ""),
        (("failed",), ("failed", "inconclusive"), ""),
        (("passed", "fail"), ("passed", "fail"), ""),
        (("passed", "pass"), ("failed", "fail"), "now fails: a fail"),
        (("passed", "pass"), ("failed", "inconclusive"), "now is inconclusive"),
        (("passed", "pass"), ("failed", "pass"), "now its test fails: it broke"),
        (("passed", "fail"), ("failed", "pass"), "now its test fails"),
        (("passed", "pass"), ("failed",), "its test fails: it broke"),
        (("passed", "pass"), ("running",), "its test did not finish"),
        (("passed", "pass"), ("unfit",), "its test is skipped: no compiler"),
        (("passed", "pass"), ("not run", None, "it was killed"), "latest pytest invocation: it was killed"),
        (("passed", "pass"), (None, None, "no test was selected"), "no test was selected"),
        (("passed", "pass"), ("skipped",), "no test ran a job"),
    ],
)
def test_a_resume_test_has_regressed_if_it_passed_and_no_longer_does(tmp_path, before, after, said):
    # The names do not give the order.
    stored_night(tmp_path / "nights/b", 1, *before)
    stored_night(tmp_path / "nights/a", 2, *after)
    (tmp_path / "nights/latest").symlink_to("a")
    assert [said in line for line in compare(tmp_path)] == ([True] if said else [])


def test_an_earlier_invocation_that_was_stopped_is_no_regression(tmp_path):
    for day, night in enumerate([("passed", "pass"), ("running", None, "killed"), ("passed", "pass")], 1):
        stored_night(tmp_path / f"nights/{day}", day, *night)
    assert compare(tmp_path) == []


def test_a_night_of_the_last_release_is_compared_with_tonight(tmp_path):
    stored_night(tmp_path / "nights/1", 1, "passed", "pass")
    (tmp_path / "nights/1/invocation.json").unlink()
    stored_night(tmp_path / "nights/2", 2, "failed", "fail")
    assert compare(tmp_path) == [f"regression: {NAME}: it has passed before, and now fails: a fail"]


def test_the_resume_command_s_folders_are_grouped_by_command_and_their_tries_are_no_nights(tmp_path):
    nights = [("pass", "a.py"), ("pass", "b.py"), ("fail", "a.py"), ("pass", "b.py")]
    for day, (verdict, script) in enumerate(nights, 1):
        stored_resume(tmp_path / f"nights/{day}", verdict, day, script)
    for number in "12":
        shutil.copytree(ROOT / "tests/stored/format-2", tmp_path / "nights/3/tries" / number)
    (tmp_path / "nights/3/tries/2/history.jsonl").write_text("")
    assert compare(tmp_path) == ["regression: resume -- a.py: it has passed before, and now fails: a fail"]


@pytest.mark.parametrize(
    ("outcome", "verdict", "element"),
    [
        ("passed", "pass", "system-out"),
        ("passed", "fail", "skipped"),
        ("failed", "fail", "failure"),
        ("failed", "inconclusive", "error"),
    ],
)
def test_a_resume_test_is_a_case_in_junit(tmp_path, outcome, verdict, element):
    stored_night(tmp_path / "night", 1, outcome, verdict)
    (case,) = etree.parse(tmp_path / "night/junit.xml").xpath("//testcase")
    assert (case.get("classname"), case.get("name")) == ("test_mine.py::test_resumes", "resume")
    assert [child.tag for child in case] == [element]
