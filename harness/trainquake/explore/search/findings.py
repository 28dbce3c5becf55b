"""A finding, as a scenario file and as a report for upstream."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from trainquake.checks.result import Result
from trainquake.checks.symptom import Symptom
from trainquake.controller.folders import file_name
from trainquake.controller.secrets import Redactor
from trainquake.history.store import write_file
from trainquake.report.markdown import block, plain
from trainquake.scenario.faults import Fault
from trainquake.scenario.faults.trigger import DURING_RECOVERY
from trainquake.scenario.plan import Plan


@dataclass
class SearchFinding:
    symptom: Symptom
    faults: tuple[Fault, ...]
    #: Of a run that showed it, with the fewest faults so far.
    result: Result
    plan: Plan
    #: Seconds into the search at which it was first seen, and at which it had been shrunk.
    found_after: float
    shrunk_after: float | None = None
    #: Runs of the search that showed it, before shrinking.
    seen: int = 1
    #: Whether each run of `faults` showed it.
    repeats: list[bool] = field(default_factory=lambda: [True])

    @property
    def name(self) -> str:
        return file_name(self.symptom.name.lower().replace(".py", "")).replace(".", "-")

    @property
    def rate(self) -> str:
        return f"{sum(self.repeats)} of {len(self.repeats)}"


def write(finding: SearchFinding, folder: Path, flags: list[str]) -> Path:
    folder.mkdir(exist_ok=True)
    path = folder / f"{finding.name}.toml"
    text = tomli_w.dumps(_scenario(finding))
    unfinished = " Shrinking ran out of time." * (finding.shrunk_after is None and bool(finding.faults))
    write_file(path, f"# Reproduced in {finding.rate} runs.{unfinished}\n{text}")
    write_file(
        path.with_suffix(".md"), _report(finding, text, shlex.join(["trainquake", "run", path.name, *flags]))
    )
    return path


def _scenario(finding: SearchFinding) -> dict[str, Any]:
    plan = finding.plan
    # Resolved, so that it needs no profile's defaults.
    job = Redactor.of(plan).plan(plan.model_dump(mode="json"))["job"]
    defaults = type(plan.job)().model_dump(mode="json")
    job = {key: value for key, value in job.items() if value != defaults[key] or key == "replicas"}
    expect = plan.expect.model_dump(mode="json", exclude_defaults=True)
    for key in {"replay", "baseline"} & expect.keys():
        expect[key] = str(Path(plan.folder, expect[key]))
    # A command runs where the scenario that it came from is.
    job |= {"folder": plan.folder} if plan.job.command else {}
    faults = [fault.given() for fault in finding.faults]
    scenario = {
        "description": finding.symptom.name,
        "seed": plan.seed,
        "plugins": plan.plugins.files_to_name() or None,
        "job": job,
        "expect": expect,
        "faults": faults,
    }
    found: dict[str, Any] = _without_none(scenario)
    return found


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(each) for key, each in value.items() if each is not None}
    if isinstance(value, float):
        # Not 0.7000000000000001.
        return float(f"{value:.12g}")
    return list(map(_without_none, value)) if isinstance(value, list) else value


def _report(finding: SearchFinding, scenario: str, command: str) -> str:
    result = finding.result
    check = next(check for check in result.checks if check.name == finding.symptom.check)
    versions = ", ".join(
        f"{name} {version}" for host in result.hosts[-1:] for name, version in host.versions.items()
    )
    faults = [f"{number}. {plain(_in_words(fault))}" for number, fault in enumerate(finding.faults, 1)]
    lines = [
        f"# {plain(finding.symptom.name)}",
        plain(re.sub(r"^\w", lambda first: first[0].upper(), result.summary)) + ".",
        f"Reproduced in {finding.rate} runs, on {finding.plan.profile.device} with {plain(versions)}.",
        "## Trigger",
        "\n".join(faults) or "No fault is needed.",
        "## Evidence",
        block("\n".join([check.summary, *check.evidence][:45])),
        "## To repeat it",
        f"Save this as `{finding.name}.toml`:",
        block(scenario, "toml"),
        block(command, "sh"),
    ]
    return "\n\n".join(lines) + "\n"


def _in_words(fault: Fault) -> str:
    lasts = (
        "" if not fault.lasts else " for ever" if fault.lasts == float("inf") else f" for {fault.lasts:g} s"
    )
    return f"{fault.label()}{lasts}" + ", before the one above has been recovered from" * (
        fault.condition == DURING_RECOVERY
    )
