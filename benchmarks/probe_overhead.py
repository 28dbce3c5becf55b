"""A step's time with the probe and digests on, against a twin process with no probe."""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path

from targets import leave, report

import trainquake
from trainquake import Expect, Job, Scenario
from trainquake.backends.warm import IMPORT_ENV
from trainquake.scenario.plan import make_plan

#: Otherwise page faults make two equal processes differ by up to a tenth, either way.
STEADY_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(1 << 25), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
#: The same two processes keep a difference of a percent or two, so many pairs are started.
PAIRS_OF_PROCESSES = 64
#: The probe's cost is fixed, so the hardest step is the shortest that the target covers: 50 ms and a margin.
STEP = 0.055
#: 83 million weights, and a small batch, which makes the digests' share large.
LARGE = {"dim": 768, "layers": 14, "heads": 12, "batch": 2}


def steps(
    options: dict[str, int], first: str = "plain", borrower: str = "probed", count: int = 50
) -> list[tuple[float, float]]:
    """Each step's seconds without the probe, and with it."""
    settings = make_plan(Scenario(job=Job(replicas=1, options=options))).workload_settings
    with tempfile.TemporaryDirectory() as folder:
        answer, script = Path(folder, "pairs.json"), Path(__file__).with_name("taking_turns.py")
        command = [sys.executable, str(script), json.dumps(settings), str(answer), first, borrower]
        # With a length, the probe may sample a large model's digests.
        job = Job(command=[*command, count], replicas=1, steps=count + 1, env=IMPORT_ENV | STEADY_MALLOC)
        scenario = Scenario(job=job, expect=Expect(skip=["loss-parity"]))
        trainquake.run(scenario, out=Path(folder, "run")).assert_passed()
        return list(json.loads(answer.read_text()))


def plain_step(runs: list[list[tuple[float, float]]]) -> float:
    return statistics.median(plain for run in runs for plain, _ in run)


def measure(pairs: int) -> list[list[tuple[float, float]]]:
    batch = 144
    # A step is not quite proportional to its batch, hence the second try.
    for _ in range(2):
        batch = round(batch * STEP / plain_step([steps({"batch": batch})]))
    # Neither starting second, which is a little faster, nor a lighthouse may favour one kind.
    ways = list(itertools.product(("plain", "probed"), repeat=2))
    runs = []
    for _ in range(pairs // len(ways)):
        runs += (latest := [steps({"batch": batch}, *way) for way in ways])
        # A shared machine's speed drifts, and would take the step's length with it.
        batch = round(batch * STEP / plain_step(latest))
    return runs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=PAIRS_OF_PROCESSES, help="a multiple of 4")
    runs = measure(parser.parse_args().pairs)
    report("a step with no probe", 1000 * plain_step(runs), " ms", least=50)
    added = [100 * statistics.median(probed / plain - 1 for plain, probed in run) for run in runs]
    report("what the probe adds", statistics.mean(added), "%", most=2)
    report("its standard error", statistics.stdev(added) / len(added) ** 0.5, "%")
    # By totals, since a median would leave out the steps that have a digest.
    large = [pair for first in ("plain", "probed") for pair in steps(LARGE, first, count=42)]
    extra = [probed - plain for plain, probed in large]
    usual = statistics.mean(plain for plain, _ in large)
    report("a step of the large model", usual, " s")
    report("what the probe adds to it", 100 * statistics.mean(extra) / usual, "%", most=2)
    report("its standard error", 100 * statistics.stdev(extra) / len(extra) ** 0.5 / usual, "%")
    leave()
