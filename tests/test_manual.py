"""What the manual shows, works; and what earlier releases stored, opens."""

import json
import re
import shutil
import tomllib

import jsonschema
import pytest

import trainquake
from support import ROOT, cli, verdicts
from trainquake import load_profile, load_scenario
from trainquake.scenario.faults import KINDS
from trainquake.scenario.models import CHECKS
from trainquake.scenario.plan import make_plan
from trainquake.scenario.schema import scenario_schema

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(language):
    for page in PAGES:
        for number, text in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
        ):
            yield pytest.param(text, id=f"{page.stem}-{number}")


@pytest.mark.parametrize("text", [*examples("toml")])
def test_each_scenario_and_profile_in_the_docs_loads(text, tmp_path):
    (path := tmp_path / "example.toml").write_text(text)
    if "backend" in (data := tomllib.loads(text)):
        assert load_profile(path).backend == data["backend"]
    else:
        assert len(load_scenario(path).faults) == len(data.get("faults", ()))
        jsonschema.validate(data, scenario_schema())


@pytest.mark.parametrize("text", [*examples("python")])
def test_each_piece_of_python_in_the_docs_compiles_and_imports_only_what_exists(text):
    compile(text, "example", "exec")
    for names in re.findall(r"^from trainquake import (.+)", text, re.MULTILINE):
        assert set(names.split(", ")) <= set(trainquake.__all__)


@pytest.mark.slow
def test_the_tests_in_the_docs_pass(pytester):
    tests = [example.values[0] for example in examples("python") if "def test_" in example.values[0]]
    assert cli("init").returncode == 0
    pytester.makepyfile(**{f"test_example_{number}": text for number, text in enumerate(tests)})
    outcomes = pytester.runpytest_subprocess(
        *(f"test_example_{number}.py" for number in range(len(tests)))
    ).parseoutcomes()
    assert outcomes.keys() <= {"passed", "warnings"} and outcomes["passed"] >= len(tests) > 1


def test_each_command_in_the_docs_has_those_options():
    from typer.main import get_command

    from trainquake.cli import app

    commands, seen = get_command(app).commands, set()
    for page in PAGES:
        for name, rest in re.findall(
            r"(?:^|`|bin/)trainquake ([a-z]+)([^`\n#]*)(?:`|$| #)", page.read_text(), re.MULTILINE
        ):
            if name in commands:
                seen.add(name)
                known = {flag for parameter in commands[name].params for flag in parameter.opts}
                assert set(re.findall(r"--[a-z-]+", rest)) <= known, (page, name, rest)
    assert seen == set(commands)


def test_links_lead_somewhere_and_everything_is_described():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
    for page, names in (
        ("faults", KINDS.keys() - {"mix"}),
        ("backends", KINDS.keys() - {"mix"}),
        ("checks", CHECKS),
    ):
        text = (ROOT / f"docs/{page}.md").read_text()
        assert [name for name in names if name not in text] == []


def test_the_schema_is_current_takes_the_ready_scenarios_and_finds_mistakes():
    schema = json.loads((ROOT / "docs/scenario.schema.json").read_text())
    assert schema == scenario_schema(), "run: trainquake schema > docs/scenario.schema.json"
    validator = jsonschema.Draft7Validator(schema)
    for path in (ROOT / "faults").glob("*.toml"):
        validator.validate(tomllib.loads(path.read_text()))
    for wrong in (
        {"job": {"replica": 3}},
        {"job": {"sync": "dpp"}},
        {"faults": [{"kind": "kil", "at_step": 1}]},
        {"faults": [{"kind": "kill", "at_step": 1, "duration": "1s"}]},
        {"faults": [{"kind": "kill", "at_step": 1, "phase": "before"}]},
    ):
        assert not validator.is_valid(wrong), wrong


def test_init_gives_a_repository_that_collects_and_overwrites_nothing(pytester):
    assert cli("init").returncode == 0
    pytester.runpytest_subprocess("suites/", "-k", "recovery", "--collect-only").stdout.fnmatch_lines(
        ["*test_recovery_from*"]
    )
    assert make_plan(load_scenario("faults/my-job.toml")).folder == str(pytester.path / "faults/..")
    assert cli("init").returncode == 0
    (mine := pytester.path / "suites/test_recovery.py").write_text("mine")
    (pytester.path / "faults/my-job.toml").unlink()
    assert cli("init").returncode == 2
    assert mine.read_text() == "mine" and not (pytester.path / "faults/my-job.toml").exists()


def test_a_run_stored_in_format_1_opens_whole(tmp_path):
    """Never change or remake this folder: it stands for what users have stored."""
    folder = shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "run")
    stored, run = json.loads((folder / "result.json").read_text()), trainquake.open_run(folder)
    assert (run.verdict, run.steps) == (stored["verdict"], stored["steps"]) == ("pass", run.steps)
    assert {check["name"]: check["verdict"] for check in stored["checks"]}.items() <= verdicts(run).items()
    assert [fault.recovery.seconds for fault in run.faults] == pytest.approx(
        [each["recovery"]["seconds"] for each in stored["faults"]]
    )
    assert (
        cli(
            "compare", folder, shutil.copytree(folder, tmp_path / "twin"), "--out", tmp_path / "trend"
        ).returncode
        == 0
    )
    assert cli("report", folder).returncode == 0
