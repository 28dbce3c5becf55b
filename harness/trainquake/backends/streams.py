"""The standard streams of a Python on some host."""

from __future__ import annotations

import collections
import contextlib
import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import Protocol

from trainquake.errors import BackendError
from trainquake.host.protocol.connection import in_background


class Stream(Protocol):
    #: The end of its standard error.
    errors: collections.deque[str]

    def read(self) -> bytes:
        """Some of its output, or nothing once that has ended."""

    def write(self, data: bytes) -> None: ...

    def close(self) -> None:
        """Any thread may call this, which ends a `read`."""


def last_lines() -> collections.deque[str]:
    return collections.deque(maxlen=10)


def keep_lines(errors: collections.deque[str], raw: bytes) -> None:
    errors.extend(filter(None, map(str.strip, raw.decode(errors="replace").splitlines())))


class ProcessStream:
    def __init__(self, argv: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        self.errors = last_lines()
        pipe = subprocess.PIPE
        try:
            # Its own session keeps Ctrl-C from reaching it before the controller has recorded the end.
            self.process = subprocess.Popen(
                argv, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True
            )
        except OSError as error:
            raise BackendError(f"cannot run {argv[0]}: {error.strerror}") from None
        self._error_reader = in_background(self._read_errors)

    def read(self) -> bytes:
        assert self.process.stdin is not None and self.process.stdout is not None
        if self.process.stdout.closed:
            return b""
        if not (data := os.read(self.process.stdout.fileno(), 1 << 18)):
            self._error_reader.join(1)
            self.close()
            self.process.stdout.close()
            self.process.stdin.close()
        return data

    def write(self, data: bytes) -> None:
        assert self.process.stdin is not None
        left = memoryview(data)
        while left:
            left = left[self.process.stdin.write(left) :]

    def close(self) -> None:
        self.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)

    def _read_errors(self) -> None:
        assert self.process.stderr is not None
        with open(self.process.stderr.fileno(), "rb", closefd=False) as stream, self.process.stderr:
            for line in stream:
                keep_lines(self.errors, line)
