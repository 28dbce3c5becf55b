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
    oldest_first: collections.deque[Outage] = collections.deque()
    for change in sorted(changes, key=lambda change: change.time):
        if not change.up:
            outages.append(outage := Outage(change.time, change.node))
            down[change.node].append(outage)
            oldest_first.append(outage)
            continue
        for waiting in (down[change.node], oldest_first)[: 1 + replaced]:
            while waiting and waiting[0].end is not None:
                waiting.popleft()
            if waiting:
                waiting.popleft().end = change.time
                break
    return outages
