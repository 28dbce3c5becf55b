"""Finds files, and tells one from another. An inode's number cannot: a new file soon gets a deleted one's."""

from __future__ import annotations

import ctypes
import os
import stat
import struct
from collections.abc import Iterator
from typing import NamedTuple

_libc = ctypes.CDLL(None, use_errno=True)
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_HANDLE_FID, _STATX_BTIME = -100, 0x100, 0x200, 0x800
_LONGEST_HANDLE = 128


class FileIdentity(NamedTuple):
    device: int
    inode: int
    #: What differs for the next file with that number. Empty if the file system has nothing of the kind.
    birth: bytes


class File(NamedTuple):
    """What a path led to at one moment. A link is not followed."""

    path: str
    status: os.stat_result
    identity: FileIdentity

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)

    @property
    def is_regular(self) -> bool:
        return stat.S_ISREG(self.status.st_mode)

    def is_still_there(self) -> bool:
        now = find(self.path)
        return now is not None and now.identity == self.identity


def find(path: str) -> File | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    birth = _handle(os.fsencode(path))
    if not birth and (born := birth_time(path)):
        birth = b"%d" % born
    return File(path, status, FileIdentity(status.st_dev, status.st_ino, birth))


def listing(folder: str) -> dict[str, File]:
    """By name, in order. Empty for a link, and for what cannot be read."""
    try:
        names = [] if os.path.islink(folder) else sorted(os.listdir(folder))
    except OSError:
        return {}
    return {name: file for name in names if (file := find(os.path.join(folder, name)))}


def walk(folder: str) -> Iterator[File]:
    """Each file below it. A folder is yielded before it is read."""
    for file in listing(folder).values():
        yield file
        if file.is_folder:
            yield from walk(file.path)


def is_inside(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def _handle(path: bytes) -> bytes:
    """It holds the inode's generation. A file system that cannot be exported gives one only as an id."""
    for flags in (0, _AT_HANDLE_FID):
        handle = ctypes.create_string_buffer(struct.pack("I", _LONGEST_HANDLE), 8 + _LONGEST_HANDLE)
        if _libc.name_to_handle_at(_AT_FDCWD, path, handle, ctypes.byref(ctypes.c_int()), flags) == 0:
            found = handle.raw[8 : 8 + struct.unpack_from("I", handle)[0]]
            # An id ends with the generation, which is 0 where none is kept.
            return found if not flags or any(found[-4:]) else b""
    return b""


def birth_time(path: str) -> int:
    """In nanoseconds, of a link itself. 0 where the file system keeps none."""
    status, name = ctypes.create_string_buffer(256), os.fsencode(path)
    if not hasattr(_libc, "statx") or _libc.statx(
        _AT_FDCWD, name, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, status
    ):
        return 0
    known, seconds, nanoseconds = struct.unpack_from("I76xqI", status)
    return int(seconds * 10**9 + nanoseconds) if known & _STATX_BTIME else 0
