"""`trainquake init`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from trainquake.cli.options import BackendOption, ClusterOption, VerboseOption, conclude, say, stop_on_signals
from trainquake.controller.orchestrators.trackers import MANY_STARTS
from trainquake.errors import BadInput
from trainquake.explore.fit.files import PLAIN_SUITE, files_for
from trainquake.explore.fit.settings import fit
from trainquake.explore.fit.watching import CannotTrain, watch
from trainquake.history import folders
from trainquake.judge import facts
from trainquake.runs.run import Run
from trainquake.scenario import starter
from trainquake.scenario.loading import load_profile
from trainquake.words import listed


class WithCommand(TyperCommand):
    """Keeps what follows `--` apart, since the parser would take its first word for the folder."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            args, ctx.meta["command"] = args[: args.index("--")], args[args.index("--") + 1 :]
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND]"]


def init(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="The top of your repository.")] = Path(),
    backend: BackendOption = None,
    cluster: ClusterOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Copy starter suites, scenarios and a profile into your repository.

    With `-- COMMAND`, watch a short run of your own trainer first, and fit them to it.
    """
    command = context.meta.get("command")
    if command == [] or (command is None and (backend or cluster)):
        raise BadInput("give your trainer's command, as in: trainquake init -- torchrun train.py")
    if command is None:
        starter.refuse_to_undo_a_fit(folder)
        _write(folder, starter.files())
        say(f"pytest reads {starter.PROFILE} by itself; give it to `trainquake run` with --cluster.")
        say("These test a built-in workload. To fit them to your own trainer: trainquake init -- COMMAND")
        say("Now run, in that folder: pytest suites/ -k recovery")
        return
    starter.refuse_what_is_in_the_way(folder, starter.files())
    submits = Path(command[0]).name == "sbatch" and not cluster
    profile = load_profile(cluster, backend or ("slurm" if submits else None))
    profile = type(profile)(
        **{key: value for key, value in profile.given().items() if key not in ("job", "expect")}
    )
    say(MANY_STARTS)
    stop_on_signals()
    try:
        watched = watch(command, profile, folder / folders.REPORTS / f"init-{folders.timestamp()}", say)
    except CannotTrain as problem:
        say("the job does not train even with no fault, so no file was made")
        (outcome := Run(problem.folder, problem.run)).write_reports()
        conclude(outcome, outcome.report)
    say(f"seen: {(found := fit(watched)).seen}")
    for line in facts.outside(watched.run).lines(are_removed=True):
        say(line)
    made, secrets = files_for(command, found, profile, folder)
    _write(folder, made)
    for warning in found.warnings:
        say(f"warning: {warning}")
    if secrets:
        say(f"The files read the secrets that were recognised from the environment: set {listed(secrets)}.")
    flags = f" --cluster {starter.PROFILE}" * bool(backend or cluster or submits)
    say("Now run, in that folder:" if folder != Path() else "Now run:")
    say(f"  trainquake run {starter.SCENARIO}{flags}   # one kill")
    say("  pytest suites/ -k recovery" + "   # many kinds of fault" * (PLAIN_SUITE not in made))
    if PLAIN_SUITE in made:
        say("To crash it at every point of its saves: trainquake resume -- COMMAND")
    elif watched.run.plan.job.is_launcher and not watched.run.plan.job.takes("join_timeout_ms"):
        say("For `trainquake tune`, pass {heartbeat_timeout_ms} and {join_timeout_ms} to your launcher.")
    else:
        say(f"  trainquake tune {starter.SCENARIO}{flags}   # the tightest timeouts, once that passes")


def _write(folder: Path, files: dict[str, str]) -> None:
    older = {name for name in files if os.path.lexists(folder / name)}
    for name in (made := starter.write(folder, files)):
        say(f"{'replaced' if name in older else 'made'} {folder / name}")
    if not made:
        say("all the starter files are there already")
    say("Runs go to reports/, which belongs in .gitignore.")
