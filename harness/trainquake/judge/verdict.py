"""The one rule that combines verdicts: of a run's checks, of the tries of `resume`, or of many runs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

RunVerdict = Literal["pass", "fail", "inconclusive"]


def overall(verdicts: Iterable[str]) -> RunVerdict:
    """What was seen to go wrong did go wrong, and what was not judged could hide anything."""
    seen = set(verdicts)
    if "fail" in seen:
        return "fail"
    return "inconclusive" if seen & {"inconclusive", "not reached"} else "pass"
