"""The nightly on a CPU, inside a lab: `make rehearsal`.

In the Docker lab it runs the workflow's own steps. In the SLURM lab it runs those that the manual gives for
any other CI. Only the device, the image, and the job's size and length differ from a real night's.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomlkit
import workflow
from estimate_check import holds
from workflow import ROOT

from trainquake.history import folders
from trainquake.scenario.base import merged

SLURM_PROFILE = "containers/profiles/mi300-slurm.toml"
#: For each file of the suites, the words that pick its tests. The last three skip, each with its reason.
TESTS = {
    "test_canary": ["test_canary"],
    "test_lighthouse": ["bad_link_to_the_lighthouse"],
    "test_loss_parity": ["through_repeated_kills[ddp]"],
    "test_network": ["cut_off_comes_back[diloco]"],
    "test_parallelism": ["test_parallelism"],
    "test_quorum_continuity": ["survives_a_kill_at_each_phase[ddp]"],
    "test_rccl_campaign": ["test_rccl_campaign"],
    "test_recovery": ["hang_with_heartbeats[ddp"],
    "test_soak": ["test_soak"],
    "test_walk_through": ["test_walk_through"],
    "test_campaigns": ["test_campaigns"],
    "test_gpu_faults": ["test_gpu_faults"],
    "test_known_defects": ["test_known_defects"],
}
#: This cut makes Monarch restart the whole job, if its timeouts do not follow the profile's.
SHORT_TEST = "bad_link_to_the_lighthouse"
SLURM_TEST = "test_quorum_survives_the_loss_of_one_rank"
#: On two cores, a campaign's 20 updates between syncs make a step of half a minute.
PYTEST_OPTIONS = "-v --chaos-set=job.sync_every=5"


def for_the_lab(
    real: dict[str, Any], lab: dict[str, Any], ranks: int, one_baseline: bool = False
) -> dict[str, Any]:
    """Everything that a rehearsal replaces in a profile."""
    backend = real["backend"]
    image = dict(lab)
    if backend == "slurm":
        # Pyxis cannot run in a lab, and its nodes are small.
        image |= {"container": "apptainer", "image": f"{os.environ['LAB_HOME']}/image", "cpus": 4}
        # A sandboxed root lacks a capability that Apptainer would otherwise ask for.
        image["container_flags"] = ["--userns"]
    job = {"ranks_per_replica": ranks, "steps": 20, "sync_every": 2}
    profile = merged(real, {"device": "cpu", "time_scale": 10, backend: image, "job": job})
    profile["job"]["options"] = {"layers": 1}
    # Each baseline takes as long as its run.
    profile |= {"baseline_runs": 1} if one_baseline else {}
    return profile


def make_workspace(profile: str, ranks: int, one_baseline: bool) -> Path:
    """A checkout as the steps expect it, in which that profile is the lab's."""
    workspace = folders.new_folder(
        ROOT / folders.REPORTS, f"rehearsal-{os.environ['LAB']}-{folders.timestamp()}"
    )
    for name in (".github", "Makefile", "pyproject.toml", "constraints.txt", "harness", "faults"):
        (workspace / name).symlink_to(ROOT / name)
    (workspace / ".venv").symlink_to(os.environ["LAB_VENV"])
    for name in ("suites", "containers"):
        shutil.copytree(ROOT / name, workspace / name, ignore=shutil.ignore_patterns("__pycache__"))
    real, lab = (
        tomllib.loads(path.read_text())
        for path in (ROOT / profile, Path(os.environ["LAB_HOME"], "image.toml"))
    )
    (workspace / profile).write_text(tomlkit.dumps(for_the_lab(real, lab, ranks, one_baseline)))
    return workspace


def nightly_steps(tests: str) -> Iterator[dict[str, Any]]:
    for step in workflow.job()["steps"]:
        if "run" in step:
            # The lab has no registry to build from, so its own image gets the tag.
            build = r"docker build --tag (\S+) --file (\S+) .*"
            step["run"] = re.sub(build, r"test -f \2 && docker tag lab.invalid/empty:1 \1", step["run"])
            env = step.get("env", {})
            # Trends are kept only of a whole night, and these tests stand for one.
            chosen = "" if "trainquake compare" in step["run"] else tests
            step["env"] = {name: value.replace("${{ inputs.tests }}", chosen) for name, value in env.items()}
            yield step
        elif paths := step.get("with", {}).get("report_paths") or step.get("with", {}).get("path"):
            # An action cannot run here. What it would publish has to be there.
            yield step | {"run": "\n".join(f"ls -d {path}" for path in paths.split())}


def slurm_steps(tests: str) -> Iterator[dict[str, Any]]:
    options = f"--chaos-cluster {SLURM_PROFILE} --chaos-max-dead-jobs 3"
    yield {"name": "Try the cluster", "run": f"trainquake doctor --cluster {SLURM_PROFILE}"}
    yield {"name": "Run the suites", "run": f"pytest suites/ -k '{tests}' {options}"}
    yield {"name": "Clean up", "run": "trainquake cleanup", "if": "always()"}
    yield {"name": "Show the summary", "run": "cat reports/latest/summary.md", "if": "always()"}
    yield {"name": "Compare", "run": 'trainquake compare reports/latest --out "$TRENDS" --confirm'}
    yield {"name": "Gather the reports", "run": "trainquake export reports --out upload", "if": "always()"}


def run_steps(steps: Iterator[dict[str, Any]], workspace: Path) -> list[str]:
    """As a runner does. Returns the names of those that failed."""
    failed: list[str] = []
    env = os.environ | {
        "GITHUB_STEP_SUMMARY": str(workspace / "step-summary.md"),
        "RUNNER_TEMP": str(folders.new_folder(workspace, "runner-temp")),
        "TRENDS": str(workspace / "trends"),
        "PYTEST_ADDOPTS": PYTEST_OPTIONS,
    }
    for step in steps:
        if failed and step.get("if") != "always()":
            continue
        print(f"=== {step['name']}", flush=True)
        shell, began = ["bash", "-e", *["-o", "pipefail"] * (step.get("shell") == "bash")], time.monotonic()
        try:
            status = subprocess.call(
                [*shell, "-c", step["run"]], cwd=workspace, env=env | step.get("env", {})
            )
        except KeyboardInterrupt:
            # As when a job is cancelled: a later step stops the pytest that runs in the background.
            status = 130
        print(f"=== exit status {status}, after {time.monotonic() - began:.0f} s", flush=True)
        if status:
            failed.append(step["name"])
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="only one test")
    parser.add_argument("--ranks", type=int, help="in a replica, unless a test asks for more")
    parser.add_argument("-k", dest="tests", help="other tests, as for pytest")
    args = parser.parse_args()
    if os.environ.get("LAB") == "docker":
        usual = SHORT_TEST if args.short else " or ".join(word for words in TESTS.values() for word in words)
        workspace, steps = (
            make_workspace(workflow.profile(), args.ranks or 1, not args.short),
            nightly_steps(args.tests or usual),
        )
    elif os.environ.get("LAB") == "slurm":
        workspace, steps = (
            make_workspace(SLURM_PROFILE, args.ranks or 2, not args.short),
            slurm_steps(args.tests or SLURM_TEST),
        )
    else:
        parser.error("this runs in the Docker lab or the SLURM lab; use `make rehearsal`")
    failed = run_steps(steps, workspace)
    # A test or two say too little about a sum.
    is_whole = os.environ["LAB"] == "docker" and not (args.short or args.tests)
    if not failed and not holds(workspace / folders.REPORTS / "latest") and is_whole:
        failed.append("the estimate of a night, which is too low for these tests")
    print(f"The reports are in {workspace / folders.REPORTS}")
    sys.exit(f"The rehearsal failed at: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
