"""Self-contained pages. They need no network, and no script but to zoom."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Sequence

import jinja2
from markupsafe import Markup

from trainquake import words
from trainquake.checks import CHECKS
from trainquake.checks.result import Result
from trainquake.checks.symptom import first_symptom
from trainquake.comparison import Comparison
from trainquake.history.goodput import CAUSES, mttf, project
from trainquake.history.timeline import Timeline
from trainquake.render import charts, tables
from trainquake.render.invocation import TestRecord, verdict_of
from trainquake.render.text import printable

FILE = "report.html"


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("trainquake.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: (
            printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
        ),
    )
    templates.filters |= {"seconds": words.seconds, "counted": words.counted, "percent": "{:.1%}".format}
    templates.filters["breakable"] = _breakable
    return templates


def _breakable(name: str) -> Markup:
    """A test's name, which then wraps between its words."""
    return Markup("<wbr>").join(re.split(r"(?<=_)|(?<=::)|(?=\[)", printable(name)))


def _render(template: str, **values: object) -> str:
    return _templates().get_template(template).render(**values)


def run_page(run: Timeline, result: Result) -> str:
    # Only of a job that recovered: the cost of a fault that it never got over is not known.
    projected = result.verdict == "pass" and any(each.seconds is not None for each in run.recoveries)
    sizes = (1024, 16_384, 131_072) if projected else ()
    per_replica = run.plan.job.ranks_per_replica or 1
    return _render(
        "run.html",
        run=run,
        plan=run.plan,
        result=result,
        symptom=first_symptom(run, result),
        charts=charts.Charts(run, result),
        frame=charts,
        percentiles=tables.percentiles(result.faults),
        failures=tables.failures(run),
        hosts_by_versions=tables.hosts_by_versions(result),
        projections=[
            (gpus, project(run, result.goodput, max(1, gpus // per_replica), mttf(gpus))) for gpus in sizes
        ],
    )


def invocation_page(tests: Sequence[TestRecord], command: str, interrupted: bool) -> str:
    return _render(
        "invocation.html",
        tests=sorted(tests, key=lambda test: (test.outcome != "failed", test.name)),
        outcomes=Counter(test.outcome for test in tests),
        verdict=verdict_of(tests, interrupted),
        checks=CHECKS,
        matrix=tables.matrix(tests),
        command=command,
        interrupted=interrupted,
    )


def comparison_page(comparison: Comparison) -> str:
    return _render("comparison.html", comparison=comparison, scale=charts.Scale, causes=CAUSES)
