"""What the manual shows works."""

import json
import re
import shutil
import tomllib

import jsonschema
import pytest

import trainquake
from support import ROOT, cli
from trainquake import load_profile, load_scenario
from trainquake.report.trends import accepted
from trainquake.runs.judging import check_names
from trainquake.scenario.faults.base import BUILT_IN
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
    shutil.copy(ROOT / "examples/plugin/mine.py", tmp_path)
    (path := tmp_path / "example.toml").write_text(text)
    if "backend" in (data := tomllib.loads(text)):
        assert load_profile(path).backend == data["backend"]
    elif "accept" in data:
        assert len(accepted.read(path)) == len(data["accept"])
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
    # That is the reader's own.
    tests = [text for text in tests if "train.py" not in text]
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
                assert set(re.findall(r"(?<!=)--[a-z-]+", rest.partition(" -- ")[0])) <= known, (
                    page,
                    name,
                    rest,
                )
    assert seen == set(commands)


def test_links_lead_somewhere_and_everything_is_described():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
    for page, names in (
        ("faults", BUILT_IN.keys() - {"mix"}),
        ("backends", BUILT_IN.keys() - {"mix"}),
        ("checks", check_names(make_plan(trainquake.Scenario()))),
    ):
        text = (ROOT / f"docs/{page}.md").read_text()
        assert [name for name in names if name not in text] == []


def test_the_schema_is_current_takes_the_ready_scenarios_and_finds_mistakes():
    schema = json.loads((ROOT / "docs/scenario.schema.json").read_text())
    assert schema == scenario_schema(), "run: trainquake schema > docs/scenario.schema.json"
    validator = jsonschema.Draft7Validator(schema)
    for path in (ROOT / "faults").glob("*.toml"):
        validator.validate(tomllib.loads(path.read_text()))
    validator.validate(
        {"job": {"command": "python train.py", "env": {"A": 1}}, "expect": {"skip": "peer-heal"}}
    )
    validator.validate({"plugins": "mine.py", "faults": [{"kind": "mine", "at": "1s", "own_key": 1}]})
    for wrong in (
        {"job": {"replica": 3}},
        {"job": {"replicas": 0}},
        {"expect": {"skip": ["no-such-check"]}},
        {"job": {"sync": "dpp"}},
        {"faults": [{"kind": "kil", "at_step": 1}]},
        {"faults": [{"kind": "kill", "at_step": 1, "duration": "1s"}]},
        {"faults": [{"kind": "kill", "at_step": 1, "phase": "before"}]},
    ):
        assert not validator.is_valid(wrong), wrong


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_tutorial_s_bug_is_found_and_its_fix_passes(tmp_path):
    folder = shutil.copytree(ROOT / "docs/tutorial", tmp_path / "mine")
    assert cli("run", folder / "kill.toml", "--out", tmp_path / "before").returncode == 1
    text = (folder / "train.py").read_text()
    for change in examples("diff"):
        lines = change.values[0].splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert old in text
        text = text.replace(old, new)
    (folder / "train.py").write_text(text)
    assert cli("run", folder / "kill.toml", "--out", tmp_path / "after").returncode == 0
