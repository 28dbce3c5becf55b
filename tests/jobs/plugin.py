"""A user's plug-in, with faults that work and faults that are wrong."""

import os
import signal
from pathlib import Path
from typing import Literal

import trainquake
from trainquake import History, Injection, Seconds


@trainquake.check("weights-stay-small")
def weights_stay_small(history: History) -> None:
    for step in history.steps:
        for rank in step.ranks:
            assert rank.metrics["norm"] < 100, (
                f"the norm is {rank.metrics['norm']:.0f} on replica {rank.replica}"
            )


@trainquake.fault("pause")
def pause(injection: Injection, note: str, mistake: Literal["", "no-proof", "crash", "undo"] = ""):
    if mistake == "crash":
        raise KeyError("oops")
    pids = injection.pids
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    print("this must not reach the channel", flush=True)
    try:
        yield (
            None
            if mistake == "no-proof"
            else f"stopped {len(pids)} <processes> of replica {injection.replica}"
        )
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
        Path(note).write_text("undone")
    if mistake == "undo":
        raise SystemExit(1)


@trainquake.fault("scale-weights", where="rank")
def scale_weights(injection, factor: float = 1.0, unused: Seconds = 1.0):
    assert factor, "a mistake of the plug-in's"
    for tensor in injection.parameters:
        tensor.data.mul_(factor)
    tensors, optimizers = len(injection.parameters), len(injection.optimizers)
    return f"{tensors} tensors of {optimizers} optimizer scaled after {unused} s"


@trainquake.fault("abort", where="rank", fatal=True)
def abort(injection):
    injection.landed(f"rank {injection.rank} calls _exit")
    os._exit(7)


@trainquake.fault("note-in-rank", where="rank", blocks=False)
def note_in_rank(injection, note: str):
    yield "in force"
    Path(note).write_text("undone")
