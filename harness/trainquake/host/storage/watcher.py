"""Reports each operation on a job's storage, and lets faults act on it. It is the interposer's other end."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import socket
import struct
import threading
import time
import traceback
from collections.abc import Callable, Iterator

from trainquake.host.protocol import Fields, event
from trainquake.host.protocol.connection import in_background
from trainquake.host.protocol.messages import (
    Arm,
    AtBreakpoint,
    Continue,
    Disarm,
    HeldUp,
    Message,
    WatchStorage,
)
from trainquake.host.protocol.terms import FILE_PHASES, LOADING
from trainquake.host.storage import snapshots
from trainquake.host.storage.durability import Durability
from trainquake.host.storage.operations import Numbering, Operation, Request, parse
from trainquake.host.storage.overhead import Stopwatch, TimedLock
from trainquake.host.storage.ownership import Ownership
from trainquake.host.system import files
from trainquake.host.system.files import File, FileIdentity
from trainquake.host.system.linux import Process, peer_of

#: Gets an operation that is about to be made. It may wait, and returns an errno, an HTTP status or 0.
Interceptor = Callable[[Operation], int]
#: The other ranks have gone as far as they can once they have made no operation for this long.
_QUIET = 0.1
_LONGEST_WAIT = 30.0
#: How often the controller hears for how long the job has waited for us.
_OVERHEAD_INTERVAL = 0.25
_WRITES = ("create", "write", "finish writing", "truncate")
_MISSED = "a file operation was not followed, since its process had no descriptor or no memory left"
#: A job meets these in the ordinary course, as when it makes a folder that is there.
_ORDINARY_ERRORS = (0, errno.EEXIST, errno.ENOENT, errno.ENOTEMPTY, errno.EISDIR, errno.EINTR, errno.EXDEV)


class StorageWatcher:
    def __init__(self, path: str, settings: WatchStorage, send: Callable[[Message | Fields], None]) -> None:
        self.folder = os.path.realpath(settings.folder)
        self.settings = settings
        self._overhead = Stopwatch()
        #: No operation begins while this is held.
        self.lock = TimedLock(self._overhead)
        self.ownership = Ownership()
        self.numbering = Numbering()
        self.interceptors: list[Interceptor] = []
        #: Is told each path at which a fault has made a file in place of one of the job's.
        self.on_replaced: Callable[[str], None] = lambda path: None
        #: The operations that wait at a breakpoint, by their tokens.
        self.held: dict[str, tuple[Operation, threading.Event]] = {}
        #: The run's own files that saves have written, each with its step. The latest is last.
        self.written: dict[FileIdentity, int] = {}
        self._store = snapshots.SnapshotStore(settings.snapshots or f"{path}.snapshots")
        durability = Durability(self.folder, self._store, self.ownership)
        self.durability = durability if settings.follows_syncs else None
        self._not_recorded = {(step, number) for step, number in settings.not_recorded}
        self._send = send
        self._armed: dict[int, Arm] = {}
        self._tokens = itertools.count()
        #: For each rank's process, when its last operation ended. Infinity during one.
        self._active: dict[Process, float] = {}
        self._server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._server.bind(path)
        self._server.listen(1024)
        in_background(self._accept)
        in_background(self._report_overhead)

    def handle(self, message: Message) -> None:
        match message:
            case Arm() if message.phase in FILE_PHASES:
                self._armed[message.occurrence] = message
            case Disarm(occurrence):
                self._armed.pop(occurrence, None)
            case Continue(token) if held := self.held.pop(token, None):
                held[1].set()

    def name(self, path: str) -> str:
        """Its path from the checkpoint folder."""
        return os.path.relpath(path, self.folder) if files.is_inside(path, self.folder) else path

    def _report_overhead(self) -> None:
        while True:
            time.sleep(_OVERHEAD_INTERVAL)
            if seconds := self._overhead.take():
                self._send(HeldUp(seconds))

    def _accept(self) -> None:
        while True:
            in_background(self._serve, self._server.accept()[0])

    def _serve(self, sock: socket.socket) -> None:
        try:
            with sock, contextlib.suppress(ConnectionError):
                if message := sock.recv(1 << 16):
                    self._answer(parse(message), sock)
        except Exception:
            self._send(event("gap", reason=f"a file operation was not followed: {traceback.format_exc()}"))

    def _answer(self, request: Request, sock: socket.socket) -> None:
        if request.has_missed and self.durability:
            # It may have been an fsync.
            self._send(event("gap", reason=_MISSED))
        with self.lock:
            if request.kind.startswith("note-"):
                self._note(request)
                sock.send(struct.pack("2l", 0, 0))
                return
            operation = self.numbering.read(request, peer_of(sock))
        self._carry_out(operation, request.other_path, sock)

    def _note(self, request: Request) -> None:
        file = files.find(request.path)
        if file is None or file.status.st_ino != request.size:
            return
        if request.kind != "note-synced":
            self.ownership.created(file)
        if self.durability and request.kind != "note-created":
            self.durability.synced_elsewhere(file, always=request.kind == "note-created-synchronous")

    @contextlib.contextmanager
    def under_way(self, operation: Operation) -> Iterator[int]:
        """Reports it, holds it at a breakpoint, and gives the error that a fault has for it, or 0."""
        if operation.number:
            self._arrive(operation)
        self._active[operation.owner] = float("inf")
        try:
            yield next(filter(None, (each(operation) for each in list(self.interceptors))), 0)
        finally:
            self._active[operation.owner] = time.monotonic()

    def _carry_out(self, operation: Operation, other_path: str, sock: socket.socket) -> None:
        with self.under_way(operation) as error:
            with self.lock:
                own = self._before(operation, other_path) if operation.phase != LOADING else []
            sock.send(struct.pack("2l", error, operation.size))
            if result := sock.recv(16):
                error, created = struct.unpack("2l", result)
                if error not in _ORDINARY_ERRORS and operation.phase:
                    self.report(operation, error=os.strerror(error))
                elif not error and operation.phase != LOADING:
                    with self.lock:
                        self._done(operation, own, created)
                sock.send(b".")

    def _arrive(self, operation: Operation) -> None:
        points = [point for point in list(self._armed.values()) if self._stops_at(point, operation)]
        is_recorded = self._is_recorded(operation)
        if points or is_recorded:
            with self._overhead:
                self._wait_for_the_others(operation)
        with self.lock:
            if is_recorded:
                self._record(operation)
            self.report(operation)
        for point in points:
            token, go_on = f"storage/{next(self._tokens)}", threading.Event()
            self.held[token] = operation, go_on
            self._send(AtBreakpoint(point.occurrence, operation.sequence.step, token, operation.rank))
            go_on.wait()

    def _stops_at(self, point: Arm, operation: Operation) -> bool:
        rank = operation.global_rank if point.is_global else operation.rank
        if (point.phase, point.rank) != (operation.phase, rank):
            return False
        with self.lock:
            usual = self.numbering.previous_count(operation) or 2
        is_due = point.phase == LOADING or operation.sequence.step >= point.step
        return is_due and operation.number == (point.file_operation or 1 + int(point.moment * usual))

    def _is_recorded(self, operation: Operation) -> bool:
        settings, step = self.settings, operation.sequence.step
        if operation.phase == LOADING or operation.global_rank != settings.recorded_rank:
            return False
        if (step, operation.number) in self._not_recorded:
            return False
        return step in settings.recorded_saves or (operation.number == 1 and step in settings.recorded_starts)

    def _wait_for_the_others(self, operation: Operation) -> None:
        """So that one number always stands for the same state of the folder."""
        began = time.monotonic()
        while self.settings.waits_for_other_ranks and time.monotonic() - began < _LONGEST_WAIT:
            others = (
                t for owner, t in list(self._active.items()) if owner != operation.owner and owner.state()
            )
            if time.monotonic() - max([began, *others]) >= _QUIET:
                return
            time.sleep(0.01)

    def _record(self, operation: Operation) -> None:
        assert self.durability is not None
        for fault, snapshot in self.durability.crash_states().items():
            self._store.write(snapshots.name_of(fault, operation.sequence.step, operation.number), snapshot)

    def _before(self, operation: Operation, other_path: str) -> list[File]:
        """Returns the run's own files among those that it names."""
        paths = [path for path in (operation.path, other_path) if path]
        own = [file for file in map(files.find, paths) if file and self.ownership.owns(file)]
        if self.durability:
            self.durability.before([operation.path, operation.to], own)
        return own

    def _done(self, operation: Operation, own: list[File], created: int) -> None:
        """`own` is from before the operation. `created` is the inode that an `open` has made, or 0."""
        kind = operation.kind
        now = [file for file in map(files.find, filter(None, (operation.path, operation.to))) if file]
        if kind in ("delete", "rename", "link"):
            self.ownership.names_changed(own, now)
        if kind == "rename" and not files.is_inside(operation.path, self.folder):
            self._moved_in(operation.to, operation.sequence.step)
        elif kind == "link" and own and not files.is_inside(own[0].path, self.folder):
            self._moved_in(operation.path, operation.sequence.step)
        for file in now:
            if kind in ("mkdir", "symlink") or file.status.st_ino == created:
                self.ownership.created(file)
            if kind in _WRITES:
                self._store.changed(file)
                self.ownership.wrote(file, own)
                if operation.phase:
                    self._saved(file, operation.sequence.step)
        if self.durability and kind in ("fsync", "sync"):
            self.durability.synced(operation.path)

    def _moved_in(self, path: str, step: int) -> None:
        for file in filter(None, (files.find(path), *files.walk(path))):
            self._saved(file, step)
            if self.durability:
                self.durability.follow(file)

    def _saved(self, file: File, step: int) -> None:
        if self.ownership.owns(file):
            self.written.pop(file.identity, None)
            self.written[file.identity] = step

    def report(self, operation: Operation, error: str = "") -> None:
        self._send(
            event(
                "file-operation",
                replica=operation.replica,
                attempt=operation.attempt,
                rank=operation.rank,
                global_rank=operation.global_rank,
                step=operation.sequence.step,
                number=operation.sequence.count if error else operation.number,
                kind=operation.kind,
                path=operation.path and self.name(operation.path),
                to=operation.to and self.name(operation.to),
                line=operation.line,
                background=operation.background,
                error=error,
                request=operation.request,
            )
        )

    def damaged(self, names: list[File], is_deleted: bool) -> None:
        """A fault has damaged a file under those names, where a copy may now stand for it."""
        self.ownership.names_changed(names, [])
        for new in () if is_deleted else filter(None, (files.find(name.path) for name in names)):
            self.ownership.created(new)
            self.on_replaced(new.path)
            self._store.changed(new)
            if self.durability:
                self.durability.replaced(names[0], new)

    def report_damage(self, replica: int, attempt: int, path: str, step: int) -> None:
        who = {"replica": replica, "attempt": attempt, "rank": 0}
        self._send(event("file-operation", **who, step=step, number=0, kind="corrupt", path=self.name(path)))
