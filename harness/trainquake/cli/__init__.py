"""The `trainquake` command. Exit status: 0 pass, 1 fail, 2 bad input, 3 inconclusive."""

from __future__ import annotations

import io
import sys
import traceback
from typing import Annotated

import typer

import trainquake
from trainquake import scratch as scratch
from trainquake.backends import ledger as ledger
from trainquake.cli import comparing, machine, running, searching, stored
from trainquake.cli.options import EXIT_STATUS
from trainquake.doctor import examine as examine
from trainquake.errors import BackendError as BackendError
from trainquake.errors import BadInput
from trainquake.errors import TrainquakeError as TrainquakeError
from trainquake.render import terminal as terminal
from trainquake.render.text import printable
from trainquake.runner import folders as folders
from trainquake.runner.outcome import Run as Run
from trainquake.runner.outcome import open_run as open_run
from trainquake.runner.run import Interrupted as Interrupted
from trainquake.runner.run import carry_out as carry_out
from trainquake.runner.run import prepare as prepare
from trainquake.runner.secrets import Redactor as Redactor
from trainquake.scenario.faults import KINDS as KINDS
from trainquake.scenario.loading import load_profile as load_profile
from trainquake.scenario.loading import load_scenario as load_scenario
from trainquake.scenario.loading import ready_scenarios as ready_scenarios
from trainquake.scenario.loading import with_settings as with_settings
from trainquake.scenario.plan import Plan as Plan
from trainquake.words import counted as counted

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
    *(running.run, running.plan, running.rerun, searching.search),
    *(stored.check, stored.report, stored.goodput, comparing.compare),
    *(machine.init, machine.doctor, machine.cleanup, machine.schema),
):
    app.command()(command)
app.command("list")(machine.list_ready)


@app.callback(invoke_without_command=True)
def _version(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"trainquake {trainquake.__version__}")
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
