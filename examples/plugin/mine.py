"""An example plug-in: one check, and one fault.

Hosts import this file too, so it imports nothing but trainquake and the standard library.
"""

import subprocess
import sys
from collections.abc import Iterator

import trainquake


@trainquake.check("loss-does-not-jump")
def loss_does_not_jump(history: trainquake.History) -> str:
    """After a fault, no step's loss is half as high again as it was before that fault."""
    if not history.faults:
        raise trainquake.NotApplicable("no fault landed")
    for fault in history.faults:
        before = [step.loss for step in history.steps if step.time < fault.start and step.loss]
        after = [step for step in history.steps if step.time > fault.start]
        if not (before and after):
            raise trainquake.Inconclusive(f"there is no loss on one side of {fault.kind}")
        for step in after:
            assert step.loss is not None and step.loss < 1.5 * before[-1], (
                f"the loss is {step.loss} at step {step.number}, and was {before[-1]} before {fault.kind}"
            )
    return f"the loss did not jump after any of the {len(history.faults)} faults"


@trainquake.fault("busy-neighbour", blocks=False)
def busy_neighbour(injection: trainquake.Injection, processes: int = 1) -> Iterator[str]:
    """Other processes keep CPUs of the victim's host busy."""
    spin = [sys.executable, "-S", "-c", "print(flush=True)\nwhile True: pass"]
    neighbours = [subprocess.Popen(spin, stdout=subprocess.PIPE) for _ in range(processes)]
    try:
        if not all(each.stdout and each.stdout.readline() for each in neighbours):
            raise trainquake.Inconclusive("a busy process did not start")
        # What is yielded is the proof. The function goes on from here when the fault's duration is over.
        yield f"pids {[each.pid for each in neighbours]} are spinning beside replica {injection.replica}"
    finally:
        for each in neighbours:
            each.kill()
            each.communicate()
