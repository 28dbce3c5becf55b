"""The thread of the job that has made a call, and the line of Python that led to it."""

from __future__ import annotations

import contextlib
import errno
import faulthandler
import functools
import os
import re
import shlex
import time
from collections.abc import Callable
from pathlib import Path

from trainquake.host.guard import LIBRARY
from trainquake.host.system import linux
from trainquake.host.system.source_lines import user_line

#: `interposer.h` has the same number, and never blocks that signal.
_SIGNAL = 60
_DUMP = "trainquake-stack"
_FRAME = re.compile(r'File "(.+)", line (\d+)')


def dump_stack_on_request() -> None:
    """Called as any Python of the job starts."""
    with contextlib.suppress(AttributeError, OSError):
        faulthandler.register(_SIGNAL, os.memfd_create(_DUMP), all_threads=False)


class Caller:
    def __init__(self, thread: int) -> None:
        self.thread = thread
        self.proc = f"/proc/{thread}"
        self._folders: list[int] = []

    def hold_folder(self, link: str) -> str:
        """A path to its "root", "cwd" or "fd/3" that works until `close`, even if it is killed meanwhile."""
        self._folders.append(os.open(f"{self.proc}/{link}", os.O_PATH))
        return f"/proc/self/fd/{self._folders[-1]}/."

    def close(self) -> None:
        while self._folders:
            os.close(self._folders.pop())

    @functools.cached_property
    def _status(self) -> str:
        with open(f"{self.proc}/status", "rb", buffering=0) as file:
            return file.read(1024).decode("latin-1")

    def _field(self, name: str) -> list[str]:
        return self._status.partition(f"\n{name}:")[2].partition("\n")[0].split()

    @property
    def umask(self) -> int:
        return int((self._field("Umask") or ["22"])[0], 8)

    @property
    def owner(self) -> tuple[int, int]:
        """The user and the group of what it creates."""
        return int(self._field("Uid")[-1]), int(self._field("Gid")[-1])

    def has_the_library(self) -> bool:
        maps = Path(self.proc, "maps")
        if f"/{LIBRARY}".encode() in maps.read_bytes():
            return True
        if not maps.read_bytes():
            raise ProcessLookupError(errno.ESRCH, "the caller has been killed")
        return False

    def describe(self, let_signals_in: Callable[[], None]) -> str:
        """Where in the job it is, as "at train.py:7". `let_signals_in` is called once it has a signal."""
        with contextlib.suppress(OSError, IndexError):
            if line := self._line(let_signals_in):
                return f"at {line}"
        try:
            words = os.fsdecode(Path(self.proc, "cmdline").read_bytes()).rstrip("\0").split("\0")
        except OSError:
            return "in a process that has ended"
        program, parent = f"in `{shlex.join(words)[:200]}`", self
        with contextlib.suppress(OSError, IndexError):
            while (pid := int(parent._field("PPid")[0])) not in (0, os.getpid()):
                if line := (parent := Caller(pid))._line(lambda: None):
                    return f"{program}, started at {line}"
        return program

    def _line(self, let_signals_in: Callable[[], None]) -> str:
        for descriptor in Path(self.proc, "fd").iterdir():
            with contextlib.suppress(OSError):
                if os.readlink(descriptor).startswith(f"/memfd:{_DUMP}"):
                    break
        else:
            return ""
        linux.signal_thread(int(self._field("Tgid")[0]), self.thread, _SIGNAL)
        let_signals_in()
        text, deadline = "", time.monotonic() + 3
        while time.monotonic() < deadline:
            time.sleep(0.05)
            before, text = text, descriptor.read_text(errors="replace")
            if text and text == before:
                break
        return user_line([f"{file}:{line}" for file, line in _FRAME.findall(text)])
