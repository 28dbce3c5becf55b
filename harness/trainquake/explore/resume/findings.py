"""Turns each try's checks into findings, and groups them by cause."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import tomlkit

from trainquake.explore.reproducers import comment_on_secrets, keys_from_the_profile
from trainquake.explore.resume.runner import Runner
from trainquake.explore.resume.survey import describe, is_of_a_save
from trainquake.explore.resume.tries import Try
from trainquake.history.checkpoints import name_pattern, saves_of
from trainquake.history.events import FileOperation
from trainquake.history.folders import file_name
from trainquake.history.store import write_file
from trainquake.judge.anomaly import Anomaly
from trainquake.judge.progress.lost_work import CANNOT_START
from trainquake.judge.result import causes_first
from trainquake.judge.wording import cause_of
from trainquake.report import html
from trainquake.report.resume import ResumeFinding
from trainquake.runs.run import Run
from trainquake.scenario.secret_references import names_in
from trainquake.stacks import known_defects
from trainquake.stacks.pytorch.preemption import HANGS, MIXED_STEPS

_ATOMIC = (
    "write each checkpoint, and any copy of it or pointer to it, under a temporary name; rename it once"
    " every rank has finished; only then delete older ones; and resume only from final names"
)
_MARKER_LAST = (
    "upload a checkpoint's marker, or any pointer to it, only when all of its objects are there; only then"
    " delete older ones; and resume only from a marked one"
)
_AGREE = (
    "let the handler only set a flag; all-reduce that flag at one point of each step, and have all ranks save"
    " and leave together"
)
_CHECK_FIRST = "test whether any steps are left before the first one, and with >= in place of =="
#: By the kind of fault if it is one of `ONLY_IF_STRICT`, and otherwise by the cause.
_ADVICE = {
    "power-loss": "fsync each file before its rename, and then each folder above it, up to {run_dir}",
    "corrupt-checkpoint": "keep a checksum with each checkpoint, and fall back on an older one that matches",
    HANGS: _AGREE,
    MIXED_STEPS: _AGREE,
    "hangs when finished": _CHECK_FIRST,
    "trains on when finished": _CHECK_FIRST,
    "data position on another number of ranks": "save the position as a count of samples over all ranks",
    "carried on after a failed save": "let the error end the job, or try that save again",
}


class TryAnomaly(NamedTuple):
    """Something that one try has shown."""

    is_failure: bool
    check: str
    cause: str
    summary: str
    evidence: list[str]
    anomaly: Anomaly


def anomalies_of(run: Run, is_broken: bool) -> Iterator[TryAnomaly]:
    """`is_broken` says that the try has spoilt a checkpoint."""
    failed = causes_first([check for check in run.checks.values() if check.verdict == "fail"])
    # The other checks' failures are the effects of the first, but for a wrong place in the data.
    data = [
        check
        for check in failed[1:]
        if check.name == "data-accounting"
        and failed[0].name == "resume-parity"
        and check.cause != failed[0].cause
    ]
    for check in failed[:1] + data:
        anomaly = check.anomalies[0]
        cause = f"crash in {anomaly.line}" if anomaly.kind == "crash" and anomaly.line else check.cause
        summary = check.summary if "restored" in check.figures else check.evidence[0]
        evidence = [] if check.name == "data-accounting" else check.evidence[1:41]
        yield TryAnomaly(True, check.name, cause, summary, evidence, anomaly)
    for check in () if failed else run.checks.values():
        for anomaly, sentence in zip(check.warnings, check.figures.get("warnings", ()), strict=True):
            # What a spoilt first checkpoint lacks would look as if the job never saved it.
            if not is_broken or anomaly.cause == "absent here":
                yield TryAnomaly(False, check.name, cause_of(anomaly), sentence, [], anomaly)


class Findings:
    def __init__(self, runner: Runner, folder: Path, strict: bool) -> None:
        self._runner, self._folder, self._strict = runner, folder, strict
        self._found: dict[tuple[str, str], ResumeFinding] = {}
        self._of_any_crash: set[str] = set()
        #: The ways in which each cause has shown.
        self._seen: set[tuple[tuple[str, str], str]] = set()

    def __iter__(self) -> Iterator[ResumeFinding]:
        return iter(sorted(self._found.values(), key=lambda each: each.severity != "fail"))

    def add(self, attempt: Try, run: Run, shown: TryAnomaly) -> tuple[ResumeFinding, bool]:
        """Also returns whether it is new. A cause that any kill shows is not put down to the storage."""
        if shown.is_failure and not any(each.needs_file_operations for each in attempt.faults):
            self._of_any_crash.add(shown.cause)
        weak = "" if shown.cause in self._of_any_crash or not shown.is_failure else attempt.weak_kind
        # Whatever comes of a damaged checkpoint, or of a missing fsync, has that one cause.
        key = ("", weak) if weak else (shown.cause, "")
        operation = _operation_of(attempt, run) if attempt.faults else None
        in_a_save = any(each.phase == "saving" for each in attempt.faults) and shown.is_failure
        if found := self._found.get(key):
            found.tries.append(attempt.name)
            if shown.check == "lost-work" and (key, gist := _gist(shown.anomaly)) not in self._seen:
                self._seen.add((key, gist))
                where = f"{describe(operation)}, at {operation.line}: " if operation and in_a_save else ""
                found.evidence.append((f"{attempt.name}: " if weak else where) + shown.summary)
            return found, False
        self._seen.add((key, _gist(shown.anomaly)))
        cause = {
            "power-loss": "does not survive a power loss",
            "corrupt-checkpoint": "does not survive a damaged checkpoint",
        }.get(weak, shown.cause)
        found = self._found[key] = ResumeFinding(
            severity="fail" if shown.is_failure and (self._strict or not weak) else "warning",
            check=shown.check,
            cause=cause,
            summary=shown.summary,
            fault=attempt.name,
            operation=describe(operation) if operation else "",
            line=operation.line if operation else "",
            evidence=[each.proof for each in run.faults if each.kind == weak] + shown.evidence,
            advice=_ADVICE.get(weak or shown.cause) or _other_advice(run, shown, operation, in_a_save),
            tries=[attempt.name],
            repeat=self._command_that_runs(self._write_scenario(attempt, run, cause)),
            secrets=names_in(run.timeline.plan.job.given()),
            report=str(run.folder.relative_to(self._folder) / html.FILE),
        )
        found.known_defects = known_defects.in_finding(run.timeline, shown.anomaly)
        return found, True

    def _command_that_runs(self, scenario: Path) -> str:
        profile = self._runner.profile
        if profile._file:
            return shlex.join(["trainquake", "run", str(scenario), "--cluster", str(profile._file)])
        return shlex.join(["trainquake", "run", str(scenario)])

    def _write_scenario(self, attempt: Try, run: Run, cause: str) -> Path:
        path = self._folder / "findings" / f"{len(self._found) + 1}-{file_name(cause)[:60]}.toml"
        path.parent.mkdir(exist_ok=True)
        data, stored = self._runner.scenario(attempt).given(), run.timeline.plan
        # The stored plan has references in place of secrets, and the limits of a run without a fault.
        data["job"] |= stored.job.model_dump(include={"command", "steps", "duration"}, exclude_none=True)
        data["job"] |= stored.job.model_dump(include={"restart_args", "env"} & data["job"].keys())
        data["job"].setdefault("timeouts", stored.job.timeouts.model_dump(include={"start", "run"}))
        data["job"] |= keys_from_the_profile(stored)
        write_file(path, comment_on_secrets(data) + tomlkit.dumps(data))
        return path


def _other_advice(run: Run, shown: TryAnomaly, operation: FileOperation | None, in_a_save: bool) -> str:
    """A save that was cut short is blamed only if there was one."""
    if (
        operation
        and shown.is_failure
        and (in_a_save or (operation.background and shown.cause == CANNOT_START))
    ):
        return _MARKER_LAST if operation.request else _ATOMIC
    if shown.cause == CANNOT_START and run.timeline.plan.job.restart_args:
        return "check that the job takes its --restart-args, and then how it loads"
    return ""


def _gist(anomaly: Anomaly) -> str:
    """The job's own error, if it had one, without its numbers."""
    return anomaly.kind + re.sub(r"\d+", "", anomaly.facts.get("error", ""))


def _operation_of(attempt: Try, run: Run) -> FileOperation | None:
    """The one that the first fault met; or else the last write before that of what the job resumed from."""
    records, fault = run.timeline.records, attempt.faults[0]
    fired = min((each.fired.t for each in records.injections.values()), default=0.0)
    earlier = [each for each in records.file_operations if each.t <= fired and is_of_a_save(each)]
    if fault.phase == "saving":
        rank = fault.aim.rank or 0
        return next(
            (
                each
                for each in reversed(earlier)
                if (each.global_rank, each.number) == (rank, fault.file_operation)
            ),
            None,
        )
    damaged = [each.path for each in records.file_operations if each.kind == "corrupt"]
    names = set(map(name_pattern, damaged)) or {each.name for each in saves_of(records)}
    writes = [each for each in reversed(earlier) if each.kind in ("write", "rename") or each.request]
    return next(
        (each for each in writes if name_pattern(each.to or each.path) in names),
        writes[0] if writes else None,
    )
