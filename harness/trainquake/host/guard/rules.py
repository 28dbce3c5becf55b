"""Decides on each call: lets it go ahead, carries it out in the job's private view, or stops the job."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import stat
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from trainquake.host.guard import calls
from trainquake.host.guard.caller import Caller
from trainquake.host.guard.calls import Call
from trainquake.host.guard.edits import Edits, Refusal
from trainquake.host.guard.ownership import CreatedFiles
from trainquake.host.guard.view import Place, PrivateView, error, place_of_descriptor
from trainquake.host.protocol.messages import GuardFiles
from trainquake.host.system import linux
from trainquake.host.system.files import is_inside

_RENAME_NOREPLACE = 1


class CarriedOut(NamedTuple):
    """The call has been carried out for the job."""

    error: int = 0
    #: What it has opened. Whoever hands it to the job closes it.
    descriptor: int | None = None


class Rules:
    def __init__(self, settings: GuardFiles) -> None:
        self.settings = settings
        self.view = PrivateView(settings.state, settings.private)
        self.ownership = CreatedFiles(settings)
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Against every other thread and process that has this view."""
        with self._lock:
            fcntl.flock(self.view.table, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(self.view.table, fcntl.LOCK_UN)

    def close(self) -> None:
        """Wait for the call that is being carried out, and begin no other. The process is about to exit."""
        self._lock.acquire()

    def decide(self, caller: Caller, call: Call) -> CarriedOut | None:
        """None lets the call go ahead. Raises `Refusal`."""
        if call.path is None and call.action != "attributes":
            return None
        if call.new_path is None and call.action in ("rename", "link"):
            return None
        try:
            with self.locked(), contextlib.closing(caller):
                answer: CarriedOut | None = getattr(_Decision(self, caller, call), call.action)()
                return answer
        except OSError as problem:
            return CarriedOut(problem.errno or errno.EIO)


class _Decision:
    """One call. Each public method is an action of `calls.py`."""

    def __init__(self, rules: Rules, caller: Caller, call: Call) -> None:
        self._view, self._owned, self._settings = rules.view, rules.ownership, rules.settings
        self._caller, self._call = caller, call
        self._edits = Edits(rules.settings, rules.view, rules.ownership, caller)

    def open(self) -> CarriedOut | None:
        flags, exclusive = self._call.flags, os.O_CREAT | os.O_EXCL
        if flags & os.O_CREAT and _ends_in_a_slash(self._call.path):
            self._source(follows=False)
            raise error(errno.EISDIR)
        place = self._source(follows=not flags & os.O_NOFOLLOW and flags & exclusive != exclusive)
        if _is_the_kernels(place):
            return None
        status = place.status()
        if status is None and flags & os.O_CREAT:
            if self._needs_no_record(place):
                return None
            place = self._edits.beside_its_database(place)
            try:
                with self._creating(place):
                    return CarriedOut(descriptor=os.open(place.path, flags | os.O_EXCL, self._call.mode))
            except FileExistsError:
                # Another program was quicker.
                return self.open()
        if status is None or flags & exclusive == exclusive:
            raise error(errno.EEXIST if status else errno.ENOENT)
        if flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC):
            place = self._writable(place, status, keeps_content=not flags & os.O_TRUNC)
        if not place.is_diverted:
            return None
        # A pipe's open would wait for its other end.
        descriptor = os.open(place.path, flags | os.O_NONBLOCK, self._call.mode)
        os.set_blocking(descriptor, not flags & os.O_NONBLOCK)
        return CarriedOut(descriptor=descriptor)

    def truncate(self) -> CarriedOut | None:
        place = self._source(follows=True)
        if _is_the_kernels(place):
            return None
        place = self._writable(place, os.lstat(place.path), keeps_content=self._call.size > 0)
        return self._on(place, os.truncate, self._call.size)

    def chmod(self) -> CarriedOut | None:
        place = self._source(follows=not self._call.flags & calls.AT_SYMLINK_NOFOLLOW)
        status, mode = os.lstat(place.path), stat.S_IMODE(self._call.mode)
        if _is_the_kernels(place) or self._owned.has_content(place, status):
            return self._on(place, os.chmod, mode)
        if stat.S_ISREG(status.st_mode) and mode != stat.S_IMODE(status.st_mode):
            with contextlib.suppress(Refusal):
                os.chmod(self._edits.private_copy(place, status, keeps_content=True).path, mode)
        return CarriedOut()

    def attributes(self) -> CarriedOut | None:
        """An older file keeps its owner and its times, by which jobs pick their newest checkpoint."""
        call = self._call
        if call.path is None or (not call.path and call.flags & calls.AT_EMPTY_PATH):
            if (place := place_of_descriptor(self._caller, call.folder)) is None:
                return None
        else:
            place = self._source(follows=not call.flags & calls.AT_SYMLINK_NOFOLLOW)
        is_own = _is_the_kernels(place) or self._owned.has_content(place, os.lstat(place.path))
        return None if is_own and not place.is_diverted else CarriedOut()

    def mkdir(self) -> CarriedOut | None:
        place = self._source(follows=False)
        is_slot = place.location == self._view.slot(place.name).location
        if is_slot and not place.status() and os.path.isdir(place.name) and not os.path.islink(place.name):
            # An older folder that the job has emptied and deleted. What is new in it is to be found there.
            self._view.restore(place.name)
            return CarriedOut()
        return self._new_name(place, lambda: os.mkdir(place.path, self._call.mode))

    def symlink(self) -> CarriedOut | None:
        place = self._source(follows=False)
        if _ends_in_a_slash(self._call.path):
            raise error(errno.EEXIST if place.status() else errno.ENOENT)
        return self._new_name(place, lambda: os.symlink(self._call.target or "", place.path))

    def link(self) -> CarriedOut | None:
        source, new = self._source(bool(self._call.flags & calls.AT_SYMLINK_FOLLOW)), self._destination()
        status = os.lstat(source.path)
        # A file that has no name yet is reached by its descriptor's link.
        is_nameless = source.path.startswith("/proc/") and (_is_the_kernels(source) or not self._call.path)
        if not is_nameless and self._owned.has_content(source, status):
            self._owned.gets_another_name(source)

        def link() -> None:
            try:
                linux.link(source.path, new.path, follows=is_nameless)
            except OSError as problem:
                if not self._edits.is_the_views_doing(problem, source, new):
                    raise
                self._edits.copy(source, new.path)

        return self._new_name(new._replace(is_diverted=source.is_diverted or new.is_diverted), link)

    def delete(self) -> CarriedOut | None:
        place = self._source(follows=False)
        if _ends_in_dots(self._call.path) or self._needs_no_record(place):
            return None
        if _ends_in_a_slash(self._call.path) and not stat.S_ISDIR(os.lstat(place.path).st_mode):
            raise error(errno.ENOTDIR)
        self._require_removable(place, as_a_folder=bool(self._call.flags & calls.AT_REMOVEDIR))
        self._edits.remove(place)
        return CarriedOut()

    def rename(self) -> CarriedOut | None:
        source, new = self._source(follows=False), self._destination()
        if _ends_in_dots(self._call.path) or _ends_in_dots(self._call.new_path):
            return None
        if self._needs_no_record(source) and self._needs_no_record(new):
            return None
        status, replaced = os.lstat(source.path), new.status()
        if problem := _error_of_rename(self._call, source, new, stat.S_ISDIR(status.st_mode)):
            raise error(problem)
        if replaced and os.path.samestat(status, replaced):
            return CarriedOut()
        if replaced:
            self._require_removable(new, as_a_folder=stat.S_ISDIR(status.st_mode))
        if not (is_ours := self._edits.is_wholly_ours(source)):
            _require_writable(os.path.dirname(source.path))
            self._edits.require_a_view("move", source)
        if replaced and not self._edits.is_wholly_ours(new):
            self._edits.replace(source, new)
            return CarriedOut()
        entry, new = self._owned.entry(new) if replaced else "", self._edits.beside_its_database(new)
        if replaced and not is_ours:
            self._edits.remove(new)
        self._edits.move(source, new)
        self._owned.forget(entry)
        return CarriedOut()

    def _source(self, follows: bool) -> Place:
        call = self._call
        may_be_empty = call.action != "open" and call.flags & calls.AT_EMPTY_PATH
        if not call.path and not may_be_empty:
            raise error(errno.ENOENT)
        return self._view.resolve(self._caller, call.folder, call.path or "", follows)

    def _destination(self) -> Place:
        if not self._call.new_path:
            raise error(errno.ENOENT)
        return self._view.resolve(self._caller, self._call.new_folder, self._call.new_path, follows=False)

    def _needs_no_record(self, place: Place) -> bool:
        """Not so the private folder: a rename there may cross disks where the job's own paths do not."""
        return not place.is_diverted and is_inside(place.location, self._settings.run_dir)

    def _on(self, place: Place, change: Callable[[str, int], None], argument: int) -> CarriedOut | None:
        if not place.is_diverted:
            return None
        change(place.path, argument)
        return CarriedOut()

    def _new_name(self, place: Place, make: Callable[[], None]) -> CarriedOut | None:
        if self._needs_no_record(place):
            return None
        with self._creating(place):
            make()
        return CarriedOut()

    @contextlib.contextmanager
    def _creating(self, place: Place) -> Iterator[None]:
        """As the caller would."""
        umask = os.umask(self._caller.umask)
        try:
            yield
        finally:
            os.umask(umask)
        if os.geteuid() == 0 and self._caller.owner[0] != 0 and self._call.action != "link":
            os.chown(place.path, *self._caller.owner, follow_symlinks=False)
        self._owned.created(place)

    def _writable(self, place: Place, status: os.stat_result, keeps_content: bool) -> Place:
        if stat.S_ISBLK(status.st_mode):
            raise Refusal("write to", place.name, "it is a whole disk")
        if not stat.S_ISREG(status.st_mode) or self._owned.has_content(place, status):
            return place
        _require_writable(place.path)
        return self._edits.private_copy(place, status, keeps_content, bool(self._call.flags & os.O_APPEND))

    def _require_removable(self, place: Place, as_a_folder: bool) -> None:
        is_folder = stat.S_ISDIR(os.lstat(place.path).st_mode)
        if is_folder != as_a_folder:
            raise error(errno.EISDIR if is_folder else errno.ENOTDIR)
        if is_folder and self._view.children(place):
            raise error(errno.ENOTEMPTY)
        _require_writable(os.path.dirname(place.path))


def _error_of_rename(call: Call, source: Place, new: Place, is_a_folder: bool) -> int:
    """What the kernel would say of these two paths, or 0."""
    if call.flags not in (0, _RENAME_NOREPLACE):
        # As on a file system that cannot exchange two names, such as NFS.
        return errno.EINVAL
    if call.flags and new.status():
        return errno.EEXIST
    if not is_a_folder and (_ends_in_a_slash(call.path) or _ends_in_a_slash(call.new_path)):
        return errno.ENOTDIR
    if source.name == new.name:
        return 0
    if is_inside(new.name, source.name):
        return errno.EINVAL
    return errno.ENOTEMPTY if is_inside(source.name, new.name) else 0


def _require_writable(path: str) -> None:
    if not os.access(path, os.W_OK, effective_ids=True):
        raise error(errno.EROFS if os.statvfs(path).f_flag & os.ST_RDONLY else errno.EACCES)


def _is_the_kernels(place: Place) -> bool:
    return place.location.startswith(("/proc/", "/sys/"))


def _ends_in_a_slash(path: str | None) -> bool:
    return (path or "").endswith("/")


def _ends_in_dots(path: str | None) -> bool:
    """The kernel refuses to delete or rename by such a path."""
    return os.path.basename((path or "").rstrip("/")) in ("", ".", "..")
