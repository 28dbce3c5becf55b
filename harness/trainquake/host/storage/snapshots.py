"""What a folder holds at one moment. Equal files of any number of snapshots are stored once."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

FOLDER, FILE, LINK = "folder", "file", "link"


class SnapshotEntry(NamedTuple):
    kind: str
    #: A file's digest, or a link's target. Empty for a folder, and for a file with nothing in it.
    content: str
    mode: int
    #: Jobs pick their newest checkpoint by this too.
    modified: int


#: By the path from the folder. A folder comes before what is in it.
Snapshot = dict[str, SnapshotEntry]


def walk(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    """Each path below it, parents first. Links are not followed, and what vanishes is passed over."""
    for parent, folders, files in os.walk(folder):
        folders.sort()
        for name in sorted(folders + files):
            if status := status_of(path := os.path.join(parent, name)):
                yield path, status


def status_of(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def fingerprint(snapshot: Snapshot) -> str:
    contents = sorted((path, entry.kind, entry.content) for path, entry in snapshot.items())
    return hashlib.sha256(ascii(contents).encode()).hexdigest()


class SnapshotStore:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._digests: dict[int, tuple[object, str]] = {}
        os.makedirs(folder, exist_ok=True)

    def changed(self, inode: int) -> None:
        """Its times may not show it: the kernel's clock for files is coarse."""
        self._digests.pop(inode, None)

    def entry(self, path: str, status: os.stat_result) -> SnapshotEntry:
        """It keeps a copy of a file."""
        kind, content = FILE, ""
        if stat.S_ISDIR(status.st_mode):
            kind = FOLDER
        elif stat.S_ISLNK(status.st_mode):
            kind, content = LINK, os.readlink(path)
        elif status.st_size:
            version = status.st_size, status.st_mtime_ns
            if self._digests.get(status.st_ino, [None])[0] != version:
                self._digests[status.st_ino] = version, self._keep(path)
            content = self._digests[status.st_ino][1]
        return SnapshotEntry(kind, content, stat.S_IMODE(status.st_mode), status.st_mtime_ns)

    def take(self, folder: str) -> Snapshot:
        return {os.path.relpath(path, folder): self.entry(path, status) for path, status in walk(folder)}

    def put_back(self, snapshot: Snapshot, folder: str) -> None:
        """Make whatever the folder lacks of it."""
        paths = {os.path.join(folder, name): entry for name, entry in snapshot.items()}
        missing = {path: entry for path, entry in paths.items() if not os.path.lexists(path)}
        for path, entry in missing.items():
            if entry.kind == FOLDER:
                os.mkdir(path, entry.mode)
            elif entry.kind == LINK:
                os.symlink(entry.content, path)
            else:
                shutil.copyfile(
                    os.path.join(self._folder, entry.content) if entry.content else os.devnull, path
                )
                os.chmod(path, entry.mode)
        for path, entry in missing.items():
            os.utime(path, ns=(entry.modified, entry.modified), follow_symlinks=False)

    def write(self, name: str, snapshot: Snapshot) -> None:
        with open(os.path.join(self._folder, f"{name}.json"), "w") as file:
            json.dump(snapshot, file)

    def read(self, name: str) -> Snapshot | None:
        try:
            with open(os.path.join(self._folder, f"{name}.json")) as file:
                return {path: SnapshotEntry(*entry) for path, entry in json.load(file).items()}
        except FileNotFoundError:
            return None

    def _keep(self, path: str) -> str:
        digest = hashlib.sha256()
        with open(path, "rb") as file, tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as copy:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
                copy.write(chunk)
        os.replace(copy.name, os.path.join(self._folder, digest.hexdigest()))
        return digest.hexdigest()


def name_of(fault: str, step: int, number: int) -> str:
    """Of the snapshot of what that fault leaves, at that operation of that step's save."""
    return f"{fault}.{step}.{number}"
