"""The commands about this machine, and about trainquake itself."""

from __future__ import annotations

import itertools
import json
import sys
import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

from trainquake.backends import reaper
from trainquake.cli.options import (
    EXIT_STATUS,
    BackendOption,
    ClusterOption,
    OutOption,
    VerboseOption,
    stop_on_signals,
)
from trainquake.controller.progress import Lines
from trainquake.controller.secrets import Redactor
from trainquake.errors import BackendError, BadInput, TrainquakeError
from trainquake.explore.doctor.cluster import examine_cluster
from trainquake.explore.doctor.machine import Line, examine
from trainquake.history import folders, store
from trainquake.host.system import scratch
from trainquake.report import terminal
from trainquake.report.text import printable
from trainquake.runs.running import carry_out
from trainquake.scenario.faults import KINDS
from trainquake.scenario.loading import load_profile, load_scenario, ready_scenarios
from trainquake.scenario.models import Profile
from trainquake.scenario.plugins import declared
from trainquake.scenario.schema import scenario_schema
from trainquake.words import counted

_HANGING: dict[str, Any] = {
    "subsequent_indent": " " * 11,
    "break_on_hyphens": False,
    "break_long_words": False,
}


def list_ready() -> None:
    """List the ready scenarios and the kinds of fault."""
    print("Ready scenarios:")
    terminal.print_table((name, load_scenario(path).description) for name, path in ready_scenarios().items())
    print("Kinds of fault:")
    terminal.print_table((kind, (model.__doc__ or "").splitlines()[0]) for kind, model in KINDS.items())
    if checks := declared([]).checks:
        print("Checks of installed plug-ins:")
        terminal.print_table((name, check.file) for name, check in checks.items())


def doctor(
    cluster: ClusterOption = None,
    backend: BackendOption = None,
    out: OutOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Say what works on this machine, or with --cluster try a short job there, and say what to change."""
    if cluster is None and backend is None:
        if out is not None:
            raise BadInput("is for the runs that --cluster makes; give a profile too", "--out")
        lines = list(examine())
    else:
        lines = _try_cluster(load_profile(cluster, backend), out)
    for section, group in itertools.groupby(lines, lambda line: line.section):
        print(section)
        for line in group:
            print(textwrap.fill(printable(line.what), 100, initial_indent=f"  {line.status:<9}", **_HANGING))
            if line.advice:
                print(textwrap.fill(printable(line.advice), 100, initial_indent=" " * 11, **_HANGING))
    raise typer.Exit(int(any(line.status == "broken" for line in lines)))


def _try_cluster(profile: Profile, out: Path | None) -> list[Line]:
    folder = folders.claim(out, "doctor")
    (folder / store.LOGS).rmdir()
    progress = Lines(terminal.console(stderr=True).print)
    stop_on_signals()
    # CI keeps these lines, and a refusal may quote the profile.
    hide = Redactor.of_tables(profile.given()).text
    try:
        lines = examine_cluster(
            profile, lambda plan: carry_out(plan, folders.new_folder(folder, "run"), progress)
        )
        return [Line(line.section, line.status, hide(line.what), hide(line.advice)) for line in lines]
    except KeyboardInterrupt:
        print(printable(f"interrupted; what was seen is in {folder}"), file=sys.stderr)
        raise typer.Exit(EXIT_STATUS["inconclusive"]) from None


def cleanup(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
) -> None:
    """Remove the containers, jobs, pods, processes and files that your dead runs left. Run folders stay."""
    folders_left, stuck = list(scratch.abandoned()), False
    for folder in folders_left:
        what = f"{folder} and {counted(len(scratch.strays(folder)), 'process', 'processes')}"
        what += f", and whatever the {run} holds" if (run := reaper.holder(folder)) else ""
        try:
            if dry_run:
                print(f"would remove {what}")
                continue
            reaper.sweep(folder)
            if not scratch.remove(folder):
                raise BackendError("a process does not die")
            print(f"removed {what}")
        except TrainquakeError as error:
            print(f"error: {folder}: {error}; try again later", file=sys.stderr)
            stuck = True
    if not folders_left:
        print("nothing was left behind")
    raise typer.Exit(int(stuck))


def schema() -> None:
    """Print the JSON Schema of scenario files."""
    print(json.dumps(scenario_schema(), indent=1))
