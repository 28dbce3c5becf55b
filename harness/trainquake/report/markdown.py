"""Markdown, for a CI job's summary. A job's own text stays text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from trainquake.judge.result import Result, by_cause
from trainquake.report.invocation import Invocation
from trainquake.report.text import describe_metric, printable, what_was_tested
from trainquake.report.trends import accepted, wording
from trainquake.report.trends.comparison import Comparison
from trainquake.words import seconds

FILE = "summary.md"
#: GitHub takes a summary of at most 1 MiB.
_MOST_ROWS, _LONGEST = 300, 600
_MOST_REGRESSED = 40


def plain(text: str) -> str:
    """On one line, and with no character that Markdown, a table, HTML or a mention would act on."""
    line = " ".join(printable(text).split())
    line = line if len(line) <= _LONGEST else line[:_LONGEST] + "..."
    return re.sub(r"[\\`*_\[\]<>&|~#!@$]|(?<=\w):(?=//)|(?<=www)\.", lambda mark: f"&#{ord(mark[0])};", line)


def block(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{printable(text).rstrip()}\n{fence}"


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *([plain(cell) for cell in row] for row in rows[:_MOST_ROWS])]
    more = f"\n\nAnd {len(rows) - _MOST_ROWS:,} more." * (len(rows) > _MOST_ROWS)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + more


def _lines(lines: Iterable[str]) -> list[str]:
    """In a block, where a command reads as it was written, even if the file is only printed."""
    shown = [line[: 4 * _LONGEST] for line in lines][:_MOST_ROWS]
    return [block("\n".join(shown))] if shown else []


def _diagnosis(result: Result) -> list[str]:
    return [block("\n".join(result.diagnosis))] if result.diagnosis else []


def for_run(result: Result) -> str:
    metrics = [(name, describe_metric(each)) for name, each in result.metrics.items()]
    parts = [
        f"## {result.verdict.upper()}: {plain(result.name)}",
        f"Result: {plain(result.summary)}",
        *_lines(f"{name}: {value}" for name, value in what_was_tested(result).items()),
        *([f"It ran {plain(result.ran_on)}."] if result.ran_on else []),
        *_diagnosis(result),
        _table(
            ("Check", "Verdict", "Why"),
            [
                (", ".join(each.name for each in group), group[0].verdict, group[0].summary)
                for group in by_cause(result.checks)
            ],
        ),
        *([_table(("Metric", "Values"), metrics)] if metrics else []),
        *([f"Plug-ins: {plain(', '.join(result.plugins))}"] if result.plugins else []),
        *_lines(result.outside.lines()),
        *([block(result.repeat, "sh")] if result.repeat else []),
    ]
    return "\n\n".join(parts) + "\n"


def for_invocation(invocation: Invocation) -> str:
    tests = invocation.tests
    parts = [
        f"## {invocation.verdict.upper()}: {plain(invocation.summary)}",
        *_lines([*invocation.what_is_tested(), f"started: {invocation.started}, as {invocation.command}"]),
    ]
    # The heading has the first line.
    if len(doubts := "\n".join(invocation.doubts).splitlines()) > 1:
        parts += _lines(doubts)
    for test in [test for test in tests if test.outcome == "failed"][:20]:
        bad = [run.result for run in test.runs if run.result.verdict != "pass"]
        cause = test.message[-_LONGEST:] if test.cause == test.message else test.cause
        parts += [f"### {plain(test.name)}", f"Cause: {plain(cause)}"]
        for resume in test.resumes:
            if resume.verdict != "pass":
                parts += _lines(resume.details.splitlines()[:30])
        parts += _diagnosis(bad[0]) if bad else []
        parts += [block(run.result.repeat, "sh") for run in test.runs[:1] if run.result.repeat]
    rows = []
    for test in sorted(tests, key=lambda test: (test.outcome != "failed", test.name)):
        faults = [fault for run in test.runs for fault in run.result.faults]
        times = [
            fault.recovery.seconds
            for fault in faults
            if fault.recovery and fault.recovery.seconds is not None
        ]
        goodput = ", ".join(f"{run.result.goodput.share:.0%}" for run in test.runs)
        rows.append(
            (test.name, test.outcome, str(len(faults)), seconds(max(times)) if times else "", goodput)
        )
    if rows:
        parts.append(_table(("Test", "Outcome", "Faults", "Slowest recovery", "Goodput"), rows))
    return "\n\n".join(parts) + "\n"


def for_comparison(comparison: Comparison) -> str:
    parts = [f"## Trends: {comparison.headline}"]
    if comparison.stopped:
        parts.append(f"The latest pytest invocation: {plain(comparison.stopped)}")
    red = comparison.red
    for series in red[:_MOST_REGRESSED]:
        summaries = "\n".join(f"- {plain(regression.summary)}" for regression in series.regressions)
        parts += [f"### {plain(series.name)}", summaries, *_lines(list(wording.change_points(series))[:6])]
    if red:
        entries = [entry for series in red[:_MOST_REGRESSED] for entry in series.acceptances()]
        parts += [
            f"<details><summary>To accept</summary>\n\n{plain(wording.HOW_TO_ACCEPT)}:",
            block(accepted.as_toml(entries), "toml"),
            "</details>",
        ]
    parts += _lines(wording.notes(comparison))
    for name, results in comparison.rivals.items():
        rows = [
            (result.orchestrator, result.verdict, wording.percent(result.goodput.share)) for result in results
        ]
        parts += [f"### {plain(name)}", _table(("orchestrator", "verdict", "goodput"), rows)]
    head, *tests = wording.overview(comparison)
    if tests:
        parts.append(_table(head, tests))
    return "\n\n".join(parts) + "\n"
