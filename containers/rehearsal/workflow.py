"""Reads the nightly workflow, so that a rehearsal and an estimate never keep a copy of it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).parents[2]


def job() -> dict[str, Any]:
    return dict(yaml.safe_load((ROOT / ".github/workflows/nightly.yml").read_text())["jobs"]["suites"])


def suites_step() -> dict[str, Any]:
    (step,) = (step for step in job()["steps"] if "pytest suites/" in step.get("run", ""))
    return dict(step)


def minutes_for_the_suites() -> int:
    """For how long the steps follow pytest, before it is stopped."""
    commands = "\n".join(step.get("run", "") for step in job()["steps"])
    return sum(map(int, re.findall(r"long_command\.py wait (\d+)", commands)))


def workers() -> int:
    """How many tests may run at once."""
    (count,) = re.findall(r" -n (\d+)", suites_step()["run"])
    return int(count)


def profile() -> str:
    """Its path from the top of the checkout."""
    (path,) = re.findall(r"--chaos-cluster (\S+)", suites_step()["run"])
    return str(path)
