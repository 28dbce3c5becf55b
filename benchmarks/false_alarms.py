"""Healthy jobs under random faults that torchft survives. Any verdict but a pass is a false alarm."""

import argparse
import random
import shutil
import tempfile
from pathlib import Path

from targets import leave, report

import trainquake
from trainquake import Expect, Job, Kill, Scenario
from trainquake.explore.search.space import Space
from trainquake.scenario.faults import Fault

MODES = (
    ("ddp", 1, {}),
    ("diloco", 1, {}),
    ("local-sgd", 1, {}),
    ("diloco", 1, {"fragments": 2, "fragment_sync_delay": 1}),
    ("ddp", 2, {}),
    ("diloco", 2, {}),
)
TIMEOUTS = {"heartbeat": "700ms", "collective": "1s", "join": "1500ms"}
TRAINER = Path(__file__).parents[1] / "tests" / "jobs" / "full_trainer.py"
FEATURES = ("dropout", "batch-norm", "ema", "shadow", "frozen", "amp", "accumulation", "epochs", "counter")


def built_in(seed: int, dice: random.Random) -> Scenario:
    sync, ranks, options = MODES[seed // 2 % len(MODES)]
    job = Job(
        replicas=3,
        ranks_per_replica=ranks,
        min_replicas=2,
        sync=sync,
        sync_every=4,
        steps=20,
        options={"layers": 1, **options},
        timeouts=TIMEOUTS,
    )
    return Scenario(job=job, faults=two_faults(job, dice))


def command(seed: int, dice: random.Random) -> Scenario:
    """A user's own trainer, with about two thirds of the features. Every third one resumes from disk."""
    uses = [each for each in FEATURES if dice.random() < 2 / 3]
    words = ["python", str(TRAINER), "--seed={seed}", "--checkpoints={run_dir}/saves", "--uses", *uses]
    words += ["--async-quorum"] * (dice.random() < 0.5)
    job = Job(command=words, replicas=3, min_replicas=2, steps=30, timeouts=TIMEOUTS)
    # Baselines start cold too, so only the jobs that resume get one.
    expect = Expect(skip=["loss-parity"], max_recovery="2m")
    if seed // 2 % 3:
        # This trainer has no process group but torchft's.
        faults = [
            type(each)(**each.given() | {"group": "replicas"}) if hasattr(each, "group") else each
            for each in two_faults(job, dice)
        ]
        return Scenario(job=job, faults=faults, expect=expect)
    kill = Kill(target=f"replica:{dice.randrange(3)}", at_step=dice.randint(6, 24))
    job = Job(**job.given() | {"orchestrator": "checkpoint-restart"})
    return Scenario(job=job, faults=[kill], expect=Expect(loss_tolerance=0.05, max_recovery="2m"))


def two_faults(job: Job, dice: random.Random) -> list[Fault]:
    space = Space(job)
    # One at a time, and the lighthouse's host stays: docs/known-defects.md has what comes of the others.
    cells = [
        each
        for each in space.cells
        if each.overlap == "alone" and (each.role, each.variant.kind) != ("lighthouse", "host-loss")
    ]
    return [fault for _ in range(2) for fault in space.episode(dice.choice(cells), dice.choice, 4).faults]


def main(runs: int, first_seed: int, parent: Path) -> None:
    alarms, gaps, faults_landed = 0, [0.0], 0
    for seed in range(first_seed, first_seed + runs):
        scenario = (command if seed % 2 else built_in)(seed, random.Random(seed))
        run = trainquake.run(scenario, out=parent / f"seed-{seed}")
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
