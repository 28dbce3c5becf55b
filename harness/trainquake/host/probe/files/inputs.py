"""Fingerprints the code, data and packages that a rank has used, which key the baseline cache."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import sys
from types import ModuleType
from typing import Any

from trainquake.host.protocol import variable_marks
from trainquake.host.protocol.settings import SETTINGS

_READ_WHOLE = 16 << 20
_COMPILER_CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": "",
    "TRITON_CACHE_DIR": "~/.triton",
    "TORCH_EXTENSIONS_DIR": "~/.cache/torch_extensions",
}
#: What launchers and shells set anew for each run.
_VOLATILE = re.compile(r"_|OLDPWD|SHLVL|(MASTER|TORCHELASTIC|TRAINQUAKE|SLURM|PMIX?)_.*")


class InputFingerprint:
    def __init__(self) -> None:
        self._invocation = _invocation()
        self._agent = os.path.dirname(os.environ["TRAINQUAKE_AGENT"])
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
        # The controller accounts for trainquake's own code.
        agent = self._agent
        stdlib = os.path.dirname(os.__file__)
        passed_over = (
            "/proc/",
            "/sys/",
            "/dev/",
            agent + "/",
            stdlib + "/",
            SETTINGS.run_dir + "/",
            *_compiler_caches(),
        )
        summary = hashlib.sha256(os.fsencode(sys.version + self._invocation))
        for path in sorted(paths):
            # A system's packages are inside the standard library's folder.
            if not path.endswith(".pyc") and ("-packages/" in path or not path.startswith(passed_over)):
                with contextlib.suppress(OSError, ValueError):
                    summary.update(_contents(path))
        for folder in filter(os.path.isdir, sys.path):
            with contextlib.suppress(OSError):
                for name in sorted(os.listdir(folder)):
                    if name.endswith(".dist-info"):
                        summary.update(name.encode())
        return summary.hexdigest()


def _invocation() -> str:
    """A command's arguments and variables as they reach the trainer, which a wrapper script may have set."""
    if "TRAINQUAKE_GIVEN" not in os.environ:
        return ""
    given, marks = set(os.environ["TRAINQUAKE_GIVEN"].split()), variable_marks(os.environ)
    changed = [f"{name}={os.environ[name]}" for name in sorted(marks) if marks[name] not in given]
    text = repr(
        [sys.orig_argv, [each for each in changed if not _VOLATILE.fullmatch(each.partition("=")[0])]]
    )
    agent = os.path.dirname(os.environ["TRAINQUAKE_AGENT"])
    return text.replace(SETTINGS.run_dir, "").replace(agent, "")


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
    # Thousands of installed files are imported, and reading them would hold up the first step.
    if status.st_size > _READ_WHOLE or "-packages/" in path:
        return os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}")
    with open(path, "rb") as file:
        return os.fsencode(os.path.basename(path)) + hashlib.sha256(file.read()).digest()
