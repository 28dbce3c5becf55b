"""The figures of a page that are neither in a result nor on the time axis."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy

from trainquake.history.timeline import Timeline
from trainquake.judge.faults.blast_radius import describe_crashes
from trainquake.judge.result import FaultResult, Result
from trainquake.report.invocation import TestRecord

_WORST_FIRST = ("fail", "inconclusive", "expected", "pass", "skipped")
_MOST_CRASHES = 40


class Percentiles(NamedTuple):
    kind: str
    landed: int
    unrecovered: int
    #: The median, the 90th and the 99th percentile, and the slowest.
    seconds: list[float]


class Failure(NamedTuple):
    title: str
    bystander: bool
    log: str
    details: list[str]
    log_lines: list[str]


def percentiles(faults: Iterable[FaultResult]) -> list[Percentiles]:
    by_kind = defaultdict(list)
    for fault in faults:
        if fault.recovery:
            by_kind[fault.kind].append(fault.recovery)
    found = []
    for kind, recoveries in sorted(by_kind.items()):
        times = [each.seconds for each in recoveries if each.seconds is not None]
        marks = numpy.percentile(times, (50, 90, 99, 100)).tolist() if times else []
        found.append(
            Percentiles(kind, len(recoveries), sum(each.status == "never" for each in recoveries), marks)
        )
    return found


def failures(run: Timeline) -> list[Failure]:
    """Bystanders first, since a victim's crash is no news."""
    found = []
    for crash in sorted(run.crashes, key=lambda crash: crash.aimed is not None)[:_MOST_CRASHES]:
        exits = run.records.attempt(crash.component, crash.attempt).exits
        tail = next((end.tail for end in exits if end.tail and not end.requested), [])
        details = [] if crash.details == tail else [line[:500] for line in crash.details[-150:]]
        found.append(Failure(describe_crashes(run, [crash]), crash.aimed is None, crash.log, details, tail))
    return found


def hosts_by_versions(result: Result) -> dict[str, list[str]]:
    found = defaultdict(list)
    for host in result.hosts:
        gpus = [f"{count} × {name}" for name, count in Counter(host.gpus).items()]
        found[
            ", ".join([*gpus, *(f"{name} {version}" for name, version in sorted(host.versions.items()))])
        ].append(host.name)
    return found


def matrix(tests: Sequence[TestRecord]) -> dict[str, dict[str, tuple[str, Counter[str]]]]:
    """For each kind of fault and each check: the worst verdict among the runs that had that kind, and all
    of them.
    """
    cells: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for test in tests:
        for run in test.runs:
            for kind in {fault.kind for fault in run.result.faults} or {"no fault"}:
                for check in run.result.checks:
                    wanted = check.verdict in ("fail", "inconclusive") and (
                        check.name in run.declared or test.outcome == "xfailed"
                    )
                    cells[kind][check.name]["expected" if wanted else check.verdict] += 1
    return {
        kind: {name: (min(counts, key=_WORST_FIRST.index), counts) for name, counts in row.items()}
        for kind, row in sorted(cells.items())
    }
