"""The pauses between advances of the surviving lineage."""

from __future__ import annotations

import bisect
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from trainquake.history.model import Commit
from trainquake.history.records import Records
from trainquake.history.recoveries import Recovery
from trainquake.host.protocol import Component, is_service


@dataclass
class Stall:
    after: Commit
    until: float
    #: Its length while enough replicas were able to train, less the usual interval.
    seconds: float
    #: What did not count, for want of such replicas or of a service.
    excused: float
    #: Whether the job ever advanced again.
    ended: bool


class Spans:
    """Stretches of time, in order and apart."""

    def __init__(self, spans: Iterable[tuple[float, float]]) -> None:
        self.spans: list[tuple[float, float]] = []
        for start, end in sorted(spans):
            if self.spans and start <= self.spans[-1][1]:
                self.spans[-1] = (self.spans[-1][0], max(end, self.spans[-1][1]))
            else:
                self.spans.append((start, end))

    def overlap(self, start: float, end: float) -> float:
        total, index = 0.0, bisect.bisect_right(self.spans, start, key=lambda span: span[1])
        while index < len(self.spans) and self.spans[index][0] < end:
            total += min(end, self.spans[index][1]) - max(start, self.spans[index][0])
            index += 1
        return total


def usual_interval(surviving: list[Commit], recoveries: list[Recovery]) -> float:
    """The median time between commits while no fault or recovery was under way."""
    disrupted = Spans((recovery.injection.start, recovery.until) for recovery in recoveries)
    pairs = itertools.pairwise(commit.t for commit in surviving)
    quiet = [end - start for start, end in pairs if not disrupted.overlap(start, end)]
    return statistics.median(quiet) if quiet else 0.0


def stalls(records: Records, surviving: list[Commit], recoveries: list[Recovery], end: float) -> list[Stall]:
    usual, excused = usual_interval(surviving, recoveries), _too_few_able(records, recoveries)
    if records.ending is not None and records.ending.reason == "job-ended":
        # What a job does after its last round, such as saving a model, is no stall.
        last_rounds = (rank.rounds[-1] for rank in records.ranks if rank.rounds)
        end = min(end, max(((each.ended or each.started).t for each in last_rounds), default=end))
    found = []
    for commit, following in itertools.zip_longest(surviving, surviving[1:]):
        until = following.t if following else end
        if (pause := until - commit.t - usual) > 0:
            uncounted = min(pause, excused.overlap(commit.t, until))
            found.append(Stall(commit, until, pause - uncounted, uncounted, following is not None))
    return found


def _too_few_able(records: Records, recoveries: list[Recovery]) -> Spans:
    """When nothing could have committed: a service was out, or too many replicas were."""
    spans, changes = [], []
    for recovery in recoveries:
        injection = recovery.injection
        if not is_service(injection.component):
            for start, end in _unable_to_train(records, recovery):
                changes += [(start, 1, injection.component), (end, -1, injection.component)]
        elif injection.fault.fatal:
            later = (each.listening for each in records.attempts[injection.component].values())
            spans.append(
                (injection.start, min((t for t in later if t and t > injection.start), default=math.inf))
            )
        elif injection.fault.blocks:
            spans.append((injection.start, injection.end))
    spare = records.plan.job.replicas - records.plan.min_replicas
    disruptions: Counter[Component] = Counter()
    for (time, change, replica), (following, _, _) in itertools.pairwise(
        sorted(changes, key=lambda each: each[:2])
    ):
        disruptions[replica] += change
        if len(+disruptions) > spare and time < following:
            spans.append((time, following))
    return Spans(spans)


def _unable_to_train(records: Records, recovery: Recovery) -> Iterator[tuple[float, float]]:
    """While the fault lasts, while its victim is down, and during its first heal. Not while it waits."""
    injection, ranks_so_far = recovery.injection, records.first_ranks[recovery.injection.component]
    until = recovery.until
    yield injection.start, min(injection.end, until)
    # A victim may also die of a fault that is not fatal.
    ends = [rank.ended.t for rank in ranks_so_far if rank.ended and injection.start <= rank.ended.t < until]
    for down in [injection.start] * injection.fault.fatal + ends:
        yield (
            down,
            min([until, *(rank.ready.t for rank in ranks_so_far if rank.ready and rank.joined.t > down)]),
        )
    heals = (
        each
        for rank in ranks_so_far
        for each in rank.behind
        if each.healed and injection.start < each.started.t < until
    )
    if (first := next(heals, None)) and first.healed:
        yield first.started.t, min(first.healed.t, until)
