"""Which check catches each of the mistakes in `planted_trainer.py`, and which of them loss parity would
miss.
"""

import dataclasses
import os
import sys
import tempfile
from pathlib import Path

from targets import leave, report

import trainquake
from trainquake import CollectiveError, Expect, Job, Kill, Scenario
from trainquake.scenario.workloads import WORKLOADS

BUGS = {
    "ddp": [
        "model left out of healing",
        "optimizer left out of healing",
        "scheduler left out of healing",
        "position left out of healing",
        "one layer not healed",
        "healed through half precision",
        "heal takes too long",
        "divided by all replicas, present or not",
        "summed and not averaged",
        "one replica's update lost",
        "sent in half precision",
        "optimizer stepped after an aborted step",
        "scheduler stepped after an aborted step",
        "gradient kept after an aborted step",
        "crashes on an aborted step",
        "seed differs by replica",
        "one shard for all",
    ],
    "diloco": [
        "optimizer left out of healing",
        "outer momentum lost in healing",
        "one replica's update lost",
    ],
    "local-sgd": ["divided by all replicas, present or not"],
}


def run(folder: Path, sync: str, bug: str) -> trainquake.Run:
    job = Job(
        workload="planted",
        sync=sync,
        sync_every=2,
        steps=40,
        # The others go on without the victim for a while.
        restart_delay="1s",
        options={"bug": bug, "layers": 1, "batch": 16},
        env={"PYTHONPATH": str(Path(__file__).parent)},
        timeouts={"heartbeat": "700ms", "collective": "1s", "join": "1500ms"},
    )
    faults = [
        CollectiveError(target="replica:0", at_step=5),
        Kill(target="replica:2", at_step=15, when="after-recovery"),
    ]
    # A mistake that shows with no fault is in the job's own baseline too, as it would be for a user.
    expect = Expect(max_recovery="4s" if bug == "heal takes too long" else "30s")
    return trainquake.run(
        Scenario(job=job, faults=faults, expect=expect),
        out=folder,
        profile=trainquake.Profile(baseline_runs=1),
    )


def main(parent: Path) -> None:
    llama = WORKLOADS["tiny-llama"]

    def options(job: Job, folder: Path) -> dict[str, object]:
        own = dict(job.options)
        return {
            "bug": own.pop("bug"),
            **llama.resolve_options(job.model_copy(update={"options": own}), folder),
        }

    WORKLOADS["planted"] = dataclasses.replace(llama, module="planted_trainer", resolve_options=options)
    os.environ["TRAINQUAKE_CACHE"] = str(parent / "cache")
    print("| Mistake | Sync | Caught by | Loss parity |\n|---|---|---|---|")
    caught = alone = healthy = 0
    for sync, bugs in BUGS.items():
        healthy += run(parent / sync, sync, "none").verdict == "pass"
        for number, bug in enumerate(bugs):
            checks = run(parent / f"{sync}-{number}", sync, bug).checks
            failed = [name for name, check in checks.items() if check.verdict == "fail"]
            parity = {"fail": "catches it", "pass": "misses it"}.get(
                checks["loss-parity"].verdict, "inconclusive"
            )
            print(
                (
                    f"| {bug} | {sync} |"
                    f" {', '.join(each for each in failed if each != 'loss-parity')} | {parity} |"
                ),
                flush=True,
            )
            caught, alone = caught + bool(failed), alone + ("loss-parity" in failed)
    report("the same trainer with no mistake passes, in sync modes", healthy, least=len(BUGS))
    report("mistakes caught", caught, least=sum(map(len, BUGS.values())))
    report("caught by loss parity", alone)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
    leave()
