"""The guard of older files, with jobs that really train and with CPython's own tests."""

import json
import signal
import subprocess
import sys

import pytest

import outside_suite
from guarded_jobs import MECHANISMS, harmed, inventory, plant, run_guarded
from support import CLI, cli

pytestmark = pytest.mark.slow

#: It logs, and keeps its two newest checkpoints. `also` runs after each save.
TRAINER = """\
import glob, os, shutil, sys, tempfile, torch
folder = sys.argv[1]
os.makedirs(folder, exist_ok=True)
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer, step = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5), 0
saved = lambda: sorted(glob.glob(folder + "/[0-9]*"))
for path in saved()[-1:]:
    state = torch.load(path)
    model.load_state_dict(state["model"]), optimizer.load_state_dict(state["optimizer"])
    step = state["step"]
while (step := step + 1) <= 12:
    optimizer.zero_grad()
    model(torch.full([2, 4], step / 10)).square().mean().backward()
    optimizer.step()
    print(step, file=open("train.log", "a"))
    if step % 3 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        with open(folder + "/next", "wb") as file:
            torch.save(state, file), file.flush(), os.fsync(file.fileno())
        os.rename(folder + "/next", path := f"{folder}/{step:03}")
        if step < 9:
            os.fsync(os.open(folder, os.O_RDONLY))
        for old in saved()[:-2]:
            os.remove(old)
        ALSO
"""


@pytest.fixture
def project(tmp_path):
    def make(also="pass"):
        files = {"train.py": TRAINER.replace("ALSO", also), "train.log": "old\n", "kept/best": "old"}
        return plant(tmp_path / "work", files)

    return make


@pytest.mark.parametrize(
    "also",
    [
        "shutil.copy(path, 'kept/best')",
        "torch.save(state, draft := tempfile.mkstemp(dir='.')[1]), os.replace(draft, 'kept/best')",
    ],
)
def test_resume_refuses_a_checkpoint_that_no_try_would_cover(tmp_path, project, also):
    before = inventory(work := project(also))
    done = cli("resume", "--out", tmp_path / "out", "--", "python", "train.py", "{run_dir}", cwd=work)
    assert done.returncode == 2
    assert f"saves to {work}/kept/best, which is outside {{run_dir}}, at train.py:26" in done.stderr
    assert inventory(work) == before


def test_no_try_finds_what_an_earlier_one_left(tmp_path, project):
    """Its count of saves would pass the number that one try can make."""
    also = "open('count', 'a').write('.'); assert os.path.getsize('count') < 7; open('kept/best', 'w')"
    before = inventory(work := project(also))
    command = [*CLI, "resume", "--out", tmp_path / "out", "--", "python", "train.py", "{run_dir}"]
    with subprocess.Popen(command, cwd=work, stdout=subprocess.PIPE, text=True) as process:
        lines = []
        for line in process.stdout:
            lines.append(line)
            if "s  pass     kill in mid-epoch" in line:
                process.send_signal(signal.SIGINT)
    said = "".join(lines)
    assert said.startswith("The job will be started many times")
    assert "INCONCLUSIVE: it was interrupted" in said, said
    assert f"created, for one run only, {work}/count" in said
    assert f"private copy of {work}/kept/best and {work}/train.log" in said
    assert inventory(work) == before


def test_init_leaves_the_real_checkpoints_alone(project):
    before = inventory(work := project("shutil.rmtree('kept', ignore_errors=True)"))
    done = cli("init", "--", "python", "train.py", "real", cwd=work)
    assert done.returncode == 0 and f"in its private view only, {work}/kept" in done.stdout
    assert not harmed(before) and not (work / "real").exists()

    # The test that it has written runs the profile's command.
    profile = work / "chaos-profile.toml"
    profile.write_text(profile.read_text().replace('"real"', '"{run_dir}"'))
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "suites"], cwd=work, capture_output=True, text=True
    )
    assert done.returncode == 0 and not (work / "real").exists(), done.stdout


def test_a_checkpoint_that_a_power_loss_brings_back_is_still_the_jobs_to_prune(project):
    before = inventory(work := project())
    fault = {"kind": "power-loss", "target": "all", "at_step": 11}
    run = run_guarded(work, "train.py", "kept", checkpoint_folder=str(work / "kept"), faults=[fault])
    assert "003" in run.faults[0].proof
    assert run.steps == 12 and "stopped" not in run.summary
    assert sorted(path.name for path in (work / "kept").iterdir()) == ["009", "012", "best"]
    assert not harmed(before)


def test_a_twin_does_not_resume_from_what_its_run_left_outside(project):
    work = project()
    run = run_guarded(work, "train.py", "real", faults=[{"kind": "kill", "target": "all", "at_step": 8}])
    run.assert_resume_parity()
    assert len(json.loads((run.folder / "references.json").read_text())["twin"]["steps"]) >= 9
    assert sorted(path.name for path in (work / "real").iterdir()) == ["009", "012"]


def test_cpythons_own_tests_give_the_same_results(tmp_path):
    python, suites = outside_suite.python_with_its_tests(), "test_os test_shutil"
    # With a file deleted, every lookup goes through the private view.
    script = f'rm old; TMPDIR=$PWD {python} -B -m test --junit-xml="$0/results.xml" {suites}'
    results = {}
    for mechanism in [None, *MECHANISMS]:
        work = plant(tmp_path / str(mechanism), {"old": ""})
        if mechanism is None:
            subprocess.run(["sh", "-c", script, work], cwd=work, capture_output=True)
        else:
            run_guarded(work, "sh", "-c", script, work, mechanism=mechanism)
        results[mechanism] = outside_suite.results_in(work / "results.xml")
    assert list(results[None].values()).count("passed") > 300
    assert results["kernel"] == results["library"] == results[None]
