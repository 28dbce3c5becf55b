"""Reads what `faulthandler` prints."""

from __future__ import annotations

import re
from typing import NamedTuple

_THREAD = re.compile(r"^(?:Current t|T)hread 0x([0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


class DumpedFrame(NamedTuple):
    file: str
    line: int
    function: str


def threads_in(dump: bytes) -> dict[int, list[DumpedFrame]]:
    """Each thread's first stack, by Python's id of the thread. The innermost frame comes first."""
    threads: dict[int, list[DumpedFrame]] = {}
    for thread, lines in _THREAD.findall(dump.decode(errors="replace")):
        # faulthandler escapes all that is not ASCII.
        frames = [
            DumpedFrame(file.encode().decode("unicode_escape", errors="replace"), int(line), function)
            for file, line, function in _FRAME.findall(lines)
        ]
        threads.setdefault(int(thread, 16), frames)
    return threads
