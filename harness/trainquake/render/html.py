"""Self-contained pages, for a run and for a pytest invocation. They need no script and no network."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence

import jinja2
from markupsafe import Markup

from trainquake import words
from trainquake.checks import CHECKS
from trainquake.checks.result import Result
from trainquake.history.recoveries import PHASES
from trainquake.history.timeline import Timeline
from trainquake.render import charts
from trainquake.render.invocation import TestRecord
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
    templates.filters |= {"seconds": words.seconds, "counted": words.counted}
    return templates


def run_page(run: Timeline, result: Result) -> str:
    return (
        _templates()
        .get_template("run.html")
        .render(run=run, plan=run.plan, result=result, charts=charts.Charts(run), frame=charts, phases=PHASES)
    )


def invocation_page(tests: Sequence[TestRecord], command: str, interrupted: bool) -> str:
    outcomes = Counter(test.outcome for test in tests)
    verdict = (
        "fail" if outcomes["failed"] else "pass" if outcomes["passed"] and not interrupted else "inconclusive"
    )
    ordered = sorted(tests, key=lambda test: (test.outcome != "failed", test.name))
    return (
        _templates()
        .get_template("invocation.html")
        .render(
            tests=ordered,
            outcomes=outcomes,
            verdict=verdict,
            checks=CHECKS,
            command=command,
            interrupted=interrupted,
        )
    )
