"""What a power loss would leave of a folder.

POSIX promises a file's data only as of that file's last fsync, and a name only as of its folder's last.
Whatever the run has not written counts as safe, and is never touched.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field

from trainquake.host.storage.operations import Operation
from trainquake.host.storage.snapshots import (
    FILE,
    FOLDER,
    Snapshot,
    SnapshotEntry,
    SnapshotStore,
    status_of,
    walk,
)


@dataclass(eq=False)
class _Inode:
    #: As last synced. None if the run has not written it.
    synced: SnapshotEntry | None = None
    #: A folder's names, as last synced. None while the run has changed none.
    names: dict[str, _Inode] | None = field(default=None)


class Durability:
    def __init__(self, folder: str, store: SnapshotStore) -> None:
        self._folder, self._store = folder, store
        self._inodes: dict[int, _Inode] = {}

    def before(self, operation: Operation) -> None:
        for path in filter(self._is_inside, (operation.path, operation.to)):
            if (parent := self._at(os.path.dirname(path))) and parent.names is None:
                parent.names = self._listing(os.path.dirname(path))
        changes_data = operation.kind in ("create", "write", "finish writing", "truncate")
        if changes_data and (inode := self._at(operation.path)) and inode.synced is None:
            self._sync(operation.path, inode)

    def created(self, path: str, status: os.stat_result) -> None:
        entry = self._store.entry(path, status)
        is_folder = entry.kind == FOLDER
        self._inodes[status.st_ino] = _Inode(entry, {} if is_folder else None)

    def removed(self, inode: int) -> None:
        self._inodes.pop(inode, None)

    def synced(self, path: str) -> None:
        """With no path, everything."""
        for each in [path] if path else [self._folder, *(each for each, _ in walk(self._folder))]:
            if (inode := self._at(each)) and (inode.synced or inode.names is not None):
                self._sync(each, inode)

    def survivors(self, loses_names: bool) -> Snapshot:
        """What would be left of all that the run has written."""
        root = self._at(self._folder)
        return dict(self._below(self._folder, root, loses_names)) if root else {}

    def whole(self, loses_names: bool) -> Snapshot:
        """The same, with all else that is in the folder."""
        found = self.survivors(loses_names)
        for name, entry in self._store.take(self._folder).items():
            inode, parent = self._at(os.path.join(self._folder, name)), os.path.dirname(name)
            if inode and inode.synced is None and (not parent or parent in found):
                found.setdefault(name, entry)
        return dict(sorted(found.items()))

    def lose(self, loses_names: bool) -> list[str]:
        """Put the folder back to that. Returns the paths that have changed."""
        left, changed = self.survivors(loses_names), []
        for path, status in reversed(list(walk(self._folder))):
            name, inode = os.path.relpath(path, self._folder), self._inodes.get(status.st_ino)
            if not (inode and inode.synced) or (
                name in left and left[name][:2] == self._store.entry(path, status)[:2]
            ):
                continue
            # A folder stays if it has something in it that is not the run's.
            with contextlib.suppress(OSError):
                (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(path)
                self.removed(status.st_ino)
                self._store.changed(status.st_ino)
                changed.append(name)
        missing = [name for name in left if not os.path.lexists(os.path.join(self._folder, name))]
        self._store.put_back(left, self._folder)
        for path in (os.path.join(self._folder, name) for name in missing):
            self.created(path, os.lstat(path))
        self.synced("")
        return sorted({*changed, *missing})

    def _below(self, path: str, folder: _Inode, loses_names: bool) -> Iterator[tuple[str, SnapshotEntry]]:
        names = folder.names if loses_names and folder.names is not None else self._listing(path)
        for name, inode in sorted(names.items()):
            inner = os.path.join(path, name)
            entry = inode.synced
            if entry is None and (status := status_of(inner)) and stat.S_ISDIR(status.st_mode):
                entry = self._store.entry(inner, status)
            if entry is not None:
                yield os.path.relpath(inner, self._folder), entry
                if entry.kind == FOLDER:
                    yield from self._below(inner, inode, loses_names)

    def _sync(self, path: str, inode: _Inode) -> None:
        if os.path.isdir(path):
            inode.names = self._listing(path)
        elif (status := status_of(path)) and (entry := self._store.entry(path, status)).kind == FILE:
            inode.synced = entry

    def _listing(self, path: str) -> dict[str, _Inode]:
        names = os.listdir(path) if os.path.isdir(path) else []
        return {name: inode for name in names if (inode := self._at(os.path.join(path, name)))}

    def _at(self, path: str) -> _Inode | None:
        status = status_of(path)
        return self._inodes.setdefault(status.st_ino, _Inode()) if status else None

    def _is_inside(self, path: str) -> bool:
        return path.startswith(os.path.join(self._folder, ""))
