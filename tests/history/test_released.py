"""What earlier releases stored still opens. Never change the files in tests/stored."""

import json
import shutil

import pytest

import trainquake
from support import ROOT, cli, verdicts
from trainquake import BadInput, Kill, load_profile, load_scenario
from trainquake.history import store
from trainquake.scenario.migration import migrated
from trainquake.scenario.plan import make_plan

STORED = ROOT / "tests/stored"
#: That commit's scenarios and profiles, and what its code made of them.
FIRST = STORED / "c0c1b19"
THEN = json.loads((FIRST / "then.json").read_text())
RUNS = ["format-1", "format-2", "f4e92e7/run", "30b5e50/run"]


def within(old, new):
    """Whether `new` is `old`, but for keys that have been added."""
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return new == (pytest.approx(old) if isinstance(old, float) else old)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_opens_whole(tmp_path, name):
    folder = shutil.copytree(STORED / name, tmp_path / "run")
    stored, run = json.loads((folder / "result.json").read_text()), trainquake.open_run(folder)
    assert run.verdict == stored["verdict"] == "pass"
    assert {check["name"]: check["verdict"] for check in stored["checks"]}.items() <= verdicts(run).items()
    twin = shutil.copytree(folder, tmp_path / "twin")
    assert cli("compare", folder, twin, "--out", tmp_path / "trend").returncode == 0
    assert cli("report", folder).returncode == 0
    rewritten = json.loads((folder / "result.json").read_text())
    for key in stored.keys() & {"steps", "faults", "goodput", "quorums", "heals", "deaths", "hosts"}:
        assert within(migrated(stored)[key], rewritten[key]), key


def test_a_damaged_history_of_an_earlier_format_is_inconclusive(tmp_path):
    history = shutil.copytree(STORED / "format-1", tmp_path / "run") / "history.jsonl"
    history.write_text(history.read_text().replace('"type":"healed"', '"type":"hea'))
    assert trainquake.open_run(history.parent).verdict == "inconclusive"


def test_the_first_release_s_public_names_are_there_or_have_an_upgrade_step():
    assert set(THEN["names"]) <= set(trainquake.__all__)
    changes = (ROOT / "CHANGELOG.md").read_text()
    assert all(f"`Run.{name}`" in changes for name in set(THEN["run"]) - set(dir(trainquake.Run)))
    for name, defaults in THEN["faults"].items():
        assert getattr(trainquake, name)(at_step=1).model_dump(mode="json", include={*defaults}) == defaults


def test_the_first_release_s_scenarios_give_the_same_plans():
    assert {path.stem for path in FIRST.glob("faults/*.toml")} == THEN["plans"].keys()
    on_gpus = load_profile(FIRST / "containers/profiles/mi300-slurm.toml")
    for name, old in THEN["plans"].items():
        profile = on_gpus if name in ("campaign-slurm", "campaign-kubernetes") else None
        plan = make_plan(load_scenario(FIRST / f"faults/{name}.toml"), profile)
        assert within(migrated(old), plan.model_dump(mode="json")), name
    assert all(map(load_profile, FIRST.glob("containers/profiles/*.toml")))


def test_a_stored_scenario_and_its_plans_read_back_in_the_present_spellings():
    expected = [("after-recovery", "after-commit"), ("during-recovery", "sending-to-peer")]
    plans = [store.read_plan(STORED / commit / "run") for commit in ("f4e92e7", "30b5e50")]
    for read in (load_scenario(STORED / "30b5e50/stored.toml"), *plans):
        assert [(fault.when, fault.phase) for fault in read.faults] == expected


def test_former_spellings_load_in_any_case_and_inside_a_mix(tmp_path):
    (tmp_path / "mine.toml").write_text(
        '[[Faults]]\nat_step = 1\nWhen = "Calm"\ntarget = "healer"\n'
        'mix = [{ kind = "kill", Phase = "Receiving_Checkpoint" }]\n'
    )
    (mix,) = load_scenario(tmp_path / "mine.toml").faults
    assert (mix.when, mix.choices[0][0].phase) == ("after-recovery", "receiving-from-peer")


@pytest.mark.parametrize(
    ("key", "former", "present"),
    [
        ("when", "calm", "after-recovery"),
        ("when", "trouble", "during-recovery"),
        ("phase", "sending-checkpoint", "sending-to-peer"),
        ("phase", "receiving-checkpoint", "receiving-from-peer"),
    ],
)
def test_python_refuses_a_former_spelling_and_names_the_present_one(key, former, present):
    with pytest.raises(BadInput, match=f"{key}: .*{former}.*{present}"):
        Kill(at_step=1, **{key: former})


@pytest.mark.parametrize("commit", ["f4e92e7", "30b5e50"])
def test_a_stored_run_s_baseline_still_judges_its_loss(commit):
    assert trainquake.open_run(STORED / commit / "run").checks["loss-parity"].verdict == "pass"
