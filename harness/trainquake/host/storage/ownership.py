"""Which files a fault may touch: those that a process of this run was seen to create, under its own names.

Whatever is in doubt is somebody else's.
"""

from __future__ import annotations

import os
from dataclasses import dataclass

from trainquake.host.system.files import File, FileIdentity

#: The inode of its folder, which may be renamed, and its last part.
_Name = tuple[int, str]


@dataclass
class _Own:
    #: Those that the run has given it. Another program may have linked to it, for a backup.
    names: set[_Name]
    #: Its size and time after the run's last write.
    version: tuple[int, int]


class Ownership:
    def __init__(self) -> None:
        self._files: dict[FileIdentity, _Own] = {}

    def created(self, file: File) -> None:
        known = self._files.get(file.identity) if file.status.st_nlink > 1 else None
        self._files[file.identity] = _Own({_name(file), *(known.names if known else ())}, _version(file))

    def owns(self, file: File) -> bool:
        own = self._files.get(file.identity)
        if own is None:
            return False
        # With nothing else to show that the number has not been used again, it has to be as the run left it.
        if not (file.identity.birth or file.is_folder or own.version == _version(file)):
            return False
        if file.is_folder:
            return True
        if file.status.st_nlink == 1:
            # It may have been renamed unseen, as by a raw system call.
            own.names = {_name(file)}
        return _name(file) in own.names

    def wrote(self, file: File, own_before: list[File]) -> None:
        if file.identity in self._files and file.identity in (before.identity for before in own_before):
            self._files[file.identity].version = _version(file)

    def names_changed(self, own_before: list[File], now: list[File]) -> None:
        """The run has renamed, linked or deleted those files of its own. `now` is what the paths lead to."""
        for before in own_before:
            own = self._files.get(before.identity)
            if own is None:
                continue
            if not before.is_still_there():
                own.names.discard(_name(before))
            own.names.update(_name(file) for file in now if file.identity == before.identity)
            if not own.names:
                del self._files[before.identity]

    def identities(self) -> list[FileIdentity]:
        return list(self._files)


def _name(file: File) -> _Name:
    folder, name = os.path.split(file.path)
    try:
        return os.stat(folder).st_ino, name
    except OSError:
        return 0, name


def _version(file: File) -> tuple[int, int]:
    return file.status.st_size, file.status.st_mtime_ns
