"""`trainquake resume`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from trainquake.cli.options import EXIT_STATUS, LabelOption, OutOption, VerboseOption, say, stop_on_signals
from trainquake.explore.resume.explorer import Explorer
from trainquake.explore.resume.options import DEFAULT_BUDGET, ResumeOptions
from trainquake.history import folders, store
from trainquake.report import html
from trainquake.report.resume import conclusion
from trainquake.scenario.loading import load_profile
from trainquake.scenario.values import parse_budget


def resume(
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="-- COMMAND", help="What starts the job. It saves under {run_dir}, or in {bucket}."
        ),
    ] = None,
    out: OutOption = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail on what only a power loss or a damaged checkpoint shows.")
    ] = False,
    budget: Annotated[
        str, typer.Option(metavar="TIME", help="The command stops after this long.")
    ] = DEFAULT_BUDGET,
    quick: Annotated[bool, typer.Option("--quick", help="Make only one try of each kind.")] = False,
    restart_args: Annotated[
        str, typer.Option(metavar="ARGS", help="Added to the command at a restart that has a checkpoint.")
    ] = "",
    ranks: Annotated[
        str | None,
        typer.Option(metavar="N,M", help="What {ranks} stands for, and the other numbers to resume on."),
    ] = None,
    steps: Annotated[int | None, typer.Option(metavar="N", help="Stop the job after this step.")] = None,
    cluster: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A profile: where the job runs.")
    ] = None,
    label: LabelOption = "",
    verbose: VerboseOption = False,
) -> None:
    """Crash any PyTorch job at every point of its saves, and check that it resumes exactly."""
    options = ResumeOptions(
        budget=parse_budget(budget),
        strict=strict,
        quick=quick,
        restart_args=restart_args,
        ranks=() if ranks is None else ranks,
        steps=steps,
        profile=load_profile(cluster),
        label=label,
    )
    explorer = Explorer(command or [], Path.cwd(), options, say)
    folder = folders.claim(out, "resume")
    (folder / store.LOGS).rmdir()
    stop_on_signals()
    result = explorer.explore(folder)
    for line in (*conclusion(result), f"report: {folder / html.FILE}"):
        say(line)
    raise typer.Exit(EXIT_STATUS[result.verdict])
