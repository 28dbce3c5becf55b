"""Plans and results as text."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainquake.history.goodput import CAUSES, label_of
from trainquake.judge.result import Result, by_cause
from trainquake.report.text import describe_metric, printable, what_was_tested
from trainquake.report.trends import wording
from trainquake.report.trends.comparison import Comparison
from trainquake.scenario.plan import Plan
from trainquake.words import counted, seconds, step_time

_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow", "skipped": "dim"}
#: A width that no table reaches, so that each row stays on one line.
_UNWRAPPED = 1_000_000
_FEW_TESTS, _LATEST_NIGHTS = 5, 10


def console(stderr: bool = False) -> Console:
    # Users' text is never markup, and a log gets whole lines.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_result(out: Console, result: Result, report: Path | None) -> None:
    rows: list[Sequence[str | Text]] = []
    for check, *alike in by_cause(result.checks):
        rows.append([Text(check.verdict, _COLOURS[check.verdict]), check.name, check.summary])
        if alike:
            rows.append(["", "", f"and for the same reason: {', '.join(other.name for other in alike)}"])
    print_table(rows, out=out)
    if result.steps:
        out.print(
            f"  goodput {result.goodput.share:.1%}, at {step_time(result.goodput.step_seconds or 0)} a step;"
            f" training efficiency {result.goodput.training_efficiency:.1%}"
        )
    for name, metric in result.metrics.items():
        out.print(printable(f"  {name}: {describe_metric(metric)}"))
    for name, value in what_was_tested(result).items():
        out.print(printable(f"  {name}: {value}"))
    if result.plugins:
        out.print(printable(f"  plug-ins: {', '.join(result.plugins)}"))
    if result.device not in ("", "cpu"):
        out.print(printable(f"  {result.ran_on}"))
    for line in result.outside.lines():
        out.print(printable(f"  {line}"))
    # The stacks say more than the log of a rank that may only be waiting.
    for line in [] if result.hangs and result.steps else result.log_tail:
        out.print(printable(f"  {line}"))
    for warning in result.warnings:
        out.print(printable(f"warning: {warning}"), style="yellow")
    if result.time_scale != 1:
        out.print(f"time scale {result.time_scale:g}: the schedule and the job's duration were divided by it")
    headline = (result.verdict.upper(), f"bold {_COLOURS[result.verdict]}")
    out.print(Text.assemble(headline, printable(f" {result.name}: {result.summary}")))
    for line in result.diagnosis:
        out.print(printable(line))
    if report is not None:
        out.print(printable(f"report: {report}"))
    if result.verdict != "pass" and result.repeat:
        out.print(printable(f"repeat: {result.repeat}"))


def print_table(
    rows: Iterable[Sequence[str | Text]], *, has_figures: bool = False, out: Console | None = None
) -> None:
    """With `has_figures`, every column but the first is aligned to the right."""
    out, table = out or console(), Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    for row in rows:
        table.add_row(*(Text(printable(cell)) if isinstance(cell, str) else cell for cell in row))
    if has_figures:
        for column in table.columns[1:]:
            column.justify = "right"
    for segments in out.render_lines(table, out.options.update_width(_UNWRAPPED), pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        out.print(line)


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
            "step time",
            "productive",
            *map(label_of, CAUSES),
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
                step_time(good.step_seconds or 0),
                *(f"{each:,.2f} s" for each in times),
            ]
        )
    print_table(zip(*columns, strict=True), has_figures=True)


def print_comparison(comparison: Comparison) -> None:
    for name, results in comparison.rivals.items():
        print(printable(name))
        print_goodput(results)
    # A whole suite's nights would push the regressions out of sight.
    is_short = len(comparison.series) <= _FEW_TESTS
    red = comparison.red
    if not is_short:
        print_table(wording.overview(comparison), has_figures=True)
    for series in comparison.series if is_short else red[:_FEW_TESTS]:
        if len(series.nights) > 1 or not comparison.rivals:
            print(printable(series.name))
            print_table(wording.latest_nights(series, _LATEST_NIGHTS))
    lines = list(wording.notes(comparison))
    if comparison.stopped:
        lines.append(f"regression: the latest pytest invocation: {comparison.stopped}")
    for series in red:
        lines += [f"regression: {series.name}: {regression.summary}" for regression in series.regressions]
        lines += [f"    {line}" for line in wording.change_points(series)]
    if red:
        lines.append(wording.HOW_TO_ACCEPT)
    for line in [*lines, comparison.headline.upper()]:
        print(printable(line))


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
    lines += [f"  check     {each.name}, from {each.file}" for each in plan.plugins.checks]
    lines += [f"  {note}" for note in plan.notes]
    print(printable("\n".join(lines)))
