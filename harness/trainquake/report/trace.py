"""A trace in Chrome's JSON format, which ui.perfetto.dev opens: a process for each replica."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from trainquake.history.timeline import Timeline
from trainquake.history.view import metric_series
from trainquake.report import activity
from trainquake.report.activity import Span
from trainquake.report.text import printable

FILE = "trace.json"
#: Beyond this many, steps are merged into stretches.
_MOST_STEPS = 50_000
_JOB = 1


def for_run(run: Timeline) -> str:
    events = [_name("process_name", _JOB, 0, "job"), *_counters(run)]
    merged = len(run.lineage.commits) * run.plan.job.replicas > _MOST_STEPS
    transfers = list(activity.transfers(run))
    for process, replica in enumerate(run.plan.components, _JOB + 1):
        own = [recovery for recovery in run.recoveries if recovery.injection.component == replica]
        tracks: dict[str, Iterable[Span]] = {
            "attempts": activity.attempts(run, replica),
            "down": activity.downtimes(run, replica),
            "saves": activity.saves(run, replica),
            "steps": activity.steps(run, replica, merged),
            "faults": [activity.fault(run, recovery) for recovery in own],
            "recovery": [span for recovery in own for span in activity.phases(recovery)],
            "transfers": [span for *sides, span in transfers if replica in sides],
            "crashes": [
                Span("death", each.t, each.t, each.cause) for each in run.crashes if each.component == replica
            ],
        }
        events.append(_name("process_name", process, 0, activity.name_of(run, replica)))
        events += _slices(process, tracks)
    return msgspec.json.encode({"traceEvents": events, "displayTimeUnit": "ms"}).decode()


def _slices(process: int, tracks: dict[str, Iterable[Span]]) -> Iterator[dict[str, Any]]:
    thread = process * 10_000
    for name, spans in tracks.items():
        # Slices of one thread must not overlap, so those that do get another. Each is free from this time on.
        free: dict[int, int] = {}
        for span in sorted(spans, key=lambda span: span.start):
            start, end = round(span.start * 1e6), round(span.end * 1e6)
            if (row := next((row for row, since in free.items() if since <= start), None)) is None:
                row = thread = thread + 1
                yield _name("thread_name", process, row, name)
            free[row] = end
            place = {"pid": process, "tid": row, "ts": start, "dur": end - start}
            yield {"ph": "X", "name": printable(span.title), "cat": span.style, **place}


def _counters(run: Timeline) -> Iterator[dict[str, Any]]:
    losses, metrics = run.curve().loss, metric_series(run)
    for commit in run.surviving:
        values: dict[str, float] = {"participants": commit.participants, "quorum": commit.key[0]}
        values |= {"loss": loss} if abs(loss := losses.get(commit.step, float("nan"))) < float("inf") else {}
        for name, by_step in metrics.items():
            if math.isfinite(metric := by_step.get(commit.step, math.nan)):
                values[f"metric {printable(name)}"] = metric
        for name, value in values.items():
            yield {
                "ph": "C",
                "name": name,
                "pid": _JOB,
                "ts": round(commit.t * 1e6),
                "args": {"value": value},
            }


def _name(what: str, process: int, thread: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": what, "pid": process, "tid": thread, "args": {"name": name}}
