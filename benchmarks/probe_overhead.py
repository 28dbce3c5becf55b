"""A step's time with the probe and digests on, against a twin process with no probe."""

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
#: The same two processes keep a difference of a percent or two, so several pairs are started.
PAIRS_OF_PROCESSES = 4


def steps(batch: int) -> list[tuple[float, float]]:
    """Each step's seconds without the probe, and with it."""
    settings = make_plan(Scenario(job=Job(replicas=1, options={"batch": batch}))).workload_settings
    with tempfile.TemporaryDirectory() as folder:
        answer, script = Path(folder, "pairs.json"), Path(__file__).with_name("taking_turns.py")
        command = [sys.executable, str(script), json.dumps(settings), str(answer)]
        job = Job(command=command, replicas=1, env=IMPORT_ENV | STEADY_MALLOC)
        scenario = Scenario(job=job, expect=Expect(skip=["loss-parity"]))
        trainquake.run(scenario, out=Path(folder, "run")).assert_passed()
        return list(json.loads(answer.read_text())[10:])


if __name__ == "__main__":
    for batch in (144, 432):
        pairs = [pair for _ in range(PAIRS_OF_PROCESSES) for pair in steps(batch)]
        report("a step with no probe", 1000 * statistics.median(plain for plain, _ in pairs), " ms", least=50)
        added = statistics.median(probed / plain for plain, probed in pairs) - 1
        report("what the probe adds", 100 * added, "%", most=2)
    leave()
