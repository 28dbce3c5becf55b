"""A finding, as a scenario file and as a report for upstream."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomlkit

from trainquake.explore.reproducers import comment_on_secrets, keys_from_the_profile
from trainquake.history.folders import file_name
from trainquake.history.store import write_file
from trainquake.judge.result import Result
from trainquake.judge.symptom import Symptom
from trainquake.report.markdown import block, plain
from trainquake.scenario.base import Model
from trainquake.scenario.faults import Fault
from trainquake.scenario.faults.trigger import DURING_RECOVERY
from trainquake.scenario.models import Profile
from trainquake.scenario.plan import Plan


@dataclass
class SearchFinding:
    symptom: Symptom
    faults: tuple[Fault, ...]
    #: Of a run that showed it, with the fewest faults so far. The plan is as stored, with no secret in it.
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


def write(finding: SearchFinding, folder: Path, profile: Profile, flags: list[str]) -> Path:
    folder.mkdir(exist_ok=True)
    path = folder / f"{finding.name}.toml"
    scenario, command = _scenario(finding, profile), shlex.join(["trainquake", "run", path.name, *flags])
    text = comment_on_secrets([scenario, finding.plan.profile.given()]) + tomlkit.dumps(scenario)
    unfinished = " Shrinking ran out of time." * (finding.shrunk_after is None and bool(finding.faults))
    write_file(path, f"# Reproduced in {finding.rate} runs.{unfinished}\n{text}")
    write_file(path.with_suffix(".md"), _report(finding, text, command))
    return path


def _scenario(finding: SearchFinding, profile: Profile) -> dict[str, Any]:
    plan = finding.plan
    job = {"replicas": plan.job.replicas} | _resolved(plan.job, profile.job) | keys_from_the_profile(plan)
    expect = _resolved(plan.expect, profile.expect)
    for key in {"replay", "baseline"} & expect.keys():
        expect[key] = str(Path(plan.folder, expect[key]))
    # A command runs where the scenario that it came from is.
    job |= {"folder": plan.folder} if plan.job.command or plan.job.folder else {}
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


def _resolved(table: Model, of_the_profile: Model) -> dict[str, Any]:
    """The keys that make it the same with that profile, and with none."""
    usual, keys = type(table)().model_dump(mode="json"), table.model_dump(mode="json", exclude_none=True)
    return {
        key: value
        for key, value in keys.items()
        if value != _without_none(usual[key]) or key in of_the_profile.model_fields_set
    }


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
        fault.when == DURING_RECOVERY
    )
