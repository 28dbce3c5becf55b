"""`trainquake compare`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from trainquake.cli.nights import StoredNights
from trainquake.cli.options import (
    EXIT_STATUS,
    BackendOption,
    ClusterOption,
    SeedOption,
    SetOption,
    TimeScaleOption,
    VerboseOption,
    say,
)
from trainquake.cli.running import plan_of, watch
from trainquake.errors import BadInput
from trainquake.history import folders, store
from trainquake.report import html, terminal, trend_files
from trainquake.report.trends import accepted, comparison, kept
from trainquake.report.trends.accepted import Acceptance
from trainquake.report.trends.comparison import Comparison
from trainquake.scenario.plan import Plan
from trainquake.words import few


def compare(
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="DIR... | SCENARIO", help="Folders of runs, or one scenario."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new folder, or an earlier output, whose nights count too."),
    ] = None,
    accept: Annotated[
        list[str] | None,
        typer.Option(metavar="TEST", help="Accept this test's regressions for good. * matches anything."),
    ] = None,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why; it is stored with --accept.")] = "",
    acceptances: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help=f"What has been accepted. The default is {accepted.FILE} in --out."
        ),
    ] = None,
    confirm: Annotated[
        bool, typer.Option("--confirm", help="For a noisy machine: a jump is red only on its second night.")
    ] = False,
    backend: BackendOption = None,
    cluster: ClusterOption = None,
    seed: SeedOption = None,
    time_scale: TimeScaleOption = 1.0,
    settings: SetOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Show trends over stored runs, and exit 1 until each regression is gone or accepted. Or run a scenario
    both with peer healing and with checkpoint-restart, and set the two side by side.
    """
    sources = sources or []
    # With an earlier output, a folder that is missing was not meant for a scenario.
    if len(sources) == 1 and not Path(sources[0]).is_dir() and not (out and trend_files.is_output(out)):
        if accept or reason or acceptances or confirm:
            raise BadInput("no such folder, and only stored runs take those options", sources[0])
        healing = plan_of(sources[0], backend, cluster, seed, time_scale, settings)
        if not healing.job.restart_policy.heals_from_peers:
            raise BadInput("is to be the one that heals from peers: restart or monarch", "job.orchestrator")
        settings = [*(settings or []), "job.orchestrator=checkpoint-restart"]
        raise typer.Exit(
            _side_by_side(healing, plan_of(sources[0], backend, cluster, seed, time_scale, settings), out)
        )
    if backend or cluster or settings or seed is not None or time_scale != 1:
        raise BadInput(
            "--backend, --cluster, --seed, --time-scale and --set are for a scenario, not for stored runs"
        )
    if reason and not accept:
        raise BadInput("goes with --accept", "--reason")
    if accept and not (out or acceptances):
        raise BadInput("needs --out or --acceptances, so that the next comparison finds it", "--accept")
    if acceptances and not accept and not acceptances.exists():
        raise BadInput("no such file; make an empty one, if nothing has been accepted yet", str(acceptances))
    if not sources and not (out and trend_files.is_output(out)):
        raise BadInput("give folders of runs, a scenario, or an earlier output as --out")
    stored = StoredNights(map(Path, sources))
    if out is None:
        names = [night.name for night in stored.nights.nights]
        if len(set(names)) == len(names) and not any(roster.stopped for roster in stored.nights.rosters):
            raise BadInput("no two of these runs are of the same scenario, so there is nothing to compare")
        out = folders.new_folder(Path(folders.REPORTS), f"compare-{folders.timestamp()}")
    with trend_files.claimed(out):
        nights, file = kept.read(out).updated(stored.nights), acceptances or out / accepted.FILE
        entries = accepted.read(file) if os.path.lexists(file) else []
        found = comparison.compare(nights.nights, nights.rosters, entries, confirm)
        if accept:
            entries += _accept(found, accept, reason, file)
            found = comparison.compare(nights.nights, nights.rosters, entries, confirm)
        found.rivals = stored.rivals
        store.write_file(out / kept.FILE, kept.encode(found, nights.rosters))
        _report(out, found)
    raise typer.Exit(EXIT_STATUS[found.verdict])


def _side_by_side(healing: Plan, whole: Plan, out: Path | None) -> int:
    folder = folders.claim(out, f"compare-{healing.name}")
    (folder / store.LOGS).rmdir()
    runs = [watch(plan, folders.claim(folder / plan.job.orchestrator, "")) for plan in (healing, whole)]
    found = Comparison(rivals={healing.name: [run.result for run in runs]})
    _report(folder, found)
    return EXIT_STATUS[found.verdict]


def _accept(found: Comparison, patterns: Sequence[str], reason: str, file: Path) -> list[Acceptance]:
    red = found.red
    for pattern in patterns:
        if not any(series.is_called(pattern) for series in red):
            others = f"these have: {few(series.name for series in red)}" if red else "no test has"
            raise BadInput(f"no test called {pattern!r} has regressed; {others}", "--accept")
    entries = [
        entry
        for series in red
        if any(map(series.is_called, patterns))
        for entry in series.acceptances(reason)
    ]
    accepted.add(file, entries)
    for entry in entries:
        say(f"accepted in {file}: {entry.figure} of {entry.test}, since {entry.since.isoformat()}")
    return entries


def _report(folder: Path, found: Comparison) -> None:
    trend_files.write_comparison(folder, found)
    terminal.print_comparison(found)
    say(f"report: {folder.absolute() / html.FILE}")
