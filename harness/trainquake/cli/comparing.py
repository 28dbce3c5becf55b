"""`trainquake compare`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from trainquake.cli.nights import StoredNights
from trainquake.cli.options import (
    EXIT_STATUS,
    BackendOption,
    ClusterOption,
    OutOption,
    SeedOption,
    SetOption,
    TimeScaleOption,
    VerboseOption,
)
from trainquake.cli.running import plan_of, watch
from trainquake.errors import BadInput
from trainquake.history import folders, store
from trainquake.report import html, terminal, trends
from trainquake.report.text import printable


def compare(
    sources: Annotated[
        list[str], typer.Argument(metavar="DIR... | SCENARIO", help="Folders of runs, or one scenario.")
    ],
    out: OutOption = None,
    backend: BackendOption = None,
    cluster: ClusterOption = None,
    seed: SeedOption = None,
    time_scale: TimeScaleOption = 1.0,
    settings: SetOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Show trends over stored runs, and exit 1 on a regression. Or run a scenario both with peer healing and
    with checkpoint-restart, and set the two side by side.
    """
    if len(sources) == 1 and not Path(sources[0]).is_dir():
        healing = plan_of(sources[0], backend, cluster, seed, time_scale, settings)
        if not healing.job.restart_policy.heals_from_peers:
            raise BadInput("is to be the one that heals from peers: restart or monarch", "job.orchestrator")
        whole = plan_of(
            sources[0],
            backend,
            cluster,
            seed,
            time_scale,
            [*(settings or []), "job.orchestrator=checkpoint-restart"],
        )
        folder = folders.claim(out, f"compare-{healing.name}")
        (folder / store.LOGS).rmdir()
        runs = [watch(plan, folders.claim(folder / plan.job.orchestrator, "")) for plan in (healing, whole)]
        found = trends.compare([trends.Night.of(healing.name, run.result) for run in runs])
        status = next(
            (EXIT_STATUS[each] for each in ("fail", "inconclusive") if each in {run.verdict for run in runs}),
            0,
        )
    else:
        if backend or cluster or settings or seed is not None or time_scale != 1:
            raise BadInput("stored runs take no option but --out")
        stored = StoredNights(map(Path, sources))
        found = trends.compare(stored.nights, stored.stopped)
        if not (found.series or found.rivals or found.stopped):
            raise BadInput("no two of these runs are of the same scenario, so there is nothing to compare")
        folder = folders.claim(out, "compare")
        (folder / store.LOGS).rmdir()
        status = int(bool(found.regressions))
    store.write_file(folder / html.FILE, html.comparison_page(found))
    terminal.print_comparison(found)
    print(printable(f"report: {folder / html.FILE}"))
    raise typer.Exit(status)
