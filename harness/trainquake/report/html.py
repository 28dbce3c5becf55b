"""Self-contained pages. They need no network, and no script but to zoom."""

from __future__ import annotations

import functools
import re
from collections import Counter

import jinja2
from markupsafe import Markup

from trainquake import words
from trainquake.history.goodput import CAUSES, label_of, mttf, project
from trainquake.history.timeline import Timeline
from trainquake.judge.result import Result, by_cause
from trainquake.judge.symptom import first_symptom
from trainquake.report import charts, evidence, tables
from trainquake.report.invocation import Invocation
from trainquake.report.text import describe_metric, printable, what_was_tested
from trainquake.report.trends import accepted, wording
from trainquake.report.trends.comparison import Comparison

FILE = "report.html"


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("trainquake.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: (
            printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
        ),
    )
    templates.filters |= {"seconds": words.seconds, "counted": words.counted, "percent": "{:.1%}".format}
    templates.filters |= {"breakable": _breakable, "cause": label_of, "metric": describe_metric}
    templates.filters |= {"bytes": words.byte_count, "code": _with_code, "step_time": words.step_time}
    return templates


def _with_code(text: str) -> Markup:
    """What is between backticks is set as code."""
    pieces = enumerate(re.split(r"`([^`]+)`", printable(text)))
    return Markup().join(Markup("<code>{}</code>").format(each) if n % 2 else each for n, each in pieces)


def _breakable(name: str) -> Markup:
    """A test's name, which then wraps between its words."""
    return Markup("<wbr>").join(re.split(r"(?<=_)|(?<=::)|(?=\[)", printable(name)))


def render(template: str, **values: object) -> str:
    return _templates().get_template(template).render(**values)


def run_page(run: Timeline, result: Result) -> str:
    # Only of a job that recovered: the cost of a fault that it never got over is not known.
    projected = result.verdict == "pass" and any(each.seconds is not None for each in run.recoveries)
    sizes = (1024, 16_384, 131_072) if projected else ()
    per_replica = run.plan.job.ranks_per_replica or 1
    return render(
        "run.html",
        run=run,
        plan=run.plan,
        result=result,
        tested=what_was_tested(result),
        symptom=first_symptom(run, result),
        charts=charts.Charts(run, result),
        frame=charts,
        checks=by_cause(result.checks),
        differences=evidence.differences(result),
        heals=evidence.heals(run),
        saves=evidence.saves(run),
        percentiles=tables.percentiles(result.faults),
        failures=tables.failures(run),
        hosts_by_versions=tables.hosts_by_versions(result),
        projections=[
            (gpus, project(run, result.goodput, max(1, gpus // per_replica), mttf(gpus))) for gpus in sizes
        ],
    )


def invocation_page(invocation: Invocation) -> str:
    tests = invocation.tests
    return render(
        "invocation.html",
        tests=sorted(tests, key=lambda test: (test.outcome != "failed", test.name)),
        outcomes=Counter(test.outcome for test in tests),
        verdict=invocation.verdict,
        checks=list(
            dict.fromkeys(check.name for test in tests for run in test.runs for check in run.result.checks)
        ),
        defects={
            each.name: each
            for test in tests
            if test.outcome == "failed"
            for run in test.runs
            for each in run.result.known_defects
        }.values(),
        matrix=tables.matrix(tests),
        command=invocation.command,
        doubts=invocation.doubts,
        tested=list(invocation.what_is_tested()),
    )


def comparison_page(comparison: Comparison) -> str:
    return render(
        "comparison.html",
        comparison=comparison,
        wording=wording,
        entries=accepted.as_toml([entry for series in comparison.red for entry in series.acceptances()]),
        scale=charts.Scale,
        causes=CAUSES,
    )
