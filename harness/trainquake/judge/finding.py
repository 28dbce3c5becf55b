"""What a check returns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from trainquake.history.store import Verdict
from trainquake.history.timeline import Timeline
from trainquake.judge import wording
from trainquake.judge.anomaly import Anomaly

_MOST_EVIDENCE, _MOST_ANOMALIES = 200, 50


class Finding(msgspec.Struct, kw_only=True):
    name: str = ""
    verdict: Verdict
    summary: str
    evidence: list[str] = []
    #: What the check measured, for programs to read.
    figures: dict[str, Any] = {}
    #: For a failure, a few words that are the same wherever it fails in the same way.
    cause: str = ""
    #: For a user's own check, the file that declares it.
    plugin: str = ""
    #: What made it fail, the first cause first, and what it only warns of.
    anomalies: list[Anomaly] = []
    warnings: list[Anomaly] = []
    #: For a pass: how it has compared the job's "updates" or its "data", and what it has had to leave out.
    compared: dict[str, str] = {}
    not_checked: list[str] = []

    def warning_of(self, run: Timeline, warnings: Sequence[Anomaly]) -> Finding:
        """The same finding, with those warnings."""
        sentences = {wording.say(run, warning): warning for warning in warnings}
        self.warnings, self.figures["warnings"] = list(sentences.values()), list(sentences)
        return self


def finding(
    verdict: Verdict, summary: str, evidence: Iterable[str] = (), *, cause: str = "", **figures: Any
) -> Finding:
    lines = list(evidence)
    if len(lines) > _MOST_EVIDENCE:
        lines[_MOST_EVIDENCE:] = [f"... and {len(lines) - _MOST_EVIDENCE:,} more lines"]
    return Finding(verdict=verdict, summary=summary, evidence=lines, figures=figures, cause=cause)


def failure(
    run: Timeline,
    anomalies: Sequence[Anomaly],
    evidence: Iterable[str] = (),
    *,
    sentences: Mapping[str, str] = wording.SENTENCES,
    **figures: Any,
) -> Finding:
    """A stack that has kinds of anomaly of its own gives their `sentences`."""
    said: dict[str, Anomaly] = {}
    for anomaly in anomalies:
        said.setdefault(wording.say(run, anomaly, sentences), anomaly)
    first, lines = anomalies[0], list(said)
    if first.step:
        figures.setdefault("first_bad_step", first.step)
    found = finding(
        "fail",
        first_of(lines),
        [*lines, *(line for line in evidence if line not in said)],
        cause=wording.cause_of(first),
        **figures,
    )
    found.anomalies = list(said.values())[:_MOST_ANOMALIES]
    return found


def first_of(problems: list[str]) -> str:
    return problems[0] + (f" (and {len(problems) - 1:,} more)" if len(problems) > 1 else "")
