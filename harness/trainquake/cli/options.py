"""What several commands have in common."""

from __future__ import annotations

import logging
import signal
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from trainquake.host.protocol import LOG_FORMAT
from trainquake.report import terminal
from trainquake.report.text import printable
from trainquake.runs.run import Run

EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}

ScenarioArgument = Annotated[str, typer.Argument(help="A TOML file, or the name of a ready scenario.")]
FolderArgument = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
BackendOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="local (the default), docker, slurm, kubernetes or ssh.")
]
ClusterOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A profile: backend, defaults and budgets.")
]
SeedOption = Annotated[int | None, typer.Option(metavar="N", help="Replaces the scenario's seed.")]
TimeScaleOption = Annotated[
    float, typer.Option(metavar="X", help="Divides the fault schedule and the job's duration.")
]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Changes a key, as in job.replicas=4.")
]
LabelOption = Annotated[
    str, typer.Option(metavar="TEXT", help="Stored with the run. `compare` says when it changes.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
VerboseOption = Annotated[
    bool,
    typer.Option(
        "--verbose",
        "-v",
        callback=lambda wanted: wanted and log_verbosely(),
        help="Show the controller's log, and keep it and the agents' in each run's logs/.",
    ),
]
OutOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="A new folder. The default is in reports/.")
]


def say(line: str) -> None:
    print(printable(line), flush=True)


def log_verbosely() -> None:
    logger = logging.getLogger("trainquake")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setLevel(logging.INFO)
        handler.setFormatter(logging.Formatter(LOG_FORMAT))
        logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)


def stop_on_signals() -> None:
    # A shell starts background jobs with SIGINT ignored, but whoever sends it means it. nohup's wish stands.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


def conclude(outcome: Run, page: Path | None) -> NoReturn:
    terminal.print_result(terminal.console(), outcome.result, page)
    raise typer.Exit(EXIT_STATUS[outcome.verdict])
