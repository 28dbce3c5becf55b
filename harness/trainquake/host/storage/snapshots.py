"""What a folder holds at one moment. Equal files of any number of snapshots are stored once."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import stat
import tempfile
from typing import NamedTuple

from trainquake.host.system.files import File, FileIdentity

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


def fingerprint(snapshot: Snapshot) -> str:
    contents = sorted((path, entry.kind, entry.content) for path, entry in snapshot.items())
    return hashlib.sha256(ascii(contents).encode()).hexdigest()


class SnapshotStore:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._digests: dict[FileIdentity, tuple[object, str]] = {}
        os.makedirs(folder, exist_ok=True)

    def changed(self, file: File) -> None:
        """Its times may not show it: the kernel's clock for files is coarse."""
        self._digests.pop(file.identity, None)

    def entry(self, file: File) -> SnapshotEntry:
        """It keeps a copy of a file."""
        kind, content, (path, status, identity) = FILE, "", file
        if stat.S_ISDIR(status.st_mode):
            kind = FOLDER
        elif stat.S_ISLNK(status.st_mode):
            kind, content = LINK, os.readlink(path)
        elif status.st_size:
            version = status.st_size, status.st_mtime_ns
            if self._digests.get(identity, [None])[0] != version:
                self._digests[identity] = version, self._keep(path)
            content = self._digests[identity][1]
        return SnapshotEntry(kind, content, stat.S_IMODE(status.st_mode), status.st_mtime_ns)

    def put_back(self, snapshot: Snapshot, folder: str) -> list[str]:
        """Make whatever the folder lacks of it, and return those names. Nothing is overwritten."""
        made, folders = [], {""}
        for name, entry in snapshot.items():
            path = os.path.join(folder, name)
            # Not below a link or a file that has taken a folder's name.
            if os.path.dirname(name) in folders:
                with contextlib.suppress(FileExistsError):
                    self._make(path, entry)
                    made.append(name)
                if entry.kind == FOLDER and stat.S_ISDIR(os.lstat(path).st_mode):
                    folders.add(name)
        # A folder may be read-only, so it comes after what is in it.
        for name in reversed(made):
            path, entry = os.path.join(folder, name), snapshot[name]
            os.utime(path, ns=(entry.modified, entry.modified), follow_symlinks=False)
            if entry.kind != LINK:
                os.chmod(path, entry.mode)
        return made

    def _make(self, path: str, entry: SnapshotEntry) -> None:
        if entry.kind == FOLDER:
            os.mkdir(path)
        elif entry.kind == LINK:
            os.symlink(entry.content, path)
        else:
            source = os.path.join(self._folder, entry.content) if entry.content else os.devnull
            with open(path, "xb") as file, open(source, "rb") as kept:
                shutil.copyfileobj(kept, file, 1 << 20)

    def write(self, name: str, snapshot: Snapshot) -> None:
        with open(os.path.join(self._folder, f"{name}.json"), "w") as file:
            file.write(json.dumps(snapshot))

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


#: The faults whose states are recorded: a kill, and a power loss that takes or keeps the unsynced names.
KILL, POWER_LOSS, DATA_LOSS = "kill", "power-loss", "data-loss"


def name_of(fault: str, step: int, number: int) -> str:
    """Of the snapshot of what that fault leaves, at that operation of that step's save."""
    return f"{fault}.{step}.{number}"
