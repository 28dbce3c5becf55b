"""What a check returns."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from trainquake.history.store import Verdict

_MOST_EVIDENCE = 200


class Finding(msgspec.Struct, kw_only=True):
    name: str = ""
    verdict: Verdict
    summary: str
    evidence: list[str] = []
    #: What the check measured, for programs to read.
    figures: dict[str, Any] = {}
    #: For a failure, a few words that are the same wherever it fails in the same way.
    cause: str = ""
    #: For a user's own check, the file that declares it.
    plugin: str = ""


class Problem(NamedTuple):
    cause: str
    text: str


def finding(
    verdict: Verdict, summary: str, evidence: Iterable[str] = (), *, cause: str = "", **figures: Any
) -> Finding:
    lines = list(evidence)
    if len(lines) > _MOST_EVIDENCE:
        lines[_MOST_EVIDENCE:] = [f"... and {len(lines) - _MOST_EVIDENCE:,} more lines"]
    return Finding(verdict=verdict, summary=summary, evidence=lines, figures=figures, cause=cause)


def first_of(problems: list[str]) -> str:
    return problems[0] + (f" (and {len(problems) - 1:,} more)" if len(problems) > 1 else "")
