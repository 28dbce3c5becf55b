"""`check` and `report` on a day of 256 ranks, against the time that decoding its history takes."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
from generated import generate
from targets import leave, report

from trainquake.history.events import AnyEvent

#: A shared machine's speed drifts by half within minutes, so each ratio is a median of rounds.
ROUNDS = 5


def decoding(folder: Path) -> float:
    """Line by line into typed events, with the quickest decoder that we know of, keeping none."""
    decode, began = msgspec.json.Decoder(AnyEvent).decode, time.perf_counter()
    with (folder / "history.jsonl").open("rb") as file:
        for line in file:
            decode(line)
    return time.perf_counter() - began


def parsing(folder: Path) -> float:
    began = time.perf_counter()
    with (folder / "history.jsonl").open("rb") as file:
        for line in file:
            json.loads(line)
    return time.perf_counter() - began


def command(*words: object) -> tuple[float, float]:
    """Its seconds and its peak memory in MB, start-up and all."""
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "trainquake", *map(str, words)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, "the generated run has to pass"
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def ratio(these: Sequence[float], those: Sequence[float]) -> float:
    return statistics.median(this / that for this, that in zip(these, those, strict=True))


def main(parent: Path, count: int) -> None:
    large, small = parent / "large", parent / "small"
    generate(large)
    generate(small, steps=864, faults=48)
    sizes = [(folder / "history.jsonl").stat().st_size for folder in (large, small)]
    report("the history", sizes[0] / 1e6, " MB")
    report("decoding it with json", parsed := parsing(large), " s")
    growth = sizes[0] / sizes[1]
    for name in ("check", "report"):
        rounds = [(decoding(large), *command(name, large), *command(name, small)) for _ in range(count)]
        decoded, seconds, memory, few_seconds, little_memory = zip(*rounds, strict=True)
        report("decoding it with msgspec", statistics.median(decoded), " s")
        report(f"{name}, over decoding with msgspec", ratio(seconds, decoded), "×", most=3)
        report(f"{name}, over decoding with json", statistics.median(seconds) / parsed, "×")
        report(f"{name}, memory", max(memory), " MB", most=2000)
        for what, much, little in (("time", seconds, few_seconds), ("memory", memory, little_memory)):
            grown = ratio(much, little) / growth
            report(f"{name}, growth of {what} from a tenth, over the history's", grown, "×", most=1)
    report("the page", (large / "report.html").stat().st_size / 1e6, " MB", most=5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().rounds)
    leave()
