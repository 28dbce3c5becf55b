"""What a power loss would leave of a folder.

POSIX promises a file's data only as of that file's last fsync, and a name only as of its folder's last.
It does not promise that an unsynced name is lost, so a name may outlast the data that it stands for.
Whatever the run has not created counts as safe, and is never touched.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from trainquake.host.storage import snapshots
from trainquake.host.storage.ownership import Ownership
from trainquake.host.storage.snapshots import FILE, FOLDER, Snapshot, SnapshotEntry, SnapshotStore
from trainquake.host.system import files
from trainquake.host.system.files import File, FileIdentity
from trainquake.host.system.permissions import permitted


@dataclass(eq=False)
class _Inode:
    #: As last synced. None if the run has not created it.
    synced: SnapshotEntry | None = None
    #: The run's own names in a folder, as last synced. None while the run has changed none.
    names: dict[str, _Inode] | None = None


@dataclass
class _Present:
    """A name as it is now."""

    file: File
    is_own: bool
    inode: _Inode
    inside: dict[str, _Present]


class Durability:
    def __init__(self, folder: str, store: SnapshotStore, ownership: Ownership) -> None:
        self._folder, self._store, self._ownership = folder, store, ownership
        self._inodes: dict[FileIdentity, _Inode] = {}
        #: The size at which each file was synced while it was outside the folder. None stands for any.
        self._synced_elsewhere: dict[FileIdentity, int | None] = {}

    def before(self, paths: list[str], own: list[File]) -> None:
        """An operation is about to be made on those paths, where the run has those files."""
        for file in own:
            if files.is_inside(file.path, self._folder):
                self.follow(file)
        for folder in map(os.path.dirname, paths):
            if files.is_inside(folder, self._folder) and (parent := files.find(folder)):
                inode = self.follow(parent)
                if inode.names is None:
                    inode.names = self._own_names(folder)

    def follow(self, file: File) -> _Inode:
        """From now on. A file of the run's counts as empty, unless it was synced before it came here."""
        if not self._ownership.owns(file):
            return self._inodes.setdefault(file.identity, _Inode()) if file.is_folder else _Inode()
        inode = self._inodes.get(file.identity)
        # A folder may have been seen between its making and the report of that.
        if inode is None or inode.synced is None:
            inode = self._inodes[file.identity] = _Inode(names={} if file.is_folder else None)
            inode.synced = _empty(file) if file.is_regular else self._store.entry(file)
            size = self._synced_elsewhere.pop(file.identity, -1)
            if size is None or size == file.status.st_size:
                self._sync(file)
        return inode

    def synced(self, path: str) -> None:
        """With no path, everything."""
        if not path:
            self._synced_elsewhere = dict.fromkeys(set(self._ownership.identities()) - set(self._inodes))
            with self._now() as root:
                for _, present in _all_of(root):
                    self._sync(present.file)
        if file := files.find(path or self._folder):
            self._sync(file)

    def synced_elsewhere(self, file: File, always: bool) -> None:
        if self._ownership.owns(file) and self._synced_elsewhere.get(file.identity, -1) is not None:
            self._synced_elsewhere[file.identity] = None if always or file.is_folder else file.status.st_size
        if file.identity in self._inodes and not always:
            # It has been here, and may come back.
            self._sync(file)

    def replaced(self, old: File, new: File) -> None:
        """The disk itself has changed that file."""
        self._inodes[new.identity] = self._inodes.get(old.identity) or _Inode()
        self._sync(new)

    def crash_states(self) -> dict[str, Snapshot]:
        """What each kind of crash would leave now, with all that is not the run's."""
        with self._now() as root:
            return {
                snapshots.KILL: {name: self._store.entry(present.file) for name, present in _all_of(root)},
                snapshots.POWER_LOSS: self._survivors(root, loses_names=True, with_others=True),
                snapshots.DATA_LOSS: self._survivors(root, loses_names=False, with_others=True),
            }

    def lose(self, loses_names: bool, on_replaced: Callable[[str], object] = str) -> list[str]:
        """Put the folder back to what a power loss leaves. Returns the paths that have changed."""
        removed = []
        with self._now() as root:
            left = self._survivors(root, loses_names, with_others=False)
            for name, present in reversed(list(_all_of(root))):
                file = present.file
                if present.is_own and not self._is_as(file, left.get(name)) and file.is_still_there():
                    # A folder stays if it has something in it that is not the run's.
                    with contextlib.suppress(OSError):
                        (os.rmdir if file.is_folder else os.unlink)(file.path)
                        self._ownership.names_changed([file], [])
                        removed.append(name)
            made = self._store.put_back(left, self._folder)
            for file in filter(None, (files.find(os.path.join(self._folder, name)) for name in made)):
                self._ownership.created(file)
                on_replaced(file.path)
        self.synced("")
        return sorted({*removed, *made})

    def _is_as(self, file: File, entry: SnapshotEntry | None) -> bool:
        if entry is None or (entry.kind == FILE and not entry.content and file.status.st_size):
            return False
        return entry[:2] == self._store.entry(file)[:2]

    @contextlib.contextmanager
    def _now(self) -> Iterator[_Present | None]:
        """Meanwhile the run's files can be read and its folders written, whatever modes the job gave them."""

        def look_at(file: File) -> _Present:
            is_own, inode = self._ownership.owns(file), self.follow(file)
            bits = stat.S_IRWXU if file.is_folder else stat.S_IRUSR
            if (is_own or inode.names is not None) and file.status.st_mode & bits != bits:
                permits.enter_context(permitted(file.path, bits))
            inside = files.listing(file.path) if file.is_folder else {}
            return _Present(file, is_own, inode, {name: look_at(inner) for name, inner in inside.items()})

        with contextlib.ExitStack() as permits:
            root = files.find(self._folder)
            yield look_at(root) if root else None

    def _survivors(self, root: _Present | None, loses_names: bool, with_others: bool) -> Snapshot:
        left: Snapshot = {}

        def add(folder: str, inode: _Inode, now: dict[str, _Present]) -> None:
            names = {name: present.inode for name, present in now.items()}
            if loses_names and inode.names is not None:
                names = inode.names | {name: names[name] for name in names if not now[name].is_own}
            for name in sorted(names):
                path, inner, present = os.path.join(folder, name), names[name], now.get(name)
                if present and present.inode is not inner:
                    present = None
                if inner.synced is not None:
                    left[path] = inner.synced
                    if present:
                        left[path] = inner.synced._replace(mode=stat.S_IMODE(present.file.status.st_mode))
                elif present and (with_others or present.file.is_folder):
                    left[path] = self._store.entry(present.file)
                if path in left and left[path].kind == FOLDER:
                    add(path, inner, present.inside if present else {})

        if root:
            add("", root.inode, root.inside)
        return left

    def _sync(self, file: File) -> None:
        inode = self.follow(file)
        if file.is_folder and inode.names is not None:
            with permitted(file.path, stat.S_IRUSR | stat.S_IXUSR):
                inode.names = self._own_names(file.path)
        elif file.is_regular and inode.synced is not None:
            with permitted(file.path, stat.S_IRUSR):
                inode.synced = self._store.entry(file)

    def _own_names(self, folder: str) -> dict[str, _Inode]:
        found = files.listing(folder).items()
        return {name: self.follow(file) for name, file in found if self._ownership.owns(file)}


def _empty(file: File) -> SnapshotEntry:
    return SnapshotEntry(FILE, "", stat.S_IMODE(file.status.st_mode), file.status.st_mtime_ns)


def _all_of(folder: _Present | None, path: str = "") -> Iterator[tuple[str, _Present]]:
    """Each name below it, by its path from there. A folder comes before what is in it."""
    for name, present in folder.inside.items() if folder else ():
        yield os.path.join(path, name), present
        yield from _all_of(present, os.path.join(path, name))
