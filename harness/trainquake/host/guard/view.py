"""The job's private view: which names stand for something else than on the disk, and where a path leads.

An older file stays as it is. If the job changes it, its name is diverted to a slot in the private folder.
An empty slot is a deleted file.
"""

from __future__ import annotations

import errno
import hashlib
import mmap
import os
import stat
from typing import NamedTuple

from trainquake.host.guard import calls
from trainquake.host.guard.caller import Caller

# The layout of `struct table` in `interposer.h`.
_CALLS, _NAMES = 512, 1 << 16
_IN_USE = _CALLS + _NAMES
_UNAVAILABLE = 0x80


class Place(NamedTuple):
    #: The absolute path that the job knows it by, with no link in it.
    name: str
    #: Where it is on the disk.
    location: str
    #: A path to it through the caller's own root or folder, which needs no more rights than the caller has.
    path: str
    #: Whether the kernel would not find it by the job's own path.
    is_diverted: bool = False

    def status(self) -> os.stat_result | None:
        try:
            return os.lstat(self.path)
        except FileNotFoundError:
            return None


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def key_of(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:20]


class PrivateView:
    def __init__(self, state: str, private: str) -> None:
        """Every host of this machine may have the same two folders."""
        self.private = private
        #: A link for each diverted name, which holds that name.
        self._diverted = os.path.join(state, "diverted")
        os.makedirs(self._diverted, exist_ok=True)
        #: The library maps this, to tell with no system call that a name is not diverted.
        self.table = os.open(os.path.join(state, "table"), os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(self.table, _IN_USE + 1)
        self._table = mmap.mmap(self.table, 0)
        for number, signature in calls.SIGNATURES.items():
            self._table[number] = calls.text_arguments(signature)
        for number in calls.UNAVAILABLE:
            self._table[number] = _UNAVAILABLE

    def slot(self, name: str) -> Place:
        """Where the job's own version of that name is, or would be."""
        location = os.path.join(self.private, key_of(name), os.path.basename(name))
        return Place(name, location, location, True)

    def divert(self, name: str) -> None:
        checksum = 0
        for byte in os.fsencode(os.path.basename(name)):
            checksum = (checksum * 31 + byte) % _NAMES
        self._table[_CALLS + checksum] = self._table[_IN_USE] = 1
        os.makedirs(os.path.dirname(self.slot(name).location), exist_ok=True)
        os.symlink(name, os.path.join(self._diverted, key_of(name)))

    def restore(self, name: str) -> None:
        os.unlink(os.path.join(self._diverted, key_of(name)))

    def diverted_names(self) -> list[str]:
        return sorted(os.readlink(entry) for entry in os.scandir(self._diverted))

    def child(self, folder: Place, part: str) -> Place:
        name = os.path.join(folder.name, part)
        may_be_diverted = self._table[_IN_USE] and folder.name == folder.location
        if may_be_diverted and os.path.lexists(os.path.join(self._diverted, key_of(name))):
            return self.slot(name)
        return Place(name, os.path.join(folder.location, part), f"{folder.path}/{part}", folder.is_diverted)

    def children(self, folder: Place) -> list[Place]:
        found = (self.child(folder, part) for part in sorted(os.listdir(folder.path)))
        return [place for place in found if place.status()]

    def resolve(self, caller: Caller, folder: int, path: str, follows: bool) -> Place:
        """As the kernel would, in the view. The last part need not exist."""
        root = Place("/", "/", caller.hold_folder("root"))
        trail = [root if path.startswith("/") else self._start(caller, folder)]
        pending, links, is_diverted = path.split("/")[::-1], 0, False
        while pending:
            if (part := pending.pop()) in ("", "."):
                continue
            if part == "..":
                top = trail.pop()
                above = os.path.dirname(top.name)
                trail = trail or [root if above == "/" else Place(above, above, f"{top.path}/..")]
                continue
            place, is_last = self.child(trail[-1], part), not any(pending)
            is_diverted |= place.is_diverted
            status = place.status()
            if status and stat.S_ISLNK(status.st_mode) and (follows or not is_last):
                if (links := links + 1) > 40:
                    raise error(errno.ELOOP)
                if target := _target(caller, place):
                    pending += target.split("/")[::-1]
                    trail = [root] if target.startswith("/") else trail
                    continue
            elif status is None and not is_last:
                raise error(errno.ENOENT)
            elif status and pending and (follows or not is_last) and not stat.S_ISDIR(status.st_mode):
                raise error(errno.ENOTDIR)
            trail.append(place)
        return trail[-1]._replace(is_diverted=is_diverted)

    def _start(self, caller: Caller, folder: int) -> Place:
        link = "cwd" if folder == calls.AT_FDCWD else f"fd/{folder}"
        try:
            name = os.readlink(path := f"{caller.proc}/{link}")
        except FileNotFoundError:
            raise error(errno.EBADF) from None
        return Place(name, name, caller.hold_folder(link) if os.path.isdir(path) else path)


def place_of_descriptor(caller: Caller, descriptor: int) -> Place | None:
    """Where its file is on the disk, whatever the view shows. None if it is closed, or has no name."""
    link = f"{caller.proc}/fd/{descriptor}"
    if not os.path.lexists(link) or not (name := _target(caller, Place(link, link, link))):
        return None
    return Place(name, name, f"{caller.proc}/root{name}") if name.startswith("/") else None


def _target(caller: Caller, link: Place) -> str:
    """Empty for a descriptor of something that has no name, such as a pipe."""
    if link.name in ("/proc/self", "/proc/thread-self"):
        return str(caller.thread)
    target = os.readlink(link.path)
    is_nameless = link.name.startswith("/proc/") and (":[" in target or target.endswith(" (deleted)"))
    return "" if is_nameless else target
