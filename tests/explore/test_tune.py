"""`trainquake tune`."""

import json
import os
import tomllib

import pytest

from support import JOBS, cli
from trainquake import BadInput, Job, Kill, Profile, Scenario
from trainquake.explore.tune.trials import Trials
from trainquake.explore.tune.tuner import Tuner

KILL = Kill(target="replica:2", at_step=4, phase="before-allreduce")


def planted(**options):
    path = os.pathsep.join(filter(None, (str(JOBS), os.environ.get("PYTHONPATH"))))
    job = Job(workload="planted", steps=8, options=options, env={"PYTHONPATH": path})
    return Scenario(job=job, faults=[KILL])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("timeouts", "timeout", "said"),
    [
        ({"heartbeat": 0.4, "join": 9}, 8, "left out replica 2"),
        ({"heartbeat": 8, "join": 0.3}, 8, "left out replica 2"),
        ({"heartbeat": 8, "join": 9}, 0.3, "made the others abort step 9"),
        ({"heartbeat": 8, "join": 9}, 8, ""),
    ],
    ids=["heartbeat", "join", "collective", "all-hold"],
)
def test_each_timeout_has_a_straggler_that_shows_it_too_tight(tmp_path, timeouts, timeout, said):
    trial, _ = Trials(planted(timeout=timeout), Profile(), 1.0).run("search", timeouts, True, 0, tmp_path)
    assert said in trial.problem and bool(trial.problem) == bool(said)


@pytest.mark.soak
def test_it_halves_the_stall_and_confirms_that_on_new_runs(tmp_path):
    done = cli("tune", "kill-one-replica", "--out", tmp_path / "out", "--margin", "500ms", timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads((tmp_path / "out/result.json").read_text())
    pasted = tomllib.loads(done.stdout.partition("profile:")[2].partition("For your")[0])["job"]["timeouts"]
    assert Job(timeouts=pasted).timeouts.given() == pytest.approx(result["timeouts"])
    assert (
        min(result["timeouts"].values()) > 0.5
        and result["timeouts"]["join"] > result["timeouts"]["collective"]
    )
    seeds, stalls = {}, {}
    for trial in result["trials"]:
        seeds.setdefault(trial["purpose"], set()).add(trial["seed"])
        stalls.setdefault(trial["purpose"], []).extend([trial["stall"]] * (not trial["has_stragglers"]))
    assert len(seeds["confirm"]) == 4 and not seeds["confirm"] & seeds["search"]
    assert max(stalls["confirm"]) < min(stalls["defaults"]) / 2


@pytest.mark.soak
def test_a_job_that_fails_with_any_timeouts_gets_none(tmp_path):
    tuner = Tuner(planted(bug="stock-ddp", timeout=4), Profile(), 0.5, print)
    tuner.tune(tmp_path, 600)
    assert (tuner.result.verdict, tuner.result.timeouts) == ("fail", {})
    assert tuner.failed.known_defects[0].name == "ddp-survivor-crash"


def test_timeouts_that_were_not_confirmed_are_not_given(tmp_path):
    tuner = Tuner(planted(), Profile(), 0.5, print)
    tuner.tune(tmp_path, 1e-9)
    assert (tuner.result.verdict, tuner.result.timeouts) == ("inconclusive", {})


@pytest.mark.parametrize(
    ("scenario", "said"),
    [
        (Scenario(), "give the faults"),
        (Scenario(job=Job(command=["sh"], stack="pytorch"), faults=[Kill(at_step=1)]), "no timeouts to tune"),
        (Scenario(job=Job(command=["sh"], orchestrator="own"), faults=[KILL]), "heartbeat_timeout_ms"),
    ],
)
def test_what_cannot_be_tuned_is_refused(scenario, said):
    with pytest.raises(BadInput, match=said):
        Tuner(scenario, Profile(), 1.0, print)
