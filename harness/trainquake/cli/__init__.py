"""The `trainquake` command. Exit status: 0 pass, 1 fail, 2 bad input, 3 inconclusive."""

from __future__ import annotations

import io
import sys
import traceback
from typing import Annotated

import typer

from trainquake.cli import (
    comparing,
    exporting,
    machine,
    resuming,
    running,
    searching,
    starting,
    stored,
    tuning,
)
from trainquake.cli.options import EXIT_STATUS, VerboseOption
from trainquake.errors import BadInput
from trainquake.host import __version__
from trainquake.report.text import printable

BAD_INPUT = 2

app = typer.Typer(
    help="Break a fault-tolerant training job on purpose, and judge whether it survived correctly.",
    epilog="Exit status: 0 pass, 1 fail, 2 bad input, 3 inconclusive.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for command in (
    *(running.run, running.plan, running.rerun, searching.search, tuning.tune),
    *(stored.check, stored.report, stored.goodput, comparing.compare, exporting.export),
    *(machine.doctor, machine.cleanup, machine.schema),
):
    app.command()(command)
# What follows the program's name is the job's, with or without the two dashes.
app.command(context_settings={"allow_interspersed_args": False})(resuming.resume)
app.command(cls=starting.WithCommand)(starting.init)
app.command("list")(machine.list_ready)


@app.callback(invoke_without_command=True)
def _version(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    verbose: VerboseOption = False,
) -> None:
    if version:
        print(f"trainquake {__version__}")
        raise typer.Exit


def main() -> None:
    # In an ASCII locale, a user's own text must not crash the report of their run.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="trainquake")
    except BadInput as error:
        lines = str(error).splitlines()
        for line in lines[:20] + [f"and {len(lines) - 20} more"] * (len(lines) > 20):
            print(printable(f"error: {line}"), file=sys.stderr)
        sys.exit(BAD_INPUT)
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_STATUS["inconclusive"])
    except Exception:
        # Python's own status, 1, would read as a verdict on the job.
        traceback.print_exc()
        sys.exit(EXIT_STATUS["inconclusive"])
