"""Healthy jobs under random faults that torchft survives. Any verdict but a pass is a false alarm."""

import argparse
import random
import shutil
import tempfile
from pathlib import Path

from targets import leave, report

import trainquake
from trainquake import Job, Scenario
from trainquake.search.space import Space

MODES = (
    ("ddp", 1, {}),
    ("diloco", 1, {}),
    ("local-sgd", 1, {}),
    ("diloco", 1, {"fragments": 2, "fragment_sync_delay": 1}),
    ("ddp", 2, {}),
    ("diloco", 2, {}),
)


def main(runs: int, first_seed: int, parent: Path) -> None:
    alarms, gaps, faults_landed = 0, [0.0], 0
    for seed in range(first_seed, first_seed + runs):
        dice, (sync, ranks, options) = random.Random(seed), MODES[seed % len(MODES)]
        timeouts = {"heartbeat": "700ms", "collective": "1s", "join": "1500ms"}
        job = Job(
            replicas=3,
            ranks_per_replica=ranks,
            min_replicas=2,
            sync=sync,
            sync_every=4,
            steps=20,
            options={"layers": 1, **options},
            timeouts=timeouts,
        )
        space = Space(job)
        # One at a time, and the lighthouse's host stays: docs/known-defects.md has what comes of the others.
        cells = [
            each
            for each in space.cells
            if each.overlap == "alone" and (each.role, each.variant.kind) != ("lighthouse", "host-loss")
        ]
        faults = [
            fault for _ in range(2) for fault in space.episode(dice.choice(cells), dice.choice, 4).faults
        ]
        run = trainquake.run(Scenario(job=job, faults=faults), out=parent / f"seed-{seed}")
        gaps.append(run.checks["exact-replay"].figures.get("gap", 0.0))
        faults_landed += sum(fault.landed for fault in run.faults)
        if run.verdict == "pass":
            shutil.rmtree(run.folder)
        else:
            alarms += 1
            print(f"{run.folder}: {run.verdict}: {run.summary}", flush=True)
    report("faults landed", faults_landed)
    report("the widest gap of a replay", max(gaps))
    report(f"false alarms in {runs} runs", alarms, most=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    main(**vars(parser.parse_args()), parent=Path(tempfile.mkdtemp(prefix="false-alarms-")))
    leave()
