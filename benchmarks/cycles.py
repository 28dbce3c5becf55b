"""Kill-and-recover cycles verified per minute, warm against cold under torchrun. And a run's fixed costs."""

import json
import sys
import tempfile
import time
from pathlib import Path

from targets import leave, report

import trainquake
from trainquake import Expect, Job, Kill, Scenario
from trainquake.backends.warm import IMPORT_ENV
from trainquake.scenario.plan import make_plan

TIMEOUTS = {"heartbeat": "700ms", "collective": "1s", "join": "1500ms"}
WARM = Job(replicas=3, min_replicas=2, steps=5, options={"layers": 1}, timeouts=TIMEOUTS)
#: The two have the same checks.
SAME = Expect(skip=["loss-parity", "exact-replay"], max_recovery="2m", max_stall="30s")


def timed(scenario: Scenario, folder: Path) -> tuple[trainquake.Run, float]:
    began = time.perf_counter()
    run = trainquake.run(scenario, out=folder)
    run.assert_passed()
    return run, time.perf_counter() - began


def per_minute(job: Job, cycles: int, folder: Path) -> float:
    """From the first kill to the verdict."""
    kills = [Kill(at_step=3, when="after-recovery") for _ in range(cycles)]
    run, seconds = timed(Scenario(job=job, faults=kills, expect=SAME), folder)
    return 60 * cycles / (seconds - run.faults[0].at)


def outside_training(skip: list[str], folder: Path) -> float:
    job = Job(**WARM.given() | {"steps": None, "duration": "30s"})
    run, seconds = timed(Scenario(job=job, faults=[Kill(every="10s")], expect=Expect(skip=skip)), folder)
    return seconds - (run.result.seconds - run.goodput.lost["start-up"] - run.goodput.lost["stopping"])


def main(parent: Path) -> None:
    settings = json.dumps(make_plan(Scenario(job=WARM)).workload_settings)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "-m",
        "trainquake.host.workloads.tiny_llama.train",
        settings,
    ]
    cold = Job(command=torchrun, replicas=3, min_replicas=2, steps=5, timeouts=TIMEOUTS, env=IMPORT_ENV)
    report("warm", quick := per_minute(WARM, 20, parent / "warm"), " cycles a minute")
    report("cold", slow := per_minute(cold, 4, parent / "cold"), " cycles a minute")
    report("warm over cold", quick / slow, "×", least=4)
    # As in a suite, torch is imported by now. This run goes further than the next, and caches its baselines.
    outside_training(["exact-replay"], parent / "first")
    report("outside training, in a 30 s run", outside_training([], parent / "all") / 0.3, "%", most=10)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
    leave()
