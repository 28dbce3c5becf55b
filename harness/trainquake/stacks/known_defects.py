"""Finds the defects of `known_defects.toml` that a failure matches."""

from __future__ import annotations

import functools
import re
import tomllib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import msgspec

from trainquake.history.timeline import Timeline
from trainquake.judge.facts import DefectResult
from trainquake.judge.finding import Finding
from trainquake.judge.result import Result


class Defect(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    #: Which of the manual's tables it is in.
    table: str
    symptom: str
    workaround: str
    code: str = ""
    check: str = ""
    seen: str = ""
    reproducer: str = ""
    pattern: str = ""
    when: list[str] = []


@functools.cache
def known_defects() -> dict[str, Defect]:
    return msgspec.convert(tomllib.loads(Path(__file__).with_suffix(".toml").read_text()), dict[str, Defect])


def in_run(run: Timeline, result: Result) -> list[DefectResult]:
    failed = {each.name: each for each in result.checks if each.verdict == "fail"}
    stacks = (line for hang in result.hangs for group in hang.groups for line in group.stack)
    crashes = (line for crash in result.deaths if not crash.aimed for line in (crash.cause, *crash.details))
    ending = "\n".join([*result.log_tail, *stacks, *crashes])

    def matches(defect: Defect) -> bool:
        found = failed.get(defect.check)
        text = "\n".join([found.summary, *found.evidence]) if found else ""
        # With no commit, no check can fail.
        text = text if defect.check and run.lineage.commits else ending
        return bool(re.search(defect.pattern, text)) and all(_FACTS[name](run, found) for name in defect.when)

    return _those(lambda defect: not defect.reproducer and matches(defect))


def in_finding(text: str) -> list[DefectResult]:
    """For `trainquake resume`. The text begins with the finding's cause."""
    return _those(lambda defect: bool(defect.reproducer and re.search(defect.pattern, text)))


def _those(matches: Callable[[Defect], bool]) -> list[DefectResult]:
    return [
        DefectResult(name, each.symptom, each.workaround, each.code)
        for name, each in known_defects().items()
        if each.pattern and matches(each)
    ]


def _is_titan(run: Timeline) -> bool:
    ids = (rank.joined.replica_id for rank in run.records.ranks)
    return run.plan.job.workload == "titan" or any(each.startswith("torchtitan") for each in ids)


def _last_fault_hit_the_lighthouse(run: Timeline, *kinds: str) -> bool:
    first = min((crash.t for crash in run.crashes if crash.aimed is None), default=0.0)
    injection = run.injection_before(first)
    return injection is not None and injection.component == "lighthouse" and injection.fault.kind in kinds


def _survivor_left_out(run: Timeline) -> bool:
    """Whether restarted replicas began again, while one that was further on was still alive."""
    return any(
        (rank.ended is None or rank.ended.t > commit.t)
        and not (rank.crashed and rank.crashed.t < commit.t)
        and any(
            each.committed and each.step > commit.step and each.started.t < commit.t for each in rank.rounds
        )
        for commit in run.lineage.commits[1:]
        if commit.fresh
        for rank in run.records.ranks
    )


def _split_donors(run: Timeline) -> bool:
    donors = defaultdict(set)
    for round_ in run.lineage.heals:
        donors[round_.rank.replica, round_.key].add(round_.started.peer)
    return run.sync != "ddp" and any(len(each) > 1 for each in donors.values())


def _steps_healed_to(run: Timeline) -> set[int]:
    """With 0 for the copy that `init_sync` makes."""
    rounds = (each for rank in run.records.ranks for each in (*rank.rounds[:1], *rank.behind))
    return {each.started.max_step for each in rounds if each.started.peer}


def _healed_just_before(run: Timeline, found: Finding | None) -> bool:
    step = found.figures.get("first_bad_step", 0) if found else 0
    return any(0 <= step - each <= 2 for each in _steps_healed_to(run))


def _streams(run: Timeline) -> bool:
    return any(rank.ready and rank.ready.fragments > 1 for rank in run.records.ranks)


_FACTS: dict[str, Callable[[Timeline, Finding | None], bool]] = {
    "titan": lambda run, _: _is_titan(run),
    "not-titan": lambda run, _: not _is_titan(run),
    "never-committed": lambda run, _: not run.lineage.commits,
    "lighthouse-restarted": lambda run, _: _last_fault_hit_the_lighthouse(
        run, "kill", "terminate", "segfault"
    ),
    "lighthouse-vanished": lambda run, _: _last_fault_hit_the_lighthouse(run, "host-loss"),
    "survivor-left-out": lambda run, _: _survivor_left_out(run),
    "restarted-ddp": lambda run, _: (
        run.sync == "ddp" and any(each.rank.joined.attempt for each in run.lineage.heals)
    ),
    "healed-just-before": _healed_just_before,
    "init-sync": lambda run, _: 0 in _steps_healed_to(run),
    "streaming": lambda run, _: _streams(run),
    "one-fragment": lambda run, _: not _streams(run),
    "split-donors": lambda run, _: _split_donors(run),
}
