"""The `trainquake` command. Exit status: 0 pass, 1 fail, 2 bad input, 3 inconclusive."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import shlex
import signal
import sys
import textwrap
import traceback
from pathlib import Path
from typing import Annotated, Any, NoReturn

import msgspec
import typer

import trainquake
from trainquake import scratch
from trainquake.backends import ledger
from trainquake.doctor import examine
from trainquake.errors import BackendError, BadInput, TrainquakeError
from trainquake.render import terminal
from trainquake.render.text import printable
from trainquake.runner import folders
from trainquake.runner.outcome import Run, open_run
from trainquake.runner.run import Interrupted, carry_out, prepare
from trainquake.runner.secrets import Redactor
from trainquake.scenario.faults import KINDS
from trainquake.scenario.loading import load_profile, load_scenario, ready_scenarios, with_settings
from trainquake.scenario.plan import Plan
from trainquake.words import counted

BAD_INPUT = 2
_HANGING: dict[str, Any] = {"subsequent_indent": " " * 11, "break_on_hyphens": False}
EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}

app = typer.Typer(
    help="Break a fault-tolerant training job on purpose, and judge whether it survived correctly.",
    epilog="Exit status: 0 pass, 1 fail, 2 bad input, 3 inconclusive.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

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
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.callback(invoke_without_command=True)
def _version(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"trainquake {trainquake.__version__}")
        raise typer.Exit


@app.command()
def run(
    scenario: ScenarioArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder. The default is in reports/.")
    ] = None,
    backend: BackendOption = None,
    cluster: ClusterOption = None,
    seed: SeedOption = None,
    time_scale: TimeScaleOption = 1.0,
    settings: SetOption = None,
) -> None:
    """Run a scenario, judge it and write its reports."""
    resolved = _plan(scenario, backend, cluster, seed, time_scale, settings)
    folder = folders.claim(out, resolved.name)
    # A shell starts background jobs with SIGINT ignored, but whoever sends it means it. nohup's wish stands.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    console = terminal.console()
    progress = terminal.LiveLines(console) if console.is_interactive else terminal.Lines(console.print)
    try:
        with contextlib.closing(progress):
            outcome = carry_out(resolved, folder, progress)
    except Interrupted as interrupted:
        outcome = interrupted.run
    _conclude(outcome, outcome.report)


@app.command()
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
    resolved = _plan(scenario, backend, cluster, seed, time_scale, settings, reach=False)
    shown = Redactor(resolved.variables).plan(resolved.model_dump(mode="json"))
    if as_json:
        print(json.dumps(shown, indent=1))
    else:
        terminal.print_plan(Plan(**shown))


@app.command()
def check(folder: FolderArgument, as_json: JsonOption = False) -> None:
    """Judge a stored run again. Nothing in its folder changes."""
    outcome = open_run(folder)
    if as_json:
        print(json.dumps(msgspec.to_builtins(outcome._result), indent=1))
        raise typer.Exit(EXIT_STATUS[outcome.verdict])
    _conclude(outcome, outcome.report if outcome.report.exists() else None)


@app.command()
def report(folder: FolderArgument) -> None:
    """Judge a stored run again, and write its result.json, report.html and junit.xml anew."""
    outcome = open_run(folder)
    try:
        outcome._write_reports()
    except OSError as error:
        raise BadInput(f"the reports cannot be written: {error.strerror}", str(folder)) from None
    _conclude(outcome, outcome.report)


@app.command("list")
def list_ready() -> None:
    """List the ready scenarios and the kinds of fault."""
    print("Ready scenarios:")
    for name, path in ready_scenarios().items():
        print(f"  {name:<24}{load_scenario(path).description}")
    print("Kinds of fault:")
    for kind, model in KINDS.items():
        print(f"  {kind:<24}{(model.__doc__ or '').splitlines()[0]}")


@app.command()
def doctor() -> None:
    """Say which backends and faults work on this machine, and how to get the others."""
    lines = list(examine())
    for section, group in itertools.groupby(lines, lambda line: line.section):
        print(section)
        for line in group:
            print(textwrap.fill(line.what, 100, initial_indent=f"  {line.status:<9}", **_HANGING))
            if line.advice:
                print(textwrap.fill(line.advice, 100, initial_indent=" " * 11, **_HANGING))
    raise typer.Exit(int(any(line.status == "broken" for line in lines)))


@app.command()
def cleanup(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
) -> None:
    """Remove the containers, jobs, pods, processes and files that your dead runs left. Run folders stay."""
    folders_left, stuck = list(scratch.abandoned()), False
    for folder in folders_left:
        what = f"{folder} and {counted(len(scratch.strays(folder)), 'process', 'processes')}"
        what += f", and whatever the {run} holds" if (run := ledger.holder(folder)) else ""
        try:
            if dry_run:
                print(f"would remove {what}")
                continue
            ledger.sweep(folder)
            if not scratch.remove(folder):
                raise BackendError("a process does not die")
            print(f"removed {what}")
        except TrainquakeError as error:
            print(f"error: {folder}: {error}; try again later", file=sys.stderr)
            stuck = True
    if not folders_left:
        print("nothing was left behind")
    raise typer.Exit(int(stuck))


def _plan(
    source: str,
    backend: str | None,
    cluster: Path | None,
    seed: int | None,
    time_scale: float,
    settings: list[str] | None,
    reach: bool = True,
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
        scenario, profile, seed=seed, time_scale=time_scale, repeat=shlex.join(repeat), reach=reach
    )
    for warning in resolved.warnings:
        terminal.console(stderr=True).print(f"warning: {warning}", style="yellow")
    return resolved


def _conclude(outcome: Run, page: Path | None) -> NoReturn:
    terminal.print_result(terminal.console(), outcome._result, page)
    raise typer.Exit(EXIT_STATUS[outcome.verdict])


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
