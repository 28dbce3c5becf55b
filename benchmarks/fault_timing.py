"""How late timed faults land, under a real job. Exits 1 if the 99th percentile is over 20 ms."""

from __future__ import annotations

import statistics
import sys
import tempfile
from collections import defaultdict

import trainquake
from trainquake import Expect, Job, Mix, Scenario
from trainquake.history.timeline import Timeline

TARGET = 0.020
#: Short, so that no fault has to wait for its victim to recover from the one before.
KINDS = [
    {"kind": "freeze", "duration": "20ms"},
    {"kind": "slow", "duration": "20ms"},
    {"kind": "partition", "duration": "20ms", "direction": "outbound", "cut_from": "lighthouse"},
    {"kind": "latency", "duration": "120ms", "delay": "1ms"},
]


def percentiles(values: list[float]) -> tuple[float, float]:
    return statistics.median(values), statistics.quantiles(values, n=100, method="inclusive")[98]


def main() -> int:
    faults = [
        Mix(mix=KINDS, every="200ms", target="replica:1"),
        trainquake.Kill(every="7100ms", target="replica:2"),
    ]
    scenario = Scenario(
        job=Job(replicas=3, duration="60s"), faults=faults, expect=Expect(skip=["loss-parity"])
    )
    with tempfile.TemporaryDirectory() as folder:
        records = Timeline.read(trainquake.run(scenario, out=folder).folder).records
    lateness = defaultdict(list)
    for injection in records.injections.values():
        if injection.landed is not None:
            for name in (injection.fault.kind, "all"):
                lateness[name].append(injection.landed.t - records.due[injection.fired.occurrence])
    print(f"{'kind':<12}{'faults':>7}{'median':>10}{'99th':>10}{'worst':>10}")
    for name, values in sorted(lateness.items()):
        figures = "".join(f"{value * 1000:>7.1f} ms" for value in (*percentiles(values), max(values)))
        print(f"{name:<12}{len(values):>7}{figures}")
    print(
        f"{len(records.due) - len(lateness['all'])} more met no packet in their short time, and are left out"
    )
    return int(percentiles(lateness["all"])[1] > TARGET)


if __name__ == "__main__":
    sys.exit(main())
