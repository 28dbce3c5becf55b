"""The controller takes in the events of 1,024 simulated ranks, at a step a second, through 16 real agents."""

import sys
import tempfile
import time
from pathlib import Path

from targets import leave, report

from trainquake import Expect, Job, Scenario
from trainquake.controller.loop import Controller
from trainquake.history import events as ev
from trainquake.history.store import read_history
from trainquake.scenario.plan import make_plan

REPLICAS, RANKS, STEPS = 16, 64, 30

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        answers, folder = Path(scratch, "answers"), Path(scratch, "run")
        answers.mkdir()
        folder.mkdir()
        script, began = Path(__file__).with_name("simulated_ranks.py"), time.monotonic() + 10
        command = [sys.executable, str(script), str(RANKS), str(began), str(STEPS), str(answers)]
        plan = make_plan(
            Scenario(
                job=Job(command=command, replicas=REPLICAS, duration=STEPS),
                expect=Expect(skip=["loss-parity"]),
            )
        )
        used = time.process_time()
        Controller(plan, folder).run()
        used = time.process_time() - used
        steps = sum(
            isinstance(event, ev.StepStarted | ev.Contribution | ev.StepEnded | ev.Digest)
            for event in read_history(folder)
        )
        late = [float(path.read_text()) for path in answers.iterdir()]
    report("events lost", 4 * REPLICAS * RANKS * STEPS - steps, most=0)
    report("replicas that kept pace", sum(each < 1 for each in late), least=REPLICAS)
    report("the latest that any step's events were all sent", max(late), " s into its second")
    report("the controller's CPU, start and stop included", used / STEPS, " of a core", most=0.5)
    leave()
