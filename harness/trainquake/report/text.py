"""Makes a job's own text safe to show."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from trainquake.judge.facts import MetricResult
from trainquake.judge.result import Result
from trainquake.words import counted

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# What XML forbids, and what a terminal would obey.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    return _CONTROL.sub("\ufffd", _COLOUR.sub("", text))


def describe_trainer(command: Sequence[str], workload: str = "") -> str:
    return shlex.join(command) if command else f"the built-in {workload}"


def what_was_tested(result: Result) -> dict[str, str]:
    """Empty for a result from an earlier release."""
    if not (result.command or result.workload):
        return {}
    tested = {
        "profile": result.profile or "none",
        "trainer": describe_trainer(result.command, result.workload),
    }
    return tested | {
        name: text for name, text in (("commit", result.commit), ("label", result.label)) if text
    }


def describe_metric(metric: MetricResult) -> str:
    said = [] if metric.last is None else [f"{metric.last:.4g} at the end"]
    if metric.least is not None:
        said.append(f"from {metric.least:.4g} to {metric.most:.4g} over {counted(metric.steps, 'step')}")
    if metric.not_finite_at is not None:
        said.append(f"NaN or infinite at step {metric.not_finite_at}")
    return ", ".join(said)
