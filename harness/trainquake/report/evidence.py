"""The rows of a page's tables of state differences, heals and saves."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from trainquake.history.heals import HealTimes, heal_times
from trainquake.history.timeline import Timeline
from trainquake.judge.result import Result
from trainquake.judge.state.shared_parts import compare_parts
from trainquake.judge.state.transfers import NOT_LOADED, transfer_of
from trainquake.judge.states import few

_MOST_DIFFERENCES, _MOST_HEALS = 30, 10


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


def differences(run: Timeline, result: Result) -> list[DifferenceRow]:
    rows = dict.fromkeys(_differences(run, result))
    return sorted(rows, key=lambda row: row.step)[:_MOST_DIFFERENCES]


def _differences(run: Timeline, result: Result) -> Iterator[DifferenceRow]:
    failed = {each.name: each for each in result.checks if each.verdict == "fail"}
    for round_ in run.lineage.heals[:_MOST_DIFFERENCES] if "peer-heal" in failed else ():
        transfer = transfer_of(run, round_)
        for each in transfer.differences if transfer else ():
            # A replica may keep its own random state and statistics.
            if each.cause == NOT_LOADED or each.kind in (
                "parameters",
                "optimizer",
                "learning rate",
                "scheduler",
            ):
                compared = f"{round_.rank.label} with its donor"
                yield DifferenceRow(round_.started.max_step, compared, f"{each.what}: {each.cause}")
    agreement, resume = failed.get("replica-agreement"), failed.get("resume-parity")
    splits = compare_parts(run).splits if agreement and not run.plan.job.terms.is_one_group else []
    yield from (DifferenceRow(each.step, "replica with replica", each.text) for each in splits)
    if agreement and not splits:
        yield DifferenceRow(agreement.figures.get("first_bad_step", 0), "rank with rank", agreement.summary)
    if resume:
        for text in [each for each in resume.evidence if " resumed from " in each] or [resume.summary]:
            yield DifferenceRow(resume.figures.get("first_bad_step", 0), "a resume with its save", text)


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
