"""`trainquake compare` night after night, into one output, as a nightly runs it."""

import functools
import json
import shutil
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from histories import Model
from trainquake import BadInput
from trainquake.cli import app
from trainquake.history import store
from trainquake.judge.facts import HostResult
from trainquake.judge.finding import Finding
from trainquake.report import invocation
from trainquake.report.invocation import Invocation, JudgedRun
from trainquake.report.invocation import TestRecord as Record
from trainquake.report.trends import accepted, comparison, kept
from trainquake.report.trends.night import Night

FIRST = datetime(2026, 1, 1, 1, 17, tzinfo=UTC)


def day(number):
    return (FIRST + timedelta(days=number)).isoformat()


@functools.cache
def judged(recovery, step):
    model = Model(max_stall=100, max_recovery=100)
    model.job = model.job.model_copy(update={"steps": 20})
    for number in range(20):
        if number == 8:
            model.kill(2).wait(recovery)
        if number == 10:
            model.start(2)
        model.wait(step - 0.1).train()
    return model.end().result(), model.timeline().plan.model_dump(mode="json")


def run(recovery=2.0, step=0.1, start=10.0, torch="2.13", job=None, **fields):
    result, plan = judged(recovery, step)
    own = {"hosts": [HostResult("host-0", 0, [], {"torch": torch})], "repeat": "pytest x", **fields}
    return msgspec.structs.replace(result, start_seconds=start, **own), plan | {
        "job": plan["job"] | (job or {})
    }


def failed(*causes, **fields):
    checks = [Finding(name="peer-heal", verdict="fail", summary="", cause=cause) for cause in causes]
    return run(verdict="fail", summary="it hung", checks=checks, **fields)


class Nightly:
    """Keeps only tonight's folder."""

    def __init__(self, folder):
        self.tonight, self.out, self.day = folder / "tonight", folder / "trends", 0

    def night(self, *options, stopped="", **tests):
        """Each test is a run, or a list of its outcome and its runs."""
        shutil.rmtree(self.tonight, ignore_errors=True)
        self.tonight.mkdir()
        records = []
        for name, given in tests.items():
            outcome, *runs = given if isinstance(given, list) else ["passed", given]
            records.append(record := Record(f"test_a.py::{name}", outcome, "E   it broke", folder=name))
            for number, (result, plan) in enumerate(runs, 1):
                (folder := self.tonight / (name if number == 1 else f"{name}-{number}")).mkdir()
                store.write_json(folder / store.PLAN, plan)
                store.write_json(
                    folder / store.RESULT, msgspec.structs.replace(result, started=day(self.day))
                )
                record.runs.append(JudgedRun(folder.name, result, []))
        store.write_json(
            self.tonight / invocation.FILE, Invocation(records, "", day(self.day), stopped).stored()
        )
        self.day += 1
        return self.compare(self.tonight, *options)

    def compare(self, *arguments):
        """The pairs of a test and a figure that are red."""
        arguments = ["compare", *map(str, arguments), "--out", str(self.out)]
        done = CliRunner().invoke(app, arguments, catch_exceptions=False)
        self.said, self.data = done.stdout, json.loads((self.out / "trends.json").read_text())
        assert done.exit_code == bool(self.data["regressions"] or self.data["stopped"])
        return {(found["test"], found["figure"]) for found in self.data["regressions"]}


@pytest.fixture
def nightly(tmp_path):
    made = Nightly(tmp_path)
    assert not made.night(a=run(), b=run()) and not made.night(a=run(), b=run())
    return made


SLOW = {("a", "recovery"), ("a", "stall"), ("a", "lost-time")}


def test_it_stays_red_and_names_all_that_changed_on_that_night(nightly):
    changed = {"torch": "2.14", "label": "rc1", "command": ["train.py", "--big"], "job": {"restart_delay": 7}}
    for commit in ("aaa", "bbb", "ccc"):
        assert nightly.night(a=run(9, commit=commit, **changed), b=run()) == SLOW
    what = (
        "commit none → aaa; label none → rc1; trainer the built-in tiny-llama → train.py --big;"
        " torch 2.13 → 2.14; job.restart_delay 0.0 → 7"
    )
    for text in (nightly.said, *((nightly.out / name).read_text() for name in ("summary.md", "report.html"))):
        assert f"recovery, stall and lost-time changed on {day(2)}, with {what}" in text
    (point,) = nightly.data["regressions"][0]["change_points"]
    assert (
        point["night"] == day(2) and {"name": "torch", "before": "2.13", "after": "2.14"} in point["changed"]
    )
    assert not nightly.night(a=run(), b=run())


def test_a_creep_is_red_and_names_what_changed_while_it_added_up(nightly):
    for number in [0] * 10 + list(range(1, 16)):
        red = nightly.night(a=run(start=10 + 0.5 * number, torch=f"2.13.{number}"), b=run())
    assert red == {("a", "start")}
    (point,) = nightly.data["regressions"][0]["change_points"]
    assert point["is_gradual"] and point["night"] == day(12)
    assert f"start crept up from about {day(12)}, with torch 2.13.0 → 2.13." in nightly.said


def test_with_confirm_a_jump_is_red_on_its_second_night_and_its_first_is_named(nightly):
    assert [nightly.night("--confirm", a=run(9), b=run()) for _ in range(2)] == [set(), SLOW]
    assert f"changed on {day(2)}" in nightly.said


def test_slower_steps_are_red_and_lower_the_goodput_that_is_shown(nightly):
    before = nightly.data["tests"][0]["goodput"]
    assert run(step=0.3)[0].goodput.share > run()[0].goodput.share
    assert nightly.night(a=run(step=0.3), b=run()) == {("a", "step")}
    assert nightly.data["tests"][0]["goodput"] < 0.6 * before


def test_the_start_and_the_loss_are_followed(nightly):
    losses = {step: 1.2 * loss for step, loss in run()[0].loss_by_step.items()}
    assert nightly.night(a=run(start=40), b=run(loss_by_step=losses)) == {
        ("a", "start"),
        ("b", "loss"),
    }


def test_a_run_that_went_further_is_compared_at_a_step_that_both_reached(nightly):
    assert not nightly.night(a=run(loss_by_step=run()[0].loss_by_step | {32: 9.0}), b=run())
    assert "loss at step 20" in nightly.said


def test_an_acceptance_lasts_and_covers_neither_other_tests_nor_later_changes(nightly):
    nightly.night(a=run(9), b=run(step=0.3))
    (nightly.out / "accepted.toml").write_text("# mine")
    assert nightly.compare("--accept", "a", "--reason", 'a "new"\ntimeout') == {("b", "step")}
    assert (nightly.out / "accepted.toml").read_text().startswith("# mine\n")
    assert {entry.reason for entry in accepted.read(nightly.out / "accepted.toml")} == {'a "new"\ntimeout'}
    assert not nightly.night(a=run(9), b=run())
    assert nightly.night(a=run(40), b=run()) == SLOW


def test_a_figure_that_is_only_watched_is_accepted_with_the_change_that_it_came_with(nightly):
    for _ in range(2):
        assert nightly.night(a=run(step=0.3, start=20), b=run()) == {("a", "step")}
        assert "watch: a: start time is 20 s" in nightly.said
    assert not nightly.compare("--accept", "a")
    for _ in range(3):
        assert not nightly.night(a=run(step=0.3, start=20), b=run())


def test_the_summary_s_entries_accept_a_regression_from_a_file_of_the_user_s(nightly, tmp_path):
    assert nightly.night(a=run(9), b=["failed", failed()]) == SLOW | {("b", "verdict")}
    tokens = MarkdownIt().parse((nightly.out / "summary.md").read_text())
    (tmp_path / "mine.toml").write_text(next(token.content for token in tokens if token.info == "toml"))
    assert not nightly.night("--acceptances", tmp_path / "mine.toml", a=run(9), b=["failed", failed()])
    assert nightly.compare()


@pytest.mark.parametrize(
    ("entry", "red", "warns"),
    [
        ('test = "*"\nsince = 2026-01-03', set(), False),
        (
            'test = "a"\nfigure = "Lost Time"\nsince = "2026-01-03 02:17+01:00"',
            SLOW - {("a", "lost-time")},
            False,
        ),
        ('test = "a"\nsince = 2026-01-02', SLOW, False),
        ('test = "a"\nsince = 2062-01-03', SLOW, False),
        ('test = "[ab]"\nsince = 2026-01-03', SLOW, True),
    ],
    ids=["all", "one figure", "too early", "in the future", "no such test"],
)
def test_an_entry_that_a_user_wrote(nightly, entry, red, warns):
    (nightly.out / "accepted.toml").write_text(f"[[accept]]\n{entry}")
    assert nightly.night(a=run(9), b=run()) == red
    assert ("matches no test" in nightly.said) == warns


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('[[accept]]\ntest = "a"', "since: is missing"),
        ('[[accept]]\ntest = "a"\nsince = "03/01/2026"', "must be a date"),
        ('[[accept]]\ntest = "a"\nsince = 2026-01-03\nfigure = "recovry"', "did you mean 'recovery'"),
        ("[job]\nsteps = 3", "job: unknown key"),
        ("accept = []", r"under \[\[accept\]\]"),
    ],
)
def test_a_file_that_has_a_mistake_is_named_and_left_alone(nightly, text, said):
    (file := nightly.out / "accepted.toml").write_text(text)
    with pytest.raises(BadInput, match=rf"accepted\.toml: .*{said}"):
        nightly.night("--accept", "*", a=run(9), b=run())
    assert file.read_text() == text


def test_an_accepted_failure_does_not_cover_another_cause(nightly):
    def night(*causes, **fields):
        return nightly.night(a=["failed", failed(*causes, **fields)], b=run())

    assert night("a crash") and night("lost state")
    assert not nightly.compare("--accept", "a") and not night("lost state")
    assert night("lost state", "a wrong mean", commit="abc") == {("a", "verdict")}
    assert f"verdict changed on {day(5)}, with commit none → abc" in nightly.said
    assert not nightly.compare("--accept", "a") and not night("a wrong mean")
    assert night("a crash")
    assert not nightly.night(a=run(), b=run())
    assert night("lost state")


def test_accepting_what_is_not_red_is_refused(nightly):
    with pytest.raises(BadInput, match="no test called 'b' has regressed; these have: a"):
        nightly.night("--accept", "b", a=run(9), b=run())


@pytest.mark.parametrize(
    "later",
    [
        {"a": ["xfailed", failed()]},
        {"a": ["passed", failed()]},
        {"a": ["skipped"]},
        {"a": ["skipped", failed()]},
        {},
    ],
    ids=["xfail", "declared", "skipped", "skipped after its run", "removed"],
)
def test_a_test_that_is_expected_to_fail_or_is_gone_keeps_nothing_red(nightly, later):
    assert nightly.night(a=run(9), b=run()) == SLOW
    assert nightly.night(a=["failed", failed()], b=run()) == SLOW | {("a", "verdict")}
    assert not nightly.night(b=run(), **later)
    assert nightly.night(a=run(9), b=run()) == SLOW


@pytest.mark.parametrize("outcome", ["passed", "xfailed", "skipped"])
def test_a_test_s_second_run_may_be_the_one_that_is_expected_to_fail(nightly, outcome):
    nightly.night(a=["passed", run(), run()], b=run())
    assert not nightly.night(a=[outcome, run(), failed()], b=run())


def test_a_known_defect_may_take_another_number_of_tries_each_night_and_be_fixed(nightly):
    for runs in ([run(), run(9), failed()], [failed()], [run(20), failed()]):
        assert not nightly.night(defect=["xfailed", *runs], b=run())
    assert not nightly.night(defect=run(), b=run())


def test_a_canary_is_red_only_when_its_run_passes(nightly):
    for recovery in (2.0, 20.0):
        assert not nightly.night(canary=run(recovery, verdict="fail"))
    assert nightly.night(canary=["failed", run()]) == {("canary", "verdict")}
    assert "and now its test fails: it broke" in nightly.said


def test_neither_another_suite_nor_a_night_that_was_cut_short_makes_a_test_gone(nightly):
    nightly.night(a=run(9), b=run())
    assert nightly.night(b=run(), stopped="it was killed") == SLOW
    assert [nightly.night(other=run()) for _ in range(8)] == [SLOW] * 7 + [set()]
    assert f"gone: a has not run since {day(2)}" in nightly.said


def test_a_night_counts_once_however_often_it_is_read(nightly, tmp_path):
    shutil.copytree(nightly.tonight, tmp_path / "copy")
    nightly.compare(nightly.tonight, tmp_path / "copy")
    nightly.compare(nightly.tonight / "a")
    assert [test["nights"] for test in nightly.data["tests"]] == [2, 2]


def test_an_invocation_that_was_read_while_it_ran_is_replaced(nightly):
    assert nightly.night(a=["running"], b=["not run"], stopped="still running") == {("a", "verdict")}
    nightly.day -= 1
    assert not nightly.night(a=run(), b=run()) and nightly.data["tests"][0]["nights"] == 3


@pytest.mark.parametrize("name", ["report.html", "summary.md", "trends.json", "nights.json"])
@pytest.mark.parametrize("is_a_link", [False, True])
def test_a_file_that_is_not_its_own_is_never_replaced(nightly, tmp_path, name, is_a_link):
    (nightly.out / name).rename(tmp_path / name)
    if is_a_link:
        (nightly.out / name).symlink_to(tmp_path / name)
    else:
        (nightly.out / name).write_text("mine")
    before = {path: path.read_bytes() for path in nightly.out.iterdir()}
    with pytest.raises(BadInput, match=f"{name}: is not as trainquake compare wrote it"):
        nightly.night(a=run(9))
    assert {path: path.read_bytes() for path in nightly.out.iterdir()} == before


def test_other_files_may_be_in_its_output_but_no_other_folder_becomes_one(nightly, tmp_path):
    (nightly.out / "notes.txt").write_text("mine")
    assert not nightly.night(a=run()) and (nightly.out / "notes.txt").read_text() == "mine"
    for folder in (tmp_path, nightly.tonight):
        nightly.out = folder
        with pytest.raises(BadInput, match="is not empty"):
            nightly.compare(nightly.tonight)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("trends --out new", "trends: is an earlier output of trainquake compare; give it as --out"),
        ("missing --out trends", "missing: no such folder"),
        ("tonight --out trends --acceptances missing.toml", "missing.toml: no such file"),
        ("tonight --out trends --reason why", "--reason: goes with --accept"),
        ("tonight --out trends --seed 1", "not for stored runs"),
        ("tonight --out trends/nights.json", "is a file"),
        ("tonight --accept a", "--accept: needs --out"),
        ("--out new", "give folders of runs"),
    ],
)
def test_a_mistake_in_the_command_is_named_and_changes_nothing(
    nightly, tmp_path, monkeypatch, arguments, said
):
    monkeypatch.chdir(tmp_path)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    with pytest.raises(BadInput, match=said):
        CliRunner().invoke(app, ["compare", *arguments.split()], catch_exceptions=False)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_damaged_nights_are_reported_and_not_started_afresh(nightly):
    (file := nightly.out / "nights.json").write_text(cut := file.read_text()[:500])
    with pytest.raises(BadInput, match=r"nights\.json: cannot be read.*remove it to start afresh"):
        nightly.night(a=run())
    assert file.read_text() == cut


def test_a_user_s_text_stays_text(nightly):
    nightly.night(a=run(9, label="</pre><script>x</script> | `a` [b](http://c)\n```\n# d \x1b[31m"), b=run())
    markdown = MarkdownIt("commonmark").enable("table").render((nightly.out / "summary.md").read_text())
    for page in (markdown, (nightly.out / "report.html").read_text()):
        assert "&lt;script&gt;" in page and "<script" not in page and 'href="http' not in page
    assert "<h1>" not in markdown and "\x1b" not in nightly.said


@pytest.mark.parametrize("verdict", ["pass", "fail"])
def test_the_kept_nights_stop_growing_and_an_old_regression_stays_red(tmp_path, verdict):
    sizes = []
    for batch in range(12):
        nights = kept.read(tmp_path).nights
        for number in range(20 * batch, 20 * batch + 20):
            slow = number >= 70
            conditions, figures = {"commit": f"{number:03}"}, {"recovery": 40.0 if slow else 10.0}
            nights.append(
                Night("a", day(number), verdict if slow else "pass", figures=figures, conditions=conditions)
            )
        found = comparison.compare(nights)
        (tmp_path / kept.FILE).write_text(kept.encode(found, [], most=30))
        sizes.append((tmp_path / kept.FILE).stat().st_size)
    ((point,),) = (regression.change_points for regression in found.regressions)
    assert (point.night, [str(change) for change in point.changed]) == (day(70), ["commit 069 → 070"])
    assert len(set(sizes[-5:])) == 1
