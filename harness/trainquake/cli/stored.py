"""The commands that read a run folder."""

from __future__ import annotations

import gc
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from trainquake.cli.options import EXIT_STATUS, FolderArgument, JsonOption, conclude
from trainquake.errors import BadInput
from trainquake.history.goodput import FAILURES_PER_NODE_DAY, GPUS_PER_NODE, mttf, project
from trainquake.report import terminal
from trainquake.runs.run import Run, open_run
from trainquake.words import counted, seconds


def check(
    folder: FolderArgument,
    as_json: JsonOption = False,
    plugins: Annotated[
        list[Path] | None, typer.Option("--plugin", metavar="FILE", help="Run this file's checks on it too.")
    ] = None,
) -> None:
    """Judge a stored run again. Nothing in its folder changes."""
    outcome = _open_for_good(folder, plugins or [])
    if as_json:
        print(json.dumps(msgspec.to_builtins(outcome.result), indent=1))
        raise typer.Exit(EXIT_STATUS[outcome.verdict])
    conclude(outcome, outcome.report if outcome.report.exists() and not plugins else None)


def report(folder: FolderArgument) -> None:
    """Judge a stored run again, and write its result.json, report.html and junit.xml anew."""
    outcome = _open_for_good(folder)
    try:
        outcome.write_reports()
    except OSError as error:
        raise BadInput(f"the reports cannot be written: {error.strerror}", str(folder)) from None
    conclude(outcome, outcome.report)


def goodput(
    folder: FolderArgument,
    gpus: Annotated[
        int | None, typer.Option(min=1, max=10**8, metavar="N", help="Project to a cluster of this size.")
    ] = None,
    gpus_per_replica: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="There. The default is this run's ranks.")
    ] = None,
    per_node_day: Annotated[
        float, typer.Option(metavar="RATE", help=f"Failures a day of a node of {GPUS_PER_NODE} GPUs.")
    ] = FAILURES_PER_NODE_DAY,
) -> None:
    """Show where a stored run's time went, and project it to another cluster."""
    outcome = _open_for_good(folder)
    run = outcome.timeline
    if not 0 < per_node_day <= 1e6:
        raise BadInput("must be above 0, such as 0.0065", "--per-node-day")
    if gpus is not None and (
        outcome.verdict != "pass" or not any(each.seconds is not None for each in run.recoveries)
    ):
        raise BadInput("a projection needs a run that passed, and that recovered from a fault", str(folder))
    terminal.print_goodput([outcome.result])
    if gpus is not None:
        replicas = max(1, gpus // (gpus_per_replica or run.plan.job.ranks_per_replica or 1))
        found = project(run, outcome.goodput, replicas, mttf(gpus, per_node_day))
        print(
            "projection, not a measurement:"
            f" {counted(gpus, 'GPU')} in {counted(replicas, 'replica')} fail every"
            f" {seconds(found.mttf)}. At this run's {seconds(found.lost_per_failure)} a"
            f" failure, goodput is {found.share:.2%}"
        )


def _open_for_good(folder: Path, plugins: Iterable[Path] = ()) -> Run:
    """Collecting a large history's objects, now or at exit, would take seconds and free nothing of use."""
    gc.disable()
    outcome = open_run(folder, plugins=plugins)
    gc.freeze()
    return outcome
