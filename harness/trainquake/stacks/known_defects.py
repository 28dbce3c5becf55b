"""Finds the defects of `known_defects.toml` that a failure matches."""

from __future__ import annotations

import functools
import re
import tomllib
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from trainquake.history.resumes import resumes
from trainquake.history.timeline import Timeline
from trainquake.judge.anomaly import Anomaly
from trainquake.judge.data.repeats import tallies_of
from trainquake.judge.facts import DefectResult
from trainquake.judge.result import Result

#: Each with what shows it in the line of a file operation.
_LIBRARIES = {
    "transformers": r"transformers/",
    "lightning": r"cloud_io\.py|lightning",
    "accelerate": r"accelerate/",
}


class Defect(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    #: Which of the manual's tables it is in.
    table: str
    symptom: str
    workaround: str
    code: str = ""
    check: str = ""
    seen: str = ""
    reproducer: str = ""
    #: The address of a report. Empty if a search has found none.
    upstream: str | None = None
    anomalies: list[str] = []
    state: str = ""
    error: str = ""
    library: str = ""
    when: list[str] = []


@functools.cache
def known_defects() -> dict[str, Defect]:
    return msgspec.convert(tomllib.loads(Path(__file__).with_suffix(".toml").read_text()), dict[str, Defect])


def in_run(run: Timeline, result: Result) -> list[DefectResult]:
    if "known_defects" in run.stored_result:
        return msgspec.convert(run.stored_result["known_defects"], list[DefectResult])
    stacks = (line for hang in result.hangs for group in hang.groups for line in group.stack)
    last_words = [*result.log_tail, *stacks]
    anomalies = {check.name: check.anomalies for check in result.checks}
    # With no commit, no check can fail.
    return _those(
        lambda defect: _shows(
            run,
            defect,
            anomalies.get(defect.check, ()) if defect.check and run.lineage.commits else None,
            last_words,
        )
    )


def in_finding(run: Timeline, anomaly: Anomaly) -> list[DefectResult]:
    """For `trainquake resume`, which reports each cause by itself."""
    return _those(lambda defect: bool(defect.reproducer) and _shows(run, defect, [anomaly], []))


def _shows(run: Timeline, defect: Defect, anomalies: Sequence[Anomaly] | None, last_words: list[str]) -> bool:
    crashes = [line for crash in run.crashes if crash.aimed is None for line in (crash.cause, *crash.details)]
    if defect.error and not re.search(defect.error, "\n".join([*last_words, *crashes])):
        return False
    if defect.library and _library_that_saves(run) != defect.library:
        return False
    if anomalies is None:
        return bool(defect.error) and all(_FACTS[name](run, Anomaly("")) for name in defect.when)
    return any(
        anomaly.kind in defect.anomalies
        and defect.state in ("", anomaly.part_kind)
        and all(_FACTS[name](run, anomaly) for name in defect.when)
        for anomaly in anomalies
    )


def _those(matches: Callable[[Defect], bool]) -> list[DefectResult]:
    return [
        DefectResult(name, defect.symptom, defect.workaround, defect.code)
        for name, defect in known_defects().items()
        if (defect.anomalies or defect.error) and matches(defect)
    ]


def _library_that_saves(run: Timeline) -> str:
    """By the lines that make its file operations. Trainer is built on Accelerate, so it comes first."""
    lines = " ".join({operation.line for operation in run.records.file_operations})
    return next((name for name in _LIBRARIES if re.search(_LIBRARIES[name], lines)), "")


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


def _healed_just_before(run: Timeline, anomaly: Anomaly) -> bool:
    return any(0 <= anomaly.step - step <= 2 for step in _steps_healed_to(run))


def _resumed_an_unfinished_save(run: Timeline) -> bool:
    return any(
        injection.landed and injection.fault.phase == "saving"
        for injection in run.records.injections.values()
    )


def _loses_no_variable(run: Timeline) -> bool:
    """Or else the job's own code is at fault."""
    repair = run.references.repair
    return repair is None or all(name.endswith("(random state)") for name in repair.restored)


def _resumed_in_mid_epoch(run: Timeline) -> bool:
    starts = {step for tally in tallies_of(run, run.references.twin) for step in tally.epochs}
    return any(resume.event.step + 1 not in starts for resume in resumes(run))


def _streams(run: Timeline) -> bool:
    return any(rank.ready and rank.ready.fragments > 1 for rank in run.records.ranks)


_FACTS: dict[str, Callable[[Timeline, Anomaly], bool]] = {
    "first-step": lambda _, anomaly: anomaly.step == 1,
    "not-sent": lambda _, anomaly: anomaly.cause == "absent",
    "lacks-it-here": lambda _, anomaly: anomaly.cause == "absent here",
    "lacks-it-or-cannot-start": lambda _, anomaly: anomaly.kind != "noise" or anomaly.cause == "absent here",
    "starts-its-data-over": lambda _, anomaly: 0 < anomaly.facts.get("went_back_to", 0) <= 3,
    "unfinished-save": lambda run, _: _resumed_an_unfinished_save(run),
    "mid-epoch": lambda run, _: _resumed_in_mid_epoch(run),
    "loses-no-variable": lambda run, _: _loses_no_variable(run),
    "titan": lambda run, _: _is_titan(run),
    # A history does not have TorchTitan's count.
    "keeps-its-own-count": lambda run, _: "titan-healed-step" in run.plan.job.options.get("without", ()),
    "not-titan": lambda run, _: not _is_titan(run),
    "several-ranks": lambda run, _: any(rank.joined.ranks > 1 for rank in run.records.ranks),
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
