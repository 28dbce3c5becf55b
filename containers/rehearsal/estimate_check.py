"""Holds the estimate's model against the real times of an invocation: `estimate_check.py reports/latest`.

The model is given each run's own time for a start and for a step. It has to be no lower than the truth.
"""

from __future__ import annotations

import itertools
import statistics
import sys
from pathlib import Path

import night

from trainquake.history import store
from trainquake.history.timeline import Timeline


def modelled(run: Timeline) -> float:
    start = run.surviving[0].t
    step = statistics.median(b.t - a.t for a, b in itertools.pairwise(run.surviving))
    return (1 + night.baselines_of(run.plan)) * night.job_time(
        run.plan, start, step / (run.plan.job.sync_every or 1)
    )


def real(folder: Path) -> float:
    """From its plan to its report, so with its reference runs and its judging."""
    return (folder / "report.html").stat().st_mtime - (folder / store.PLAN).stat().st_mtime


def holds(invocation: Path) -> bool:
    folders = [plan.parent for plan in sorted(invocation.glob(f"*/{store.PLAN}"))]
    times = {folder.name: (modelled(Timeline.read(folder)), real(folder)) for folder in folders}
    times["in all"] = total = sum(own[0] for own in times.values()), sum(own[1] for own in times.values())
    for name, (model, truth) in times.items():
        print(f"{truth:5.0f} s, against an estimate of {model:5.0f} s: {name}")
    return total[1] <= total[0]


if __name__ == "__main__":
    sys.exit(not holds(Path(sys.argv[1])))
