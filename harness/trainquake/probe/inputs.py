"""Fingerprints the code, data and packages that a rank has used, which key the baseline cache."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import sys
from types import ModuleType
from typing import Any

_READ_WHOLE = 16 << 20


class Inputs:
    def __init__(self) -> None:
        self._opened: set[str] | None = set()

        # It cannot be removed, and runs whenever a tensor is hashed. A method would cost three times as much.
        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "open" and (opened := self._opened) is not None:
                path, _, flags = arguments
                with contextlib.suppress(Exception):
                    if flags & os.O_ACCMODE == os.O_RDONLY:
                        opened.add(os.path.abspath(os.fsdecode(path)))

        sys.addaudithook(audit)

    def fingerprint(self) -> str:
        paths, self._opened = self._opened or set(), None
        # Lazy modules import more when asked for an attribute.
        files = (
            vars(each).get("__file__") for each in list(sys.modules.values()) if type(each) is ModuleType
        )
        paths.update(file for file in files if isinstance(file, str))
        paths.update(os.path.abspath(word.rpartition("=")[2]) for word in sys.argv)
        # Installed packages count by their versions, and the controller accounts for trainquake's own code.
        agent = os.path.dirname(os.environ["TRAINQUAKE_AGENT"])
        stdlib = os.path.dirname(os.__file__)
        passed_over = (
            "/proc/",
            "/sys/",
            "/dev/",
            agent + "/",
            stdlib + "/",
            os.environ["TRAINQUAKE_RUN"] + "/",
        )
        summary = hashlib.sha256(sys.version.encode())
        for path in sorted(paths):
            if not (path.startswith(passed_over) or path.endswith(".pyc") or "-packages/" in path):
                with contextlib.suppress(OSError, ValueError):
                    summary.update(_contents(path))
        for folder in filter(os.path.isdir, sys.path):
            with contextlib.suppress(OSError):
                for name in sorted(os.listdir(folder)):
                    if name.endswith(".dist-info"):
                        summary.update(name.encode())
        return summary.hexdigest()


def _contents(path: str) -> bytes:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        return b""
    if status.st_size > _READ_WHOLE:
        return os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}")
    with open(path, "rb") as file:
        return os.fsencode(os.path.basename(path)) + hashlib.sha256(file.read()).digest()
