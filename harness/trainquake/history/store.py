"""Writes and reads the files of a run folder."""

from __future__ import annotations

import base64
import contextlib
import functools
import io
import itertools
import json
import operator
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import msgspec

from trainquake.errors import BadInput
from trainquake.history import migration
from trainquake.history.events import (
    FORMAT,
    HISTORY_FORMAT,
    AnyEvent,
    Event,
    Gap,
    RunEnded,
    RunStarted,
)
from trainquake.history.references import References
from trainquake.scenario.migration import migrated_plan
from trainquake.scenario.plan import Plan

PLAN = "plan.json"
HISTORY = "history.jsonl"
BASELINE = "baseline.json"
RESULT = "result.json"
REPLAY = "replay.json"
REFERENCES = "references.json"
BUDGETS = "budgets.json"
PLUGIN_CHECKS = "plugin-checks.json"
TEST_FAILURE = "test-failure.json"
LOGS = "logs"
WEIGHTS = "weights"
#: The job's own files: what `{run_dir}` stands for, and its private copies of older files.
JOB, PRIVATE = "job", "private"
#: Of the history, in bytes. The events of a larger one leave the CPU's cache before they are used.
_CHUNK = 1 << 14


class Curve(msgspec.Struct):
    """A fault-free run's loss at each step."""

    seed: int | None
    loss: dict[int, float]
    held_out: dict[int, float] = {}
    inferred: bool = False
    #: At each step, the loss of each contributor.
    by_replica: dict[int, dict[int, float]] = {}
    held_out_by_replica: dict[int, dict[int, float]] = {}


class Baseline(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    #: The first is the one to follow. The others, from other seeds, give the spread.
    curves: list[Curve] = []
    source: str = ""
    #: Why there are no curves.
    problem: str = ""
    #: None was made, since relations had proved the run and `expect.run_baseline` is "if-needed".
    not_needed: bool = False
    #: Only in runs of format 3 or earlier: none was made, since another check had failed.
    left_out: bool = False


class Replay(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    #: For each step that was compared: the part that differs most, and by what share of its norm.
    gaps: dict[int, tuple[str, float]] = {}
    #: The steps at which all weights were compared, and not only their sketches.
    anchors: list[int] = []
    #: Why it stopped short.
    problem: str = ""
    #: Why there could be no replay.
    unfit: str = ""


Verdict = Literal["pass", "fail", "inconclusive", "skipped"]


class PluginVerdict(msgspec.Struct):
    verdict: Verdict
    summary: str
    evidence: list[str] = []


class PluginVerdicts(msgspec.Struct, kw_only=True):
    """What the users' own checks said. It is stored, since opening a run never executes their code."""

    format: int = FORMAT
    checks: dict[str, PluginVerdict] = {}
    #: Why there are none.
    problem: str = ""


class TestFailure(msgspec.Struct, kw_only=True):
    """The test that made the run has failed, for a reason that no check knows of."""

    format: int = FORMAT
    message: str = ""
    problem: str = ""


_Stored = TypeVar("_Stored", Baseline, Replay, References, PluginVerdicts, TestFailure)


def weights_path(folder: Path, replica: int, group_id: int, step: int) -> Path:
    return folder / WEIGHTS / f"step-{step}.quorum-{group_id}.replica-{replica}.f32"


def write_weights(folder: Path, replica: int, group_id: int, step: int, encoded: str) -> None:
    (folder / WEIGHTS).mkdir(exist_ok=True)
    with naming(path := weights_path(folder, replica, group_id, step)):
        path.write_bytes(base64.b64decode(encoded))


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """A failed write, as on a full disk, does not say by itself which file it was."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


class HistoryWriter:
    def __init__(self, folder: Path) -> None:
        self.count = 0
        self._path = folder / HISTORY
        self._file = self._path.open("xb")
        self._encode = msgspec.json.Encoder().encode

    def append(self, event: Event) -> None:
        with naming(self._path):
            self._file.write(self._encode(event) + b"\n")
        self.count += 1

    def flush(self) -> None:
        with naming(self._path):
            self._file.flush()

    def close(self) -> None:
        with naming(self._path):
            self._file.close()


def read_history(folder: Path) -> Iterator[Event]:
    """The events as stored, with a `Gap` wherever some are damaged or missing."""
    return itertools.chain.from_iterable(_batches(folder / HISTORY))


def _batches(path: Path) -> Iterator[Iterable[Event]]:
    if not path.is_file():
        return
    decode, count = msgspec.json.Decoder(AnyEvent).decode, 0
    # It refuses the two events that need a closer look, as it does a damaged line.
    ordinary = functools.reduce(
        operator.or_, (k for k in get_args(AnyEvent) if k not in (RunStarted, RunEnded))
    )
    decode_ordinary = msgspec.json.Decoder(ordinary).decode_lines
    with path.open("rb", buffering=1 << 16) as file:
        if _needs_a_migration(file.readline()):
            file.seek(0)
            yield _line_by_line(migration.from_format_2, file, 0, path)
            return
        file.seek(0)
        while chunk := file.read(_CHUNK) + file.readline():
            try:
                events: list[Event] = decode_ordinary(chunk)
            except ValueError:
                events = []
            if chunk.endswith(b"\n") and len(events) == _newlines(chunk):
                yield events
                count += len(events)
            else:
                lines = io.BytesIO(chunk).readlines()
                yield list(_line_by_line(decode, lines, count, path))
                count += len(lines)


def _needs_a_migration(first_line: bytes) -> bool:
    try:
        return msgspec.json.decode(first_line, type=RunStarted).format < 3
    except ValueError:
        return False


def _newlines(chunk: bytes) -> int:
    # Ten times as fast as `count`, which does not use memchr.
    return len(chunk) - len(chunk.replace(b"\n", b""))


def _line_by_line(
    decode: Callable[[bytes], Event], lines: Iterable[bytes], first: int, path: Path
) -> Iterator[Event]:
    for number, line in enumerate(lines, first):
        try:
            event = decode(line)
        except ValueError:
            # A last line that is only cut short leaves all before it true.
            reason = f"line {number + 1} of {HISTORY} is damaged or cut short"
            yield Gap(t=0, reason=reason, damage=line.endswith(b"\n"))
            continue
        if isinstance(event, RunStarted):
            _require_known_format(event.format, path, HISTORY_FORMAT)
        elif isinstance(event, RunEnded) and event.events != number:
            reason = f"{HISTORY} has {number:,} events, but {event.events:,} were written"
            yield Gap(t=0, reason=reason, damage=True)
        yield event


def write_file(path: Path, text: str) -> None:
    """Readers see the old file or the new, never half of one."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    with naming(path):
        partial.write_text(text, encoding="utf-8", errors="replace")
    partial.replace(path)


def write_json(path: Path, value: object, indent: int | None = 1) -> None:
    write_file(path, json.dumps(msgspec.to_builtins(value), indent=indent) + "\n")


def read_plan(folder: Path) -> Plan:
    if not (folder / PLAN).is_file():
        problem = f"has no {PLAN}, so it is not a run folder" if folder.is_dir() else "no such folder"
        if folder.is_file():
            problem = "is a file; give its run's folder"
        elif inner := min(folder.glob(f"*/{PLAN}"), default=None):
            problem += f"; it holds some, such as {inner.parent}"
        raise BadInput(problem, str(folder))
    data = _read_json(folder / PLAN)
    try:
        return Plan(**migrated_plan(data))
    except BadInput as error:
        raise error.inside(folder / PLAN) from None


def read_budgets(folder: Path) -> dict[str, Any]:
    """The keys of `expect` that a test's assertions have replaced."""
    return dict(_read_json(folder / BUDGETS).get("expect", {})) if (folder / BUDGETS).is_file() else {}


def read_result(folder: Path) -> dict[str, Any]:
    """Empty if there is none to be read."""
    try:
        return _read_json(folder / RESULT)
    except BadInput:
        return {}


def read_baseline(folder: Path) -> Baseline | None:
    return read_optional(folder / BASELINE, Baseline)


def read_optional(path: Path, kind: type[_Stored]) -> _Stored | None:
    if not path.is_file():
        return None
    try:
        return msgspec.convert(_read_json(path), kind, str_keys=True)
    except ValueError as error:
        return kind(problem=f"{path.name} cannot be read: {error}")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot be read: {error}", str(path)) from None
    _require_known_format(data.get("format") if isinstance(data, dict) else None, path)
    return dict(data)


def _require_known_format(found: object, path: Path, newest: int = FORMAT) -> None:
    if found not in range(1, newest + 1):
        fix = "; upgrade trainquake" if isinstance(found, int) and found > newest else ""
        raise BadInput(f"has format {found}, and this release reads format {newest}{fix}", str(path))
