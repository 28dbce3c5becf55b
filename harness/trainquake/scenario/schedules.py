"""Turns an entry of `faults` into its occurrences."""

from __future__ import annotations

import itertools
import math
import os
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainquake.errors import BadInput
from trainquake.scenario.faults import Fault
from trainquake.scenario.traces import Outage, read_trace
from trainquake.words import counted, seconds

#: An outage is replayed for at least this long, however short it was or however far it is compressed.
SHORTEST_OUTAGE = 0.2


@dataclass
class Entry:
    """One entry's occurrences. It has its own streams, so editing one entry leaves the others alone."""

    fault: Fault
    seed: str
    time_scale: float
    replicas: int
    max_down: int | None
    outages: list[Outage] = field(default_factory=list)
    #: What came of a trace or a failure rate.
    note: str = ""

    def prepare(self, folder: Path) -> None:
        fault = self.fault
        if fault.per_node_day and fault.mean_gap:
            self.note = f"{fault.nodes:,} nodes fail once in {seconds(fault.mean_gap)} on average"
        if fault.trace is None:
            return
        path = folder / os.path.expanduser(fault.trace)
        try:
            outages = read_trace(path, fault.trace_unit, fault.trace_dates)
        except BadInput as error:
            raise error.inside(path) from None
        takes_lengths = any(getattr(each, "duration", None) == "trace" for each, _ in fault.choices)
        if takes_lengths and all(outage.end is None for outage in outages):
            fix = 'name a column "end" or "duration", or give the fault a duration of its own'
            raise BadInput(f"says of no outage when it ended; {fix}", str(path))
        nodes = sorted({outage.node for outage in outages})
        self.note = (
            f"{path.name}: {counted(len(outages), 'fault')} on {counted(len(nodes), 'node')}"
            f" in {seconds(outages[-1].start)}"
        )
        self._stream("nodes").shuffle(nodes)
        self._replica_of = {node: index % self.replicas for index, node in enumerate(nodes[: fault.nodes])}
        self.outages = [outage for outage in outages if outage.node in self._replica_of]
        if len(self.outages) < len(outages):
            self.note += f"; {len(self.outages):,} on the {len(self._replica_of):,} nodes chosen"

    def occurrences(self, horizon: float) -> Iterator[dict[str, Any]]:
        """The fields of each, in order. Those of a repeating trigger stop short of `horizon`."""
        if self.fault.trace is not None:
            return self._replay(horizon)
        return self._bursts(horizon)

    def _stream(self, use: str) -> random.Random:
        return random.Random(f"{self.seed}/{use}")

    def _draws(self) -> Iterator[dict[str, Any]]:
        draws, weights = self._stream("draws"), [weight for _, weight in self.fault.choices]
        kinds = self._stream("kinds")
        while True:
            yield {"draw": draws.getrandbits(32), "choice": kinds.choices(range(len(weights)), weights)[0]}

    def _times(self, horizon: float) -> Iterator[float | None]:
        fault = self.fault
        if fault.at_step is not None or fault.at is not None:
            return iter([None if fault.at is None else fault.at / self.time_scale])
        if fault.every is not None:
            times: Iterator[float] = (number * fault.every for number in itertools.count(1))
        else:
            assert fault.mean_gap is not None
            clock, rate = self._stream("times"), 1 / fault.mean_gap
            times = itertools.accumulate(clock.expovariate(rate) for _ in itertools.count())
        scaled = (time / self.time_scale for time in times)
        return itertools.islice(itertools.takewhile(lambda time: time < horizon, scaled), fault.count)

    def _bursts(self, horizon: float) -> Iterator[dict[str, Any]]:
        fault, dice = self.fault, self._stream("bursts")
        for at, fields in zip(self._times(horizon), self._draws(), strict=False):
            yield {"at": at, **fields}
            size = fault.burst if fault.burst and dice.random() < (fault.burst_chance or 1) else 1
            for place in range(1, size):
                lag = dice.uniform(0, fault.burst_within or 0) / self.time_scale
                if at is None or at + lag < horizon:
                    yield {"at": None if at is None else at + lag, **fields, "place": place}

    def _replay(self, horizon: float) -> Iterator[dict[str, Any]]:
        choices, kept = self.fault.choices, []
        #: The latest occurrence on each replica, and when it leaves the replica free.
        latest: dict[int, tuple[dict[str, Any], float]] = {}
        merged = capped = 0
        due = [outage for outage in self.outages if outage.start / self.time_scale < horizon][
            : self.fault.count
        ]
        for outage, fields in zip(due, self._draws(), strict=False):
            at, replica = outage.start / self.time_scale, self._replica_of[outage.node]
            fault = choices[fields["choice"]][0]
            occurrence, end = {"at": at, "replica": replica, **fields}, at + fault.lasts
            if getattr(fault, "duration", None) == "trace":
                # An outage that never ended in the trace lasts as long as the trace.
                until = self.outages[-1].start if outage.end is None else outage.end
                end = max(at + SHORTEST_OUTAGE, min(until / self.time_scale, horizon))
                occurrence["duration"] = end - at
            if replica in latest and at <= latest[replica][1]:
                merged += 1
                earlier, free = latest[replica]
                if "duration" in earlier and "duration" in occurrence:
                    earlier["duration"] = max(free, end) - earlier["at"]
                    latest[replica] = earlier, max(free, end)
                continue
            if len(latest) >= (self.max_down or math.inf):
                latest = {each: last for each, last in latest.items() if at <= last[1]}
            if len(latest) >= (self.max_down or math.inf):
                capped += 1
            else:
                latest[replica] = occurrence, end
                kept.append(occurrence)
        self.note += f"; {len(kept):,} replayed"
        for count, why in (
            (merged, "fell on a replica that was down already"),
            (capped, "left out by schedule.max_down"),
            (len(self.outages) - len(due), "beyond the job's end or the count"),
        ):
            self.note += f", {count:,} {why}" if count else ""
        return iter(kept)
