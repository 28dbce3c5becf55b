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
_COMPILER_CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": "",
    "TRITON_CACHE_DIR": "~/.triton",
    "TORCH_EXTENSIONS_DIR": "~/.cache/torch_extensions",
}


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
            *_compiler_caches(),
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


def _compiler_caches() -> list[str]:
    """What is in them follows from the code, and differs from run to run with autotuning."""
    # Inductor sets its own variable, once it has chosen a folder.
    folders = [os.environ.get(name) or default for name, default in _COMPILER_CACHES.items()]
    paths = [os.path.join(os.path.abspath(os.path.expanduser(folder)), "") for folder in folders if folder]
    # One that has the job inside it, as /tmp may, would hide the job's own files.
    job = (os.path.join(os.getcwd(), ""), *map(os.path.abspath, sys.argv[:1]))
    return [path for path in paths if not any(each.startswith(path) for each in job)]


def _contents(path: str) -> bytes:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        return b""
    if status.st_size > _READ_WHOLE:
        return os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}")
    with open(path, "rb") as file:
        return os.fsencode(os.path.basename(path)) + hashlib.sha256(file.read()).digest()
