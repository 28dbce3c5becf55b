"""Which names and which files the run has created. All others are the user's."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import tempfile
import time
from collections.abc import Iterator

from trainquake.host.guard.view import Place, error, key_of
from trainquake.host.protocol.messages import GuardFiles
from trainquake.host.system.files import birth_time, find, is_inside


class CreatedFiles:
    def __init__(self, settings: GuardFiles) -> None:
        self._settings = settings
        #: A link for each name that was made outside the run's folders, which holds that name.
        self._names = os.path.join(settings.state, "names")
        #: An entry for each file of the run's that has several names.
        self._linked = os.path.join(settings.state, "linked")
        #: By device, how far its clock is ahead of this machine's.
        self._skews: dict[int, float] = {}
        for folder in (self._names, self._linked):
            os.makedirs(folder, exist_ok=True)

    def is_in_own_folder(self, location: str) -> bool:
        own = self._settings.run_dir, self._settings.private
        return any(is_inside(location, folder) for folder in own)

    def has_name(self, place: Place, status: os.stat_result) -> bool:
        """Whether it may be deleted or replaced."""
        if self.is_in_own_folder(place.location) or os.path.lexists(self.entry(place)):
            return True
        # These hold no data, and the calls that make them are not seen.
        if stat.S_ISSOCK(status.st_mode) or stat.S_ISFIFO(status.st_mode):
            return self._is_recent(place, status, status.st_mtime)
        if not self._settings.has_other_machines:
            return False
        if born := birth_time(place.path):
            return self._is_recent(place, status, born / 1e9)
        is_checkpoint = is_inside(place.location, self._settings.checkpoint_folder)
        return is_checkpoint and self._is_recent(place, status, status.st_mtime)

    def has_content(self, place: Place, status: os.stat_result) -> bool:
        """Whether it may be changed in place. A name of the run's may be a hard link to an older file."""
        if not self.has_name(place, status):
            return False
        is_alone = status.st_nlink <= 1 or stat.S_ISDIR(status.st_mode)
        return is_alone or os.path.lexists(os.path.join(self._linked, _identity(place.path)))

    def entry(self, place: Place) -> str:
        """It is of one name and one inode, so what another program puts there is not taken for the run's."""
        return os.path.join(self._names, key_of(f"{_identity(place.path)} {place.location}"))

    def created(self, place: Place) -> None:
        if not self.is_in_own_folder(place.location):
            with contextlib.suppress(FileExistsError):
                os.symlink(place.location, self.entry(place))

    def forget(self, entry: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(entry)

    def gets_another_name(self, place: Place) -> None:
        with contextlib.suppress(FileExistsError):
            os.symlink(place.location, os.path.join(self._linked, _identity(place.path)))

    def created_names(self) -> Iterator[str]:
        """Those that still stand for what the run has put there."""
        for entry in os.scandir(self._names):
            with contextlib.suppress(OSError):
                name = os.readlink(entry)
                if self.entry(Place(name, name, name)) == entry.path:
                    yield name

    def _is_recent(self, place: Place, status: os.stat_result, moment: float) -> bool:
        """Whether that is since the run began. A file server stamps files by its own clock."""
        if status.st_dev not in self._skews:
            try:
                before = time.time()
                with tempfile.TemporaryFile(dir=os.path.dirname(place.path)) as file:
                    self._skews[status.st_dev] = os.fstat(file.fileno()).st_mtime - before
            except OSError:
                return False
        return moment - self._skews[status.st_dev] > self._settings.began


def _identity(path: str) -> str:
    if (file := find(path)) is None:
        raise error(errno.ENOENT)
    return key_of(repr(file.identity))
