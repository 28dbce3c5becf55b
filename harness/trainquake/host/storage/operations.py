"""A job's operations on files and on its bucket, numbered together within each save and each load."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from trainquake.host.protocol.terms import LOADING, SAVING
from trainquake.host.system.linux import Process
from trainquake.host.system.source_lines import user_line

#: Files that a job writes beside its checkpoints, and does not resume from.
LOGS = re.compile(r"\.(log|csv|jsonl)$|tfevents")


class Request(NamedTuple):
    """As `ask` in `requests.h` writes it, or as the bucket's gateway has seen it."""

    kind: str
    #: In a note, the file's inode.
    size: int
    #: A write may be cut only at a multiple of this.
    unit: int
    #: Whether that process has made an operation that it could not report.
    has_missed: int
    #: The rank's process. 0 if the probe has not told.
    pid: int
    background: int
    rank: int
    global_rank: int
    step: int
    background_step: int
    replica: int
    attempt: int
    path: str
    #: A rename's new path, or the path that a link is made from.
    other_path: str
    stack: list[str]
    #: For a bucket, what S3 calls it.
    name: str = ""
    #: For a bucket, the step of the latest save that the rank has made on the trainer's thread.
    last_save: int = -1


def parse(message: bytes) -> Request:
    head, start, path, other_path, *frames = message.split(b"\0")
    kind, *numbers = head.split()
    stack = [frame.decode("unicode_escape") for frame in frames]
    counts = map(int, (*numbers, *start.split(b"/")))
    return Request._make((kind.decode(), *counts, os.fsdecode(path), os.fsdecode(other_path), stack, "", -1))


@dataclass(eq=False)
class OperationSequence:
    """One rank's file operations in one save, or in the load at its start."""

    #: The steps that the job had committed. -1 before this start's first.
    step: int
    count: int = 0
    #: The kind and path of the last.
    last: tuple[str, str] = ("", "")
    #: The names that it has created, with N for each number.
    created: set[str] = field(default_factory=set)


@dataclass
class Operation:
    kind: str
    path: str
    #: A rename's new path.
    to: str
    #: Of a write, the bytes that it is allowed now.
    size: int
    process: Process
    #: The rank's own process, which may have started this one.
    owner: Process
    replica: int
    attempt: int
    rank: int
    global_rank: int
    #: Whether it comes from another thread than the trainer's.
    background: bool
    line: str
    sequence: OperationSequence
    #: Its place in the sequence, from 1. 0 for a log's, and for one that only continues the last.
    number: int = 0
    #: For a bucket, the name of the request, such as PutObject.
    request: str = ""

    @property
    def phase(self) -> str:
        """Empty for a log, and for what a job writes before it has trained."""
        if self.kind in ("open", "read"):
            return LOADING
        return SAVING if self.sequence.step >= 0 and not LOGS.search(os.path.basename(self.path)) else ""


class Numbering:
    def __init__(self) -> None:
        self._sequences: dict[tuple[Process, int, bool], OperationSequence] = {}
        #: By attempt and rank: its process, and its latest step.
        self._ranks: dict[tuple[int, int], tuple[Process, int]] = {}
        self._background: dict[Process, OperationSequence] = {}
        #: For each file being written: its bytes so far, and where its next numbered write begins.
        self._files: dict[str, tuple[int, list[int]]] = {}

    @property
    def owners(self) -> set[Process]:
        return {owner for owner, _, _ in self._sequences}

    def saved(self, attempt: int, rank: int, process: Process, step: int) -> None:
        """A rank has begun a save, which a process of its own may carry out."""
        self._ranks[attempt, rank] = process, step

    def previous_count(self, operation: Operation) -> int:
        """How many operations that rank's last save had, or 0."""
        own = (each for (owner, _, _), each in self._sequences.items() if owner == operation.owner)
        earlier = [each.count for each in own if 0 <= each.step < operation.sequence.step]
        return earlier[-1] if earlier else 0

    def read(self, request: Request, process: Process) -> Operation:
        kind, path, attempt, step = request.kind, request.path, request.attempt, request.step
        background, background_step = bool(request.background), request.background_step
        rank, global_rank = max(request.rank, 0), max(request.global_rank, 0)
        owner = Process.of(request.pid) if request.pid else process
        if request.pid:
            self._ranks[attempt, rank] = owner, step
        elif (known := self._ranks.get((attempt, rank))) and known[0].state():
            # A program that the rank has started, such as cp.
            owner, step = known
        if background and background_step >= 0:
            step = background_step
        is_read = kind in ("open", "read")
        sequence = self._sequences.setdefault((owner, step, is_read), OperationSequence(step))
        if background and background_step < 0 and step >= 0 and not is_read:
            earlier = self._background[owner].step if owner in self._background else 0
            if request.last_save > earlier:
                key = owner, request.last_save, False
                sequence = self._sequences.setdefault(key, OperationSequence(request.last_save))
            sequence = self._save_in_the_background(owner, kind, path, sequence)
        who = (process, owner, request.replica, attempt, rank, global_rank)
        to = request.other_path if kind == "rename" else ""
        line = user_line(request.stack)
        operation = Operation(
            kind, path, to, request.size, *who, background, line, sequence, request=request.name
        )
        if operation.phase and self._is_new(operation, request.unit):
            sequence.count, sequence.last = sequence.count + 1, (kind, path)
            operation.number = sequence.count
        return operation

    def _save_in_the_background(
        self, owner: Process, kind: str, path: str, now: OperationSequence
    ) -> OperationSequence:
        """A job's own thread writes while the steps go on. A name that is made again begins the next save."""
        name = re.sub(r"\d+", "N", path) if kind in ("create", "mkdir") else None
        if owner not in self._background or name in self._background[owner].created:
            self._background[owner] = now
        if name:
            self._background[owner].created.add(name)
        return self._background[owner]

    def _is_new(self, operation: Operation, unit: int) -> bool:
        """A file's writes count as two, so that a crash can leave it empty, or else half written."""
        kind, path = operation.kind, operation.path
        if kind == "create":
            self._files.pop(path, None)
        elif kind == "truncate" and operation.size > 1:
            # It has its full length from the start, so that a crash leaves zeros.
            self._files[path] = 0, [0, operation.size // 2]
        elif kind == "write":
            written, marks = self._files.get(path) or (0, [0, operation.size // 2])
            marks = [mark - mark % unit for mark in marks]
            operation.size = min([operation.size, *(mark - written for mark in marks if mark > written)])
            self._files[path] = written + operation.size, marks
            operation.kind = "finish writing" if written else "write"
            return written in marks or not operation.sequence.count
        return kind != "read" or operation.sequence.last != (kind, path)
