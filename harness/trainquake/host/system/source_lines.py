"""Picks from a stack the line that a user would look at."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

_PYTHONS_OWN = re.compile(r"^<|/lib/python3[\d.]*/(?!(site|dist)-packages/)|/trainquake/host/(?!workloads)")
S3_CLIENTS = "aiobotocore|boto3|botocore|fsspec|s3fs|s3transfer|smart_open"
_PLUMBING = re.compile(rf"-packages/(torch|safetensors|numpy|typing_extensions|{S3_CLIENTS})\b")
_RANKS_LINE = re.compile(r"(\[rank\d+\]: )?(.*)")
_FRAME = re.compile(r'\s+File "(.+)", line (\d+)')
_ERROR = re.compile(r"([A-Za-z_][\w.]*(?:Error|Exception))(?::(.*))?")
#: Such as StopIteration or botocore's NoSuchKey. It counts only right below a frame.
_ANY_ERROR = re.compile(r"((?:\w+\.)*[A-Z][a-z]\w*)(?::(.*))?")


def user_line(stack: Sequence[str]) -> str:
    """`stack` has each frame as "file:line", innermost first. A framework's line follows the user's own."""
    frames = [each for each in stack if not _PYTHONS_OWN.search(each)]
    own = next((each for each in frames if "-packages/" not in each), "")
    inner = next((each for each in frames if not _PLUMBING.search(each)), frames[0] if frames else "")
    lines = [os.path.basename(own), inner.rpartition("-packages/")[2] if inner != own else ""]
    return ", through ".join(filter(None, lines))


def error_in(output: Sequence[str]) -> str:
    """The exception that ended a process, as "KeyError in train.py:7: 'step'", or nothing."""
    # torch puts its rank before each line, and several ranks' lines may be mixed.
    lines = [(match[1], match[2]) for line in output if (match := _RANKS_LINE.fullmatch(line))]
    first = next((rank for rank, line in lines if _FRAME.match(line)), None)
    stack: list[str] = []
    found = previous = ""
    for line in (line for rank, line in lines if rank == first):
        if frame := _FRAME.match(line):
            stack.insert(0, f"{frame[1]}:{frame[2]}")
        elif stack and (
            error := _ERROR.fullmatch(line) or (previous[:1] == " " and _ANY_ERROR.fullmatch(line))
        ):
            if "ChildFailedError" in error[1]:
                break
            where, said = user_line(stack), (error[2] or "").strip()[:200]
            found = f"{error[1].rpartition('.')[2]}{f' in {where}' * bool(where)}{': ' * bool(said)}{said}"
            stack = []
        previous = line
    return found
