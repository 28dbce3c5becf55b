"""What the guard of older files costs a job: part of `make bench`.

One script times the same operations alone and inside a run, in turns, and the medians are compared.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import trainquake

ROUNDS = 5
JOB = """
import json, os, sys, time
own, seconds = sys.argv[1], {}

def timed(name, work, count=1):
    began = time.perf_counter()
    for number in range(count):
        work(number)
    seconds[name] = (time.perf_counter() - began) / count

def make_and_delete(folder):
    return lambda number: (open(f"{folder}/{os.getpid()}", "w").close(), os.unlink(f"{folder}/{os.getpid()}"))

def read(number):
    open(os.__file__, "rb").close()

timed("open a file to read it", read, 2000)
timed("make and delete a file in /dev/shm", make_and_delete("/dev/shm"), 500)
open("older.log", "a").close()
timed("open a file to read it, with a private copy in the view", read, 2000)
timed("import torch, with a private copy in the view", lambda number: __import__("torch"))
import torch
data = torch.utils.data.TensorDataset(torch.zeros(16_000, 3, 32, 32), torch.zeros(16_000))
loader = torch.utils.data.DataLoader(data, 32, num_workers=1)
timed("500 batches from a loader's worker", lambda number: sum(1 for batch in loader))
json.dump(seconds, open(f"{own}/seconds.json", "w"))
"""


def main() -> None:
    alone, guarded = [], []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "older.log").touch()
        command = [sys.executable, "-c", JOB]
        # It never trains, so a torchft job's probe stays out of the figures.
        job = trainquake.Job(command=[*command, "{run_dir}"], replicas=1, folder=folder)
        for number in range(ROUNDS):
            subprocess.run([*command, folder], cwd=folder, check=True)
            alone.append(json.loads(Path(folder, "seconds.json").read_text()))
            run = trainquake.run(trainquake.Scenario(job=job), out=Path(folder, f"run-{number}"))
            guarded.append(json.loads((run.run_dir / "seconds.json").read_text()))
    for name in alone[0]:
        before, after = (statistics.median(times[name] for times in kind) for kind in (alone, guarded))
        print(
            f"{name}: {before * 1e3:.3f} ms alone, and {after * 1e3:.3f} ms in a run ({after / before:.2f}x)"
        )


if __name__ == "__main__":
    main()
