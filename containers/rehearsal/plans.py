"""Plans every test of the suites under a profile, and runs none. It is its own pytest plugin."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple, NoReturn

import pytest
from workflow import ROOT

from trainquake.pytest_plugin import fixture
from trainquake.runs.running import prepare
from trainquake.scenario.plan import Plan

_planned: list[Plan] = []


class Planned(NamedTuple):
    test: str
    #: One of these three is set.
    plan: Plan | None
    skipped: str
    error: str


def plan_the_suites(profile: Path) -> list[Planned]:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "plans.jsonl")
        env = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, (Path(__file__).parent, ROOT / "harness"))),
            "PLANS": str(out),
        }
        options = [
            "-p",
            "plans",
            "-p",
            "no:cacheprovider",
            "--chaos-cluster",
            str(profile),
            "--chaos-out",
            folder,
        ]
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "suites", *options],
            cwd=ROOT,
            env=env,
            capture_output=True,
            text=True,
        )
        if done.returncode not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            raise RuntimeError(done.stdout + done.stderr)
        rows = map(json.loads, out.read_text().splitlines())
        return [Planned(test, plan and Plan(**plan), skipped, error) for test, plan, skipped, error in rows]


def _keep(plan: Plan, *_: object) -> NoReturn:
    _planned.append(plan)
    pytest.skip("only planned")


def pytest_configure() -> None:
    vars(fixture).update(prepare=functools.partial(prepare, preflight=False), carry_out=_keep)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        plan = _planned.pop().model_dump(mode="json") if _planned else None
        skipped = report.longrepr[2] if isinstance(report.longrepr, tuple) and not plan else ""
        error = "" if plan or skipped else report.longreprtext or "it made no run"
        with open(os.environ["PLANS"], "a") as file:
            print(json.dumps([report.nodeid, plan, skipped, error]), file=file)
