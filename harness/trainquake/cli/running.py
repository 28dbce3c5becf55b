"""The commands that plan a run, or make one."""

from __future__ import annotations

import contextlib
import json
import shlex
from pathlib import Path

from trainquake.cli.options import (
    BackendOption,
    ClusterOption,
    FolderArgument,
    JsonOption,
    LabelOption,
    OutOption,
    ScenarioArgument,
    SeedOption,
    SetOption,
    TimeScaleOption,
    VerboseOption,
    conclude,
    stop_on_signals,
)
from trainquake.controller.progress import Lines, LiveLines
from trainquake.controller.secrets import Redactor
from trainquake.history import folders
from trainquake.report import terminal
from trainquake.runs.rerun import plan_to_repeat
from trainquake.runs.run import Run
from trainquake.runs.running import Interrupted, carry_out, prepare
from trainquake.scenario.loading import load_profile, load_scenario, with_settings
from trainquake.scenario.plan import Plan


def run(
    scenario: ScenarioArgument,
    out: OutOption = None,
    backend: BackendOption = None,
    cluster: ClusterOption = None,
    seed: SeedOption = None,
    time_scale: TimeScaleOption = 1.0,
    settings: SetOption = None,
    label: LabelOption = "",
    verbose: VerboseOption = False,
) -> None:
    """Run a scenario, judge it and write its reports."""
    resolved = plan_of(scenario, backend, cluster, seed, time_scale, settings, label=label)
    outcome = watch(resolved, folders.claim(out, resolved.name))
    conclude(outcome, outcome.report)


def rerun(
    folder: FolderArgument,
    out: OutOption = None,
    backend: BackendOption = None,
    cluster: ClusterOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Repeat a stored run, with each fault at the step and phase where it landed."""
    resolved = plan_to_repeat(folder, load_profile(cluster, backend) if cluster or backend else None)
    outcome = watch(resolved, folders.claim(out, resolved.name))
    conclude(outcome, outcome.report)


def plan(
    scenario: ScenarioArgument,
    backend: BackendOption = None,
    cluster: ClusterOption = None,
    seed: SeedOption = None,
    time_scale: TimeScaleOption = 1.0,
    settings: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what a run would do, and start nothing."""
    resolved = plan_of(scenario, backend, cluster, seed, time_scale, settings, preflight=False)
    shown = Redactor.of(resolved).plan(resolved.model_dump(mode="json"))
    if as_json:
        print(json.dumps(shown, indent=1))
    else:
        terminal.print_plan(Plan(**shown))


def plan_of(
    source: str,
    backend: str | None,
    cluster: Path | None,
    seed: int | None,
    time_scale: float,
    settings: list[str] | None,
    preflight: bool = True,
    label: str = "",
) -> Plan:
    scenario = with_settings(load_scenario(source), settings or [])
    repeat = ["trainquake", "run", source, "--seed", str(scenario.seed if seed is None else seed)]
    for flag, value in (
        ("--backend", backend),
        ("--cluster", cluster),
        *(("--set", each) for each in settings or []),
    ):
        repeat += [flag, str(value)] if value is not None else []
    repeat += ["--time-scale", f"{time_scale:g}"] if time_scale != 1 else []
    profile = load_profile(cluster, backend)
    resolved = prepare(
        scenario,
        profile,
        seed=seed,
        time_scale=time_scale,
        repeat=shlex.join(repeat),
        preflight=preflight,
        label=label,
    )
    for warning in resolved.warnings:
        terminal.console(stderr=True).print(f"warning: {warning}", style="yellow")
    return resolved


def watch(resolved: Plan, folder: Path) -> Run:
    """Carry out a plan, showing its progress. After Ctrl-C, say what there is and leave."""
    stop_on_signals()
    console = terminal.console()
    progress = LiveLines(console) if console.is_interactive else Lines(console.print)
    try:
        with contextlib.closing(progress):
            return carry_out(resolved, folder, progress)
    except Interrupted as interrupted:
        conclude(interrupted.run, interrupted.run.report)
