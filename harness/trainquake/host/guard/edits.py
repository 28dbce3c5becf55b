"""Overwrites, deletes and moves files in the job's view, and leaves the older ones as they are."""

from __future__ import annotations

import errno
import os
import re
import shutil
import stat
from collections.abc import Iterator

from trainquake.host.guard.caller import Caller
from trainquake.host.guard.ownership import CreatedFiles
from trainquake.host.guard.view import Place, PrivateView
from trainquake.host.protocol.messages import GuardFiles
from trainquake.host.system import linux
from trainquake.host.system.files import is_inside

#: The most that is copied for one call.
_LARGEST_COPY = 2 * 10**9
#: SQLite's and DuckDB's.
_JOURNAL = re.compile(r"(.*[^/])(-journal|-wal|-shm|\.wal)", re.DOTALL)
_MOVE_IT = "have the job write under {run_dir}, or move that file away"


class Refusal(Exception):
    """The job cannot be given a private view of this change, and has to be stopped."""

    def __init__(self, action: str, name: str, reason: str) -> None:
        self._action, self._name, self._reason = action, name, reason

    def sentence(self, where: str) -> str:
        return (
            f"the job was stopped {where}, before it could {self._action} {self._name},"
            f" which this run did not create: {self._reason}"
        )


class Edits:
    """Those of one call. Any may raise `Refusal`."""

    def __init__(
        self, settings: GuardFiles, view: PrivateView, ownership: CreatedFiles, caller: Caller
    ) -> None:
        self._settings, self._view, self._owned, self._caller = settings, view, ownership, caller
        self._copied = 0

    def private_copy(
        self, place: Place, status: os.stat_result, keeps_content: bool, is_a_log: bool = False
    ) -> Place:
        is_our_link = self._owned.has_name(place, status)
        if not (is_our_link or is_a_log or status.st_size == 0):
            self.require_a_view("overwrite", place)
        copy = place if is_our_link else self._slot(place)
        draft = os.path.join(os.path.dirname(copy.path), f".trainquake-{os.urandom(6).hex()}")
        if keeps_content:
            self.copy(place, draft)
        else:
            open(draft, "xb").close()
            os.chmod(draft, stat.S_IMODE(status.st_mode))
        os.replace(draft, copy.path)
        self._owned.created(copy)
        if not is_our_link:
            self._view.divert(place.name)
        return copy

    def beside_its_database(self, new: Place) -> Place:
        """Where a new file is to go. Whoever next opens an older database would apply a journal beside it."""
        match = _JOURNAL.fullmatch(new.path)
        if not match or new.name != new.location or new.status() or not os.path.isfile(match[1]):
            return new
        cut = len(match[2])
        database = Place(new.name[:-cut], new.location[:-cut], match[1])
        if self._owned.has_name(database, os.lstat(database.path)):
            return new
        self._view.divert(new.name)
        return self._view.slot(new.name)

    def replace(self, source: Place, older: Place) -> None:
        self.require_a_view("replace", older)
        self.move(source, self._slot(older))
        self._view.divert(older.name)

    def _slot(self, place: Place) -> Place:
        slot = self._view.slot(place.name)
        os.makedirs(os.path.dirname(slot.path), exist_ok=True)
        return slot

    def require_a_view(self, action: str, place: Place) -> None:
        """Python checks its bytecode against the source, so it cannot be misled by an older copy."""
        if place.name.endswith(".pyc"):
            return
        if self._settings.needs_real_checkpoints and is_inside(place.name, self._settings.checkpoint_folder):
            reason = "this run's faults need the job's checkpoints to be really in checkpoint_folder"
            raise Refusal(action, place.name, f"{reason}; name an empty folder, or one under {{run_dir}}")
        if not self._caller.has_the_library():
            reason = (
                "no private copy can be shown to a program that is statically linked or lacks LD_PRELOAD"
                if self._settings.has_library
                else "to be shown a private copy, the job needs a C compiler where trainquake runs"
            )
            raise Refusal(action, place.name, f"{reason}; {_MOVE_IT}")

    def is_wholly_ours(self, place: Place) -> bool:
        """Another program may have put a file into a folder of the run's."""
        if self._owned.is_in_own_folder(place.location):
            return True
        return all(self._owned.has_name(inner, status) for inner, status in _tree(place))

    def remove(self, place: Place) -> None:
        """A folder has to be empty in the view."""
        if self.is_wholly_ours(place):
            entry = self._owned.entry(place)
            (os.rmdir if stat.S_ISDIR(os.lstat(place.path).st_mode) else os.unlink)(place.path)
            self._owned.forget(entry)
        else:
            self.require_a_view("delete", place)
            self._view.divert(place.name)

    def move(self, source: Place, new: Place) -> None:
        """What is not the run's gets a second name, and its first is hidden."""
        status = os.lstat(source.path)
        if self.is_wholly_ours(source):
            entries = [self._owned.entry(inner) for inner, _ in _tree(source)]
            try:
                os.rename(source.path, new.path)
            except OSError as problem:
                if not self.is_the_views_doing(problem, source, new):
                    raise
                # These are the run's own data, so their size is no reason to stop it.
                if new.status():
                    self.remove(new)
                shutil.move(source.path, new.path)
            for entry in entries:
                self._owned.forget(entry)
            for inner, _ in _tree(new):
                self._owned.created(inner)
            return
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(new.path)
            self._owned.created(new)
            for inner in self._view.children(source):
                self.move(inner, self._view.child(new, os.path.basename(inner.name)))
            os.chmod(new.path, stat.S_IMODE(status.st_mode))
        else:
            try:
                linux.link(source.path, new.path, follows=False)
            except OSError as problem:
                if problem.errno not in (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.EOPNOTSUPP):
                    raise
                self.copy(source, new.path)
            self._owned.created(new)
        self.remove(source)

    def is_the_views_doing(self, problem: OSError, *places: Place) -> bool:
        is_private = any(is_inside(place.location, self._view.private) for place in places)
        return problem.errno == errno.EXDEV and is_private

    def copy(self, source: Place, path: str) -> None:
        self._copied += os.lstat(source.path).st_size
        limit = min(_LARGEST_COPY, shutil.disk_usage(os.path.dirname(path)).free // 2)
        if self._copied > limit:
            reason = (
                f"a private copy would take {self._copied / 1e9:.1f} GB, and the limit is {limit / 1e9:.1f}"
            )
            advice = f"open it read-only if it is only read, or else {_MOVE_IT}"
            raise Refusal("change", source.name, f"{reason}; {advice}")
        shutil.copy2(source.path, path, follow_symlinks=False)


def _tree(top: Place) -> Iterator[tuple[Place, os.stat_result]]:
    """It and all that is really in it, whatever the view hides."""
    status = os.lstat(top.path)
    yield top, status
    if stat.S_ISDIR(status.st_mode):
        for part in os.listdir(top.path):
            yield from _tree(Place(f"{top.name}/{part}", f"{top.location}/{part}", f"{top.path}/{part}"))
