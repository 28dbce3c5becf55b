"""`trainquake resume`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from trainquake.cli.options import EXIT_STATUS, LabelOption, OutOption, VerboseOption, say, stop_on_signals
from trainquake.explore.resume.explorer import DEFAULT_BUDGET, Explorer
from trainquake.history import folders, store
from trainquake.report import html
from trainquake.report.resume import conclusion
from trainquake.scenario.values import parse_budget


def resume(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND", help="What starts the job. It has to save under {run_dir}."),
    ] = None,
    out: OutOption = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail on what only a power loss or a damaged checkpoint shows.")
    ] = False,
    budget: Annotated[
        str, typer.Option(metavar="TIME", help="The command stops after this long.")
    ] = DEFAULT_BUDGET,
    label: LabelOption = "",
    verbose: VerboseOption = False,
) -> None:
    """Crash any PyTorch job at every point of its saves, and check that it resumes exactly."""
    explorer = Explorer(command or [], Path.cwd(), strict, parse_budget(budget), say, label)
    folder = folders.claim(out, "resume")
    (folder / store.LOGS).rmdir()
    stop_on_signals()
    result = explorer.explore(folder)
    for line in (*conclusion(result), f"report: {folder / html.FILE}"):
        say(line)
    raise typer.Exit(EXIT_STATUS[result.verdict])
