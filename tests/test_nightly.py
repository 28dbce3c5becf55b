"""The nightly workflow keeps to GitHub's limits, and its steps carry one pytest from its start to its end."""

import os
import subprocess
import sys

import pytest

from support import ROOT

sys.path.append(str(ROOT / "containers/rehearsal"))
import rehearse
import workflow


def test_no_step_is_over_github_s_limit_and_the_job_outlasts_them_all():
    job = workflow.job()
    limits = [step["timeout-minutes"] for step in job["steps"]]
    assert max(limits) <= 360
    # The job's token lasts for 24 hours.
    assert sum(limits) < job["timeout-minutes"] < 24 * 60
    for step in job["steps"]:
        if "long_command.py wait" in step.get("run", ""):
            assert float(step["run"].split()[-1]) < step["timeout-minutes"]


def test_only_what_export_has_copied_is_uploaded():
    steps = workflow.job()["steps"]
    (upload,) = (step for step in steps if "upload-artifact" in step.get("uses", ""))
    (before,) = (step for step in steps[: steps.index(upload)] if "trainquake export" in step.get("run", ""))
    assert f"trainquake export reports --out {upload['with']['path']}\n" in before["run"]
    assert before["if"] == upload["if"] == "always()"


def run_the_night(workspace, script):
    """The workflow's steps around a shell script in pytest's place. The first wait is over at once."""
    (workspace / ".github").symlink_to(ROOT / ".github")
    (program := workspace / ".venv/bin/pytest").parent.mkdir(parents=True)
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    start, first, *others = (
        step for step in rehearse.nightly_steps("a or b") if "long_command.py" in step["run"]
    )
    first["run"] = first["run"].rpartition(" ")[0] + " 0 && touch second-step"
    return rehearse.run_steps(iter([start, first, *others]), workspace)


@pytest.mark.parametrize("status", [0, 1])
def test_pytest_outlives_a_step_and_its_status_is_the_night_s(tmp_path, capfd, status):
    script = f'echo "began $3"; until [ -e second-step ]; do sleep 0.05; done; echo ended; exit {status}'
    failed = run_the_night(tmp_path, script)
    assert failed[:1] == ["Follow the suites (2 of 2)"][:status]
    output = capfd.readouterr().out
    assert output.count("began a or b\n") == output.count("ended\n") == 1


@pytest.mark.parametrize(("reaction", "said"), [("echo reports; exit 0", "reports"), ("", "")])
def test_a_pytest_that_is_not_finished_is_stopped_and_fails_the_night(tmp_path, reaction, said):
    def step(*words):
        return subprocess.run(
            [sys.executable, ROOT / ".github/long_command.py", *words],
            env=os.environ | {"RUNNER_TEMP": str(tmp_path)},
            capture_output=True,
            text=True,
            timeout=100,
        )

    assert step("stop", "0").returncode == 0
    step("start", "sh", "-c", f"trap '{reaction}' INT; echo ready; while :; do sleep 0.05; done")
    while "ready" not in step("wait", "0").stdout:
        pass
    stopped = step("stop", "1" if reaction else "0")
    assert stopped.returncode == 1 and said in stopped.stdout
    assert step("wait", "1").returncode == (0 if reaction else 137)
