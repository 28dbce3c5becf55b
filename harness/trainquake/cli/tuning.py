"""`trainquake tune`."""

from __future__ import annotations

from typing import Annotated

import typer

from trainquake.cli.options import (
    EXIT_STATUS,
    BackendOption,
    ClusterOption,
    OutOption,
    ScenarioArgument,
    SetOption,
    VerboseOption,
    say,
    stop_on_signals,
)
from trainquake.controller.orchestrators.trackers import MANY_STARTS
from trainquake.explore.tune import result as text
from trainquake.explore.tune.tuner import Tuner
from trainquake.history import folders, store
from trainquake.report import terminal
from trainquake.scenario.loading import load_profile, load_scenario, with_settings
from trainquake.scenario.values import parse_budget


def tune(
    scenario: ScenarioArgument,
    budget: Annotated[str, typer.Option(metavar="TIME", help="No run is begun after this long.")] = "15m",
    margin: Annotated[
        str, typer.Option(metavar="TIME", help="A replica that is late by this much must not be evicted.")
    ] = "1s",
    out: OutOption = None,
    backend: BackendOption = None,
    cluster: ClusterOption = None,
    settings: SetOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Find the tightest timeouts that survive the scenario, and evict no straggler."""
    limit, source = parse_budget(budget), with_settings(load_scenario(scenario), settings or [])
    tuner = Tuner(source, load_profile(cluster, backend), parse_budget(margin, "--margin"), say)
    folder, result = folders.claim(out, f"tune-{source.name}"), tuner.result
    (folder / store.LOGS).rmdir()
    say(f"tuning for stragglers of {margin}, which --margin changes; the runs go to {folder}")
    say(MANY_STARTS)
    stop_on_signals()
    try:
        tuner.tune(folder, limit)
    except KeyboardInterrupt:
        result.summary = "the search was interrupted"
    if result.timeouts:
        result.summary = text.summary(result)
        terminal.print_table(text.table(result), has_figures=True)
        say("\n".join(text.settings_to_paste(result)))
    store.write_json(folder / store.RESULT, result)
    say(f"{result.verdict.upper()}: {result.summary}")
    if tuner.failed is not None:
        say("\n".join([*tuner.failed.result.diagnosis, f"report: {tuner.failed.report}"]))
    raise typer.Exit(EXIT_STATUS[result.verdict])
