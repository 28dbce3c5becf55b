"""The rows of a page's tables of state differences, heals and saves."""

from __future__ import annotations

import os
from collections import defaultdict
from typing import NamedTuple

from trainquake.history.heals import HealTimes, heal_times
from trainquake.history.timeline import Timeline
from trainquake.judge.result import Result
from trainquake.words import few

_MOST_DIFFERENCES, _MOST_HEALS = 30, 10
_COMPARED = {
    "peer-heal": "a healer with its donor",
    "replica-agreement": "replica with replica",
    "resume-parity": "a resume with its save, and with the twin",
}


class DifferenceRow(NamedTuple):
    step: int
    compared: str
    what: str


class SaveRow(NamedTuple):
    step: int
    at: float
    seconds: float
    ranks: str
    files: str
    #: When a rank first resumed from it.
    resumed: float | None


def differences(result: Result) -> list[DifferenceRow]:
    rows = (
        DifferenceRow(anomaly.step, _COMPARED[check.name], sentence)
        for check in result.checks
        if check.name in _COMPARED
        # A failure's evidence begins with a sentence for each anomaly.
        for anomaly, sentence in zip(check.anomalies, check.evidence, strict=False)
    )
    return sorted(dict.fromkeys(rows), key=lambda row: row.step)[:_MOST_DIFFERENCES]


def heals(run: Timeline) -> list[HealTimes]:
    times = (heal_times(run, each) for each in run.lineage.heals)
    slowest = sorted((each for each in times if each.total), key=lambda each: -each.total)[:_MOST_HEALS]
    return sorted(slowest, key=lambda each: each.healer.started.t)


def saves(run: Timeline) -> list[SaveRow]:
    by_step = defaultdict(list)
    for rank in run.records.ranks:
        for save in rank.saves:
            by_step[save.step, rank.start or rank.joined.attempt].append((rank, save))
    resumes = [rank.resumed for rank in run.records.ranks if rank.resumed]
    rows = []
    for (step, _), group in by_step.items():
        began, ended = min(each.t - each.seconds for _, each in group), max(each.t for _, each in group)
        names = (os.path.basename(each.path) or each.file or "to memory" for _, each in group)
        resumed = min((each.t for each in resumes if each.step == step and each.t > began), default=None)
        ranks = few(dict.fromkeys(rank.label for rank, _ in group))
        rows.append(SaveRow(step, began, ended - began, ranks, few(dict.fromkeys(names)), resumed))
    return sorted(rows, key=lambda row: row.at)
