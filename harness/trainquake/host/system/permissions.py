"""A job may make its files read-only, or unreadable. Their owner may undo that, and root need not."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator


@contextlib.contextmanager
def permitted(path: str, bits: int) -> Iterator[None]:
    """Meanwhile the file has those of its owner's permissions, if it is this user's. No link is followed."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            if status.st_mode & bits != bits and status.st_uid == os.geteuid() and os.geteuid() != 0:
                # By descriptor, since the file may have another name by the end.
                descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
                undo.callback(os.close, descriptor)
                if os.path.samestat(status, os.fstat(descriptor)):
                    handle = f"/proc/self/fd/{descriptor}"
                    os.chmod(handle, stat.S_IMODE(status.st_mode) | bits)
                    undo.callback(_restore, handle, status.st_mode | bits, status.st_mode)
        yield


def _restore(path: str, ours: int, before: int) -> None:
    with contextlib.suppress(OSError):
        # The job may have set another mode meanwhile.
        if os.stat(path).st_mode == ours:
            os.chmod(path, stat.S_IMODE(before))


def remove_tree(folder: str | os.PathLike[str]) -> None:
    """With its read-only folders. No file's mode is changed, since a file may have a name elsewhere."""
    if os.path.lexists(folder):
        _open_up(folder)
        shutil.rmtree(folder)


def empty(folder: str | os.PathLike[str]) -> None:
    """The same, but for the folder itself."""
    if os.path.islink(folder):
        os.unlink(folder)
    elif os.path.isdir(folder):
        _open_up(folder)
        for entry in list(os.scandir(folder)):
            (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)


def _open_up(folder: str | os.PathLike[str]) -> None:
    waiting = [] if os.path.islink(folder) else [os.fspath(folder)]
    while waiting:
        path = waiting.pop()
        if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
            os.chmod(path, stat.S_IRWXU)
        with os.scandir(path) as entries:
            waiting += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
