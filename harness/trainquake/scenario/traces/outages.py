"""What a trace comes down to."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


@dataclass
class Outage:
    #: Seconds from the start of the trace.
    start: float
    node: str
    end: float | None = None


class Change(NamedTuple):
    time: float
    node: str
    up: bool


def paired(changes: Iterable[Change], replaced: bool) -> list[Outage]:
    """Match each fall with a rise: the same node's; or if nodes are `replaced`, that of any new one."""
    outages = []
    down: dict[str, collections.deque[Outage]] = collections.defaultdict(collections.deque)
    for change in sorted(changes, key=lambda change: change.time):
        waiting = down["" if replaced else change.node]
        if not change.up:
            outages.append(Outage(change.time, change.node))
            waiting.append(outages[-1])
        elif waiting:
            outage = next((each for each in waiting if each.node == change.node), waiting[0])
            outage.end = change.time
            waiting.remove(outage)
    return outages
