"""Progress, plans and results as text: live in a terminal, and as plain lines in a log."""

from __future__ import annotations

import shlex
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from trainquake.checks.result import Result
from trainquake.comparison import Comparison
from trainquake.history import events as ev
from trainquake.history.goodput import CAUSES
from trainquake.render.text import printable
from trainquake.scenario.plan import Plan
from trainquake.wire import LIGHTHOUSE
from trainquake.words import counted, exit_status, seconds

if TYPE_CHECKING:
    from trainquake.runner.watch import Watch

_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow", "skipped": "dim"}


def console(stderr: bool = False) -> Console:
    # Users' text is never markup, and a log gets whole lines.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


class Lines:
    """A line for each thing that happens, and the job's status now and then."""

    status_every = 10.0

    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        self._title = ""
        self._status_at = 0.0

    def begin(self, title: str) -> None:
        self._title, self._status_at = title, time.monotonic()
        self._write(printable(f"starting {title}"))

    def observe(self, event: ev.Event, watch: Watch) -> None:
        if story := _story(event, watch):
            self._write(printable(f"{event.t:8.2f} s  {story}"))
        if time.monotonic() - self._status_at >= self.status_every:
            self._status_at = time.monotonic()
            healthy = f"{len(watch.healthy())} of {watch.plan.job.replicas} replicas healthy"
            self.show_status(
                event.t, f"step {watch.step}, {healthy}, {counted(len(watch.records.hits), 'fault')}"
            )

    def show_status(self, t: float, status: str) -> None:
        self._write(f"{t:8.2f} s  {status}")

    def close(self) -> None:
        pass


class LiveLines(Lines):
    """The same lines, above a status that keeps moving."""

    status_every = 0.1

    def __init__(self, out: Console) -> None:
        super().__init__(out.print)
        self._spinner = Spinner("dots")
        self._live = Live(self._spinner, console=out, transient=True, refresh_per_second=8)
        self._live.start()

    def begin(self, title: str) -> None:
        super().begin(title)
        self.show_status(0, "starting")

    def show_status(self, t: float, status: str) -> None:
        self._spinner.update(text=Text(printable(f"{self._title}: {status} ({t:.0f} s)")))

    def close(self) -> None:
        self._live.stop()


def _story(event: ev.Event, watch: Watch) -> str:
    who = getattr(event, "replica", None)
    name = "the lighthouse" if who == LIGHTHOUSE else f"replica {who}"
    if watch.records.ending is not None:
        return ""
    match event:
        case ev.ClockStarted() if watch.plan.faults:
            return "all replicas are training"
        case ev.HostPending():
            return f"{name} waits for a host: {event.reason}"
        case ev.HostGranted() if (waited := event.t - watch.records.host_waits[event.replica][-1][0]) > 1:
            return f"{name} has a host, after {seconds(waited)}"
        case ev.Reattached():
            return f"the channel to {event.host} is back, after {seconds(event.t - event.since)}"
        case ev.Noticed(acted=True):
            return f"Monarch noticed that {name} has failed"
        case ev.Escalated():
            return f"Monarch gives up the host of {name}: {event.reason}"
        case ev.FaultLanded():
            hit = watch.records.hits[event.hit]
            return f"{hit.label} landed at step {hit.fired.step}"
        case ev.FaultMissed():
            return f"{watch.records.hits[event.hit].label} missed: {event.reason}"
        case ev.Exited(requested=False):
            return f"{name} ended" + f": {exit_status(event.code)}" * event.known
        case ev.Spawned() if event.incarnation and not event.rank:
            return f"{name} restarted ({'warm' if event.warm else 'cold'})"
        case ev.Healed(rank=0):
            return f"{name} healed"
    return ""


def print_result(out: Console, result: Result, report: Path | None) -> None:
    for check in result.checks:
        verdict = (f"{check.verdict:<13}", _COLOURS[check.verdict])
        out.print(Text.assemble("  ", verdict, f"{check.name:<19}", printable(check.summary)))
    if result.steps:
        out.print(
            f"  goodput {result.goodput.share:.1%};"
            f" training efficiency {result.goodput.training_efficiency:.1%}"
        )
    if result.device not in ("", "cpu"):
        out.print(printable(f"  {result.ran_on}"))
    for line in result.log_tail:
        out.print(printable(f"  {line}"))
    for warning in result.warnings:
        out.print(printable(f"warning: {warning}"), style="yellow")
    if result.time_scale != 1:
        out.print(f"time scale {result.time_scale:g}: the schedule and the job's duration were divided by it")
    headline = (result.verdict.upper(), f"bold {_COLOURS[result.verdict]}")
    out.print(Text.assemble(headline, printable(f" {result.name}: {result.summary}")))
    if report is not None:
        out.print(printable(f"report: {report}"))
    if result.verdict != "pass" and result.repeat:
        out.print(printable(f"repeat: {result.repeat}"))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(len(printable(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        cells = [
            first.ljust(widths[0]),
            *(cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True)),
        ]
        print(printable("  " + "  ".join(cells).rstrip()))


def print_goodput(results: Sequence[Result]) -> None:
    """A column for each run."""
    columns = [
        [
            "",
            "verdict",
            "goodput",
            "step efficiency",
            "participation",
            "training efficiency",
            "productive",
            *CAUSES,
            "wall clock",
        ]
    ]
    for result in results:
        good = result.goodput
        shares = (good.share, good.step_efficiency, good.participation, good.training_efficiency)
        times = (good.productive, *good.lost.values(), result.seconds)
        columns.append(
            [
                result.orchestrator,
                result.verdict,
                *(f"{each:.1%}" for each in shares),
                *(f"{each:,.2f} s" for each in times),
            ]
        )
    print_table(list(zip(*columns, strict=True)))


def print_comparison(comparison: Comparison) -> None:
    for name, results in comparison.rivals.items():
        print(printable(name))
        print_goodput(results)
    for series in comparison.series:
        print(printable(series.name))
        rows = [["started", "verdict", *(trend.measure.name for trend in series.trends), "changed"]]
        for night, result in enumerate(series.results):
            shown = (
                "" if (value := each.values[night]) is None else each.measure.show(value)
                for each in series.trends
            )
            rows.append([result.started, result.verdict, *shown, ", ".join(series.changes[night])])
        print_table(rows)
    for line in comparison.regressions:
        print(printable(f"regression: {line}"))


def print_plan(plan: Plan) -> None:
    job, expect, cap = plan.job, plan.expect, plan.schedule.max_down
    what = shlex.join(job.command) if job.command else f"{job.workload}, {job.sync}"
    every = f" every {job.sync_every}" if job.sync not in (None, "ddp") else ""
    ranks = f" of {counted(job.ranks_per_replica, 'rank')}" if job.ranks_per_replica else ""
    lengths = [counted(job.steps, "step")] if job.steps else []
    lengths += [seconds(job.duration)] if job.duration else []
    timeouts = ", ".join(f"{name} {seconds(value)}" for name, value in job.timeouts if value is not None)
    lines = [
        f"{plan.name}: seed {plan.seed}"
        + (f", time scale {plan.time_scale:g}" if plan.time_scale != 1 else ""),
        f"  job       {what}{every}; {counted(job.replicas, 'replica')}{ranks}, at least {job.min_replicas}",
        f"  length    {' or '.join(lengths) or 'until the job ends'}; orchestrator {job.orchestrator}",
        f"  timeouts  {timeouts}",
        f"  expect    stalls up to {seconds(expect.max_stall)}, recovery in {seconds(expect.max_recovery)}",
        f"  faults    {len(plan.occurrences):,}" + (f", with at most {cap} down at once" if cap else ""),
    ]
    for index, occurrence in enumerate(plan.occurrences):
        fault = plan.fault_of(index)
        when = f"step {fault.at_step}" if occurrence.at is None else seconds(occurrence.at)
        when += f", {fault.when}" if fault.when else ""
        lasts = (
            ""
            if not fault.lasts
            else " for ever"
            if fault.lasts == float("inf")
            else f" for {seconds(fault.lasts)}"
        )
        first = f", replica {occurrence.preference(job.replicas)[0]} if healthy" * (
            fault.aim.selector == "random"
        )
        lines.append(f"  {when:>16}  {fault.label()}{lasts}{first}")
    lines += [f"  {note}" for note in plan.notes]
    print(printable("\n".join(lines)))
