"""Reads a user's text file, however their editor saved it."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from trainquake.errors import BadInput


def read_text(path: Path, limit: int, legacy: bool = False) -> str:
    """With `legacy`, bytes that are not UTF-8 are taken for Windows-1252, as spreadsheets write it."""
    try:
        with path.open("rb") as file:
            raw = file.read(limit + 1)
    except OSError as error:
        raise BadInput(f"cannot be read: {error.strerror}") from None
    if len(raw) > limit:
        raise BadInput(f"is larger than the limit of {limit // 1_000_000} MB")
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        if not legacy:
            line = raw.count(b"\n", 0, error.start) + 1
            raise BadInput(f"line {line} is not UTF-8; save the file as UTF-8") from None
        text = raw.decode("cp1252", errors="replace")
    return re.sub(r"\r\n?", "\n", text)
