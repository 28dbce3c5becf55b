"""What users wrote for earlier releases works, and what they stored opens. Never change tests/stored."""

import json
import shutil
import subprocess
import sys

import pytest

import trainquake
from support import ROOT, cli, verdicts
from trainquake import Kill, load_profile, load_scenario
from trainquake.scenario.plan import make_plan

sys.path.append(str(ROOT / "containers/rehearsal"))
from plans import plan_the_suites

STORED = ROOT / "tests/stored"
#: That commit's suites, scenarios and profiles, and what its code made of them.
FIRST = STORED / "c0c1b19"
THEN = json.loads((FIRST / "then.json").read_text())


def within(old, new):
    """Whether `new` is `old`, but for keys that have been added."""
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return new == (pytest.approx(old) if isinstance(old, float) else old)


@pytest.mark.parametrize("name", ["format-1", "format-2"])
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
        assert within(stored[key], rewritten[key]), key


def test_a_damaged_history_of_an_earlier_format_is_inconclusive(tmp_path):
    history = shutil.copytree(STORED / "format-1", tmp_path / "run") / "history.jsonl"
    history.write_text(history.read_text().replace('"type":"healed"', '"type":"hea'))
    assert trainquake.open_run(history.parent).verdict == "inconclusive"


def test_the_first_release_s_public_names_are_there():
    assert set(THEN["names"]) <= set(trainquake.__all__)
    assert set(THEN["run"]) <= set(dir(trainquake.Run))
    for name, defaults in THEN["faults"].items():
        assert getattr(trainquake, name)(at_step=1).model_dump(mode="json", include={*defaults}) == defaults
    profile = trainquake.Profile()
    assert profile.place is profile.local


def test_the_first_release_s_scenarios_give_the_same_plans():
    assert {path.stem for path in FIRST.glob("faults/*.toml")} == THEN["plans"].keys()
    on_gpus = load_profile(FIRST / "containers/profiles/mi300-slurm.toml")
    for name, old in THEN["plans"].items():
        profile = on_gpus if name in ("campaign-slurm", "campaign-kubernetes") else None
        assert within(
            old, make_plan(load_scenario(FIRST / f"faults/{name}.toml"), profile).model_dump(mode="json")
        ), name
    assert all(map(load_profile, FIRST.glob("containers/profiles/*.toml")))


def test_the_first_release_s_suites_all_plan():
    tests = plan_the_suites(FIRST / "containers/profiles/laptop.toml", FIRST / "suites")
    assert {each.test: each.error for each in tests if each.error} == {}
    assert sum(each.plan is not None for each in tests) >= 70


@pytest.mark.slow
def test_the_first_release_s_suites_pass(tmp_path):
    """Those with older spellings, or that match a phrase. `make suites-released` runs them all."""
    folder = shutil.copytree(FIRST, tmp_path / "theirs")
    wanted = "mid_transfer or receiving-checkpoint or forked-lineage or unsaved-scheduler or livelock"
    options = ["-k", wanted, "--chaos-cluster", "containers/profiles/laptop.toml"]
    subprocess.run([sys.executable, "-m", "pytest", "suites", *options], cwd=folder, check=True)


def test_older_spellings_mean_the_same_and_read_back_as_written():
    old = Kill(target="donor", at_step=1, phase="sending-checkpoint", when="trouble")
    new = Kill(target="donor", at_step=1, phase="sending-to-peer", when="during-recovery")
    assert (old.firing_phase, old.condition) == (new.firing_phase, new.condition) == (new.phase, new.when)
    assert (old.phase, old.when) == ("sending-checkpoint", "trouble")
    assert Kill(target="donor", at_step=1).stored_phase == "sending-checkpoint"
