"""The agent's end of the interposer: reports each file operation, and lets faults act on it."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import socket
import stat
import struct
import threading
import time
import traceback
from collections.abc import Callable

from trainquake.host.protocol import Fields, event
from trainquake.host.protocol.connection import in_background
from trainquake.host.protocol.messages import Arm, AtBreakpoint, Continue, Disarm, Message, WatchStorage
from trainquake.host.protocol.terms import FILE_PHASES, LOADING
from trainquake.host.storage import snapshots
from trainquake.host.storage.durability import Durability
from trainquake.host.storage.operations import Numbering, Operation
from trainquake.host.system.linux import Process, peer_of

#: Gets an operation that is about to be made. It may wait, and returns an errno to fail it with, or 0.
Interceptor = Callable[[Operation], int]
#: The other ranks have gone as far as they can once they have made no operation for this long.
_QUIET = 0.1
_LONGEST_WAIT = 30.0
#: A job meets these in the ordinary course, as when it makes a folder that is there.
_ORDINARY_ERRORS = (0, errno.EEXIST, errno.ENOENT, errno.ENOTEMPTY, errno.EISDIR, errno.EINTR, errno.EXDEV)


class StorageWatcher:
    def __init__(self, path: str, settings: WatchStorage, send: Callable[[Message | Fields], None]) -> None:
        self.folder = os.path.realpath(settings.folder)
        self.settings = settings
        #: No operation begins while this is held.
        self.lock = threading.RLock()
        self.numbering = Numbering()
        self.interceptors: list[Interceptor] = []
        #: The operations that wait at a breakpoint, by their tokens.
        self.held: dict[str, tuple[Operation, threading.Event]] = {}
        #: By inode, the files that saves have written, each with its step. The latest is last.
        self.written: dict[int, int] = {}
        self._store = snapshots.SnapshotStore(settings.snapshots or f"{path}.snapshots")
        self.durability = Durability(self.folder, self._store) if settings.follows_syncs else None
        self._send = send
        self._began = time.time()
        self._armed: dict[int, Arm] = {}
        self._tokens = itertools.count()
        #: For each rank's process, when its last operation ended. Infinity during one.
        self._active: dict[Process, float] = {}
        self._server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._server.bind(path)
        self._server.listen(1024)
        in_background(self._accept)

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
        is_inside = os.path.join(path, "").startswith(os.path.join(self.folder, ""))
        return os.path.relpath(path, self.folder) if is_inside else path

    def _accept(self) -> None:
        while True:
            in_background(self._serve, self._server.accept()[0])

    def _serve(self, sock: socket.socket) -> None:
        try:
            with sock, contextlib.suppress(ConnectionError):
                if request := sock.recv(1 << 16):
                    with self.lock:
                        operation = self.numbering.read(request, peer_of(sock))
                    self._carry_out(operation, sock)
        except Exception:
            self._send(event("gap", reason=f"a file operation was not followed: {traceback.format_exc()}"))

    def _carry_out(self, operation: Operation, sock: socket.socket) -> None:
        if operation.number:
            self._arrive(operation)
        self._active[operation.owner] = float("inf")
        try:
            error = next(filter(None, (each(operation) for each in list(self.interceptors))), 0)
            with self.lock:
                replaced = snapshots.status_of(operation.to or operation.path)
                if self.durability and operation.phase != LOADING:
                    self.durability.before(operation)
            sock.send(struct.pack("2l", error, operation.size))
            if result := sock.recv(8):
                (error,) = struct.unpack("l", result)
                if error not in _ORDINARY_ERRORS and operation.phase:
                    self._report(operation, error=os.strerror(error))
                elif not error:
                    with self.lock:
                        self._done(operation, replaced)
                sock.send(b".")
        finally:
            self._active[operation.owner] = time.monotonic()

    def _arrive(self, operation: Operation) -> None:
        points = [point for point in list(self._armed.values()) if self._stops_at(point, operation)]
        is_recorded = self._is_recorded(operation)
        if points or is_recorded:
            self._wait_for_the_others(operation)
        with self.lock:
            if is_recorded:
                self._record(operation)
            self._report(operation)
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
        states = {"kill": self._store.take(self.folder), "power-loss": self.durability.whole(True)}
        for fault, snapshot in states.items():
            self._store.write(snapshots.name_of(fault, operation.sequence.step, operation.number), snapshot)

    def _done(self, operation: Operation, replaced: os.stat_result | None) -> None:
        kind, status = operation.kind, snapshots.status_of(operation.path)
        if (
            kind in ("delete", "rename")
            and replaced
            and (replaced.st_nlink == 1 or stat.S_ISDIR(replaced.st_mode))
        ):
            self.written.pop(replaced.st_ino, None)
            self._store.changed(replaced.st_ino)
            if self.durability:
                self.durability.removed(replaced.st_ino)
        if kind == "rename" and os.path.isabs(self.name(operation.path)):
            self._moved_in(operation)
        if status and kind in ("create", "write", "finish writing", "truncate"):
            self._store.changed(status.st_ino)
            if operation.phase:
                self.written.pop(status.st_ino, None)
                self.written[status.st_ino] = operation.sequence.step
        if self.durability and kind in ("create", "mkdir", "symlink") and status and not replaced:
            self.durability.created(operation.path, status)
        elif self.durability and kind in ("fsync", "sync"):
            self.durability.synced(operation.path)

    def _moved_in(self, operation: Operation) -> None:
        """What the job has written elsewhere. Its syncs there were not seen, so it is taken to be synced."""
        top = snapshots.status_of(operation.to)
        # A folder comes after what is in it.
        for path, status in reversed([(operation.to, top), *snapshots.walk(operation.to)] if top else []):
            if status.st_mtime >= self._began:
                self.written[status.st_ino] = operation.sequence.step
                if self.durability:
                    self.durability.created(path, status)
                    self.durability.synced(path)

    def _report(self, operation: Operation, error: str = "") -> None:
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
            )
        )

    def report_damage(self, replica: int, attempt: int, path: str, step: int) -> None:
        who = {"replica": replica, "attempt": attempt, "rank": 0}
        self._send(event("file-operation", **who, step=step, number=0, kind="corrupt", path=self.name(path)))
