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

if __name__ == "__main__":
    settings = make_plan(Scenario(job=Job(replicas=1, options={"batch": 128}))).workload_settings
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "pairs.json")
        command = [
            sys.executable,
            str(Path(__file__).with_name("taking_turns.py")),
            json.dumps(settings),
            str(answer),
        ]
        scenario = Scenario(
            job=Job(command=command, replicas=1, env=IMPORT_ENV), expect=Expect(skip=["loss-parity"])
        )
        trainquake.run(scenario, out=Path(folder, "run")).assert_passed()
        pairs = json.loads(answer.read_text())[20:]
    report("a step with no probe", 1000 * statistics.median(plain for plain, _ in pairs), " ms", least=50)
    report(
        "what the probe adds",
        100 * (statistics.median(probed / plain for plain, probed in pairs) - 1),
        "%",
        most=2,
    )
    leave()
