"""`trainquake search`."""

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
    stop_on_signals,
)
from trainquake.controller.orchestrators.trackers import MANY_STARTS
from trainquake.explore.search.searcher import Searcher
from trainquake.history import folders, store
from trainquake.report.text import printable
from trainquake.scenario.loading import load_profile, load_scenario, with_settings
from trainquake.scenario.values import parse_budget
from trainquake.words import counted


def search(
    scenario: ScenarioArgument,
    budget: Annotated[str, typer.Option(metavar="TIME", help="No run is begun after this long.")] = "10m",
    seed: Annotated[int | None, typer.Option(metavar="N", help="Decides which plans are tried.")] = None,
    out: OutOption = None,
    backend: BackendOption = None,
    cluster: ClusterOption = None,
    settings: SetOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Look for faults that the scenario's job does not survive. Exit 1 if there are findings."""
    limit = parse_budget(budget)
    source = with_settings(load_scenario(scenario), settings or [])
    flags = ["--backend", backend] if backend else ["--cluster", str(cluster)] if cluster else []
    searcher = Searcher(
        source, load_profile(cluster, backend), lambda line: print(printable(line), flush=True), flags
    )
    if source.faults:
        print("the scenario's own faults are left out")
    folder = folders.claim(out, f"search-{source.name}")
    (folder / store.LOGS).rmdir()
    print(printable(f"searching, first with no fault; the results go to {folder}"), flush=True)
    print(MANY_STARTS, flush=True)
    stop_on_signals()
    try:
        obstacle = searcher.search(folder, limit, source.seed if seed is None else seed)
    except KeyboardInterrupt:
        obstacle = "the search was interrupted"
    searcher.write_summary()
    verdicts = searcher.verdicts
    print(
        f"{counted(verdicts.total(), 'run')}: "
        + ", ".join(f"{count} {name}" for name, count in verdicts.items())
    )
    print(
        "covered: "
        + ", ".join(
            f"{some} of {every:,} {name}" for name, (some, every) in searcher.coverage.figures().items()
        )
    )
    for finding in searcher.findings.values():
        print(
            printable(
                f"finding: {finding.symptom.name}; {counted(len(finding.faults), 'fault')},"
                f" in {finding.rate} runs"
            )
        )
        print(printable(f"  {folder / 'findings' / finding.name}.toml"))
    # Finding nothing says something only if faults were survived.
    if not (obstacle or searcher.coverage.landed):
        obstacle = "no fault was tried; give a longer --budget"
    elif not obstacle and verdicts["inconclusive"]:
        obstacle = f"{counted(verdicts['inconclusive'], 'run')} could not be judged; see {folder / 'runs'}"
    if obstacle:
        print(printable(obstacle))
    raise typer.Exit(EXIT_STATUS["fail" if searcher.findings else "inconclusive" if obstacle else "pass"])
