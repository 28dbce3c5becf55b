"""Reads a user's text file, however their editor saved it."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path

import charset_normalizer

from trainquake.errors import BadInput

#: No file is valid in both, since UTF-16 needs its byte order mark.
UNICODE = ("utf_8", "utf_16")


def read_text(path: Path, limit: int, encodings: Sequence[str] = UNICODE) -> str:
    """The file's text with "\\n" for line ends, in whichever of these encodings fits best."""
    try:
        with path.open("rb") as file:
            raw = file.read(limit + 1)
    except OSError as error:
        raise BadInput(f"cannot be read: {error.strerror}") from None
    if len(raw) > limit:
        raise BadInput(f"is larger than the limit of {limit // 1_000_000} MB")
    # With no threshold, text is never refused for looking unlike prose.
    text = charset_normalizer.from_bytes(raw, cp_isolation=list(encodings), threshold=math.inf).best()
    if text is None:
        raise BadInput("is not UTF-8 text; save it as UTF-8")
    return re.sub(r"\r\n?", "\n", str(text))
