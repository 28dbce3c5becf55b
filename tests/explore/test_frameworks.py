"""The examples for other frameworks show the known defects, and their workarounds pass.

`make test-frameworks` installs those frameworks, and names their folder in a variable.
"""

import json
import os
import tempfile

import pytest

from support import ROOT, cli

FRAMEWORKS = os.environ.get("TRAINQUAKE_TEST_FRAMEWORKS")
EXAMPLES = ROOT / "examples/resume"
pytestmark = [pytest.mark.soak, pytest.mark.skipif(not FRAMEWORKS, reason="run: make test-frameworks")]


def causes(tmp_path, *command, options=(), **variables):
    """Of the failures that `trainquake resume` finds, each with the known defects that it names."""
    out = tmp_path / "out"
    done = cli(
        "resume",
        "--out",
        out,
        *options,
        "--",
        *command,
        cwd=EXAMPLES,
        env=os.environ | variables,
        timeout=3000,
    )
    assert done.returncode in (0, 1), done.stdout + done.stderr
    findings = json.loads((out / "result.json").read_text())["findings"]
    failures = [finding for finding in findings if finding["severity"] == "fail"]
    return {failure["cause"]: [defect["name"] for defect in failure["known_defects"]] for failure in failures}


def example(tmp_path, name, *flags, **variables):
    return causes(
        tmp_path, "python", f"{name}_job.py", "--out={run_dir}/ck", *flags, PYTHONPATH=FRAMEWORKS, **variables
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("trainer", {"cannot start again": ["trainer-unfinished-checkpoint"]}),
        ("lightning", {"data position": ["lightning-data-position"]}),
        ("accelerate", {"cannot start again": ["accelerate-unfinished-checkpoint"]}),
    ],
)
def test_the_known_defects_are_there(tmp_path, name, expected):
    assert example(tmp_path, name) == expected


@pytest.mark.parametrize("name", ["trainer", "lightning", "accelerate"])
def test_the_workarounds_pass(tmp_path, name):
    assert example(tmp_path, name, "--workaround") == {}


def test_lightning_s_save_is_not_atomic_across_file_systems(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        assert "cannot start again" in example(tmp_path, "lightning", "--workaround", TMPDIR=elsewhere)


def test_trainer_resumes_without_one_rank_s_random_state(tmp_path):
    env = os.environ | {"PYTHONPATH": FRAMEWORKS}
    done = cli("run", EXAMPLES / "trainer-random-state.toml", "--out", tmp_path / "out", env=env, timeout=900)
    assert done.returncode == 0, done.stdout
    (warning,) = json.loads((tmp_path / "out/result.json").read_text())["warnings"]
    assert "only the job's noise differs" in warning and "this checkpoint lacks it" in warning


def deepspeed(tmp_path, stage, *flags):
    command = "torchrun", "--nproc-per-node=2", "deepspeed_job.py", "--out={run_dir}/ck", f"--stage={stage}"
    return causes(
        tmp_path, *command, *flags, options=["--quick"], PYTHONPATH=FRAMEWORKS, DS_ACCELERATOR="cpu"
    )


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed_resumes_at_each_stage_of_zero(tmp_path, stage):
    assert deepspeed(tmp_path, stage) == {}


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize(
    ("lost", "named"), [("scheduler", "lr_scheduler"), ("shard", "optimizer"), ("position", "data position")]
)
def test_what_a_deepspeed_job_loses_is_named(tmp_path, stage, lost, named):
    (cause,) = deepspeed(tmp_path, stage, f"--lose={lost}")
    assert named in cause


def test_torchtitan_resumes_exactly(tmp_path):
    assert causes(tmp_path, "torchrun", "--nproc-per-node=2", "titan_job.py", "--out={run_dir}") == {}
