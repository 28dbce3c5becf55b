"""Estimates how long a real night takes, from the plans of its tests. Exits 1 if it would not fit."""

from __future__ import annotations

import argparse
import json
import math
import sys
from typing import NamedTuple

import workflow
from plans import plan_the_suites

from trainquake.scenario.faults import Fault
from trainquake.scenario.plan import Plan
from trainquake.scenario.timeouts import PATIENCES_FOR_A_LOST_HOST

#: Assumptions, in seconds, since neither has been measured on a GPU. A start includes compiling.
START, STEP = 90.0, 0.1


class Night(NamedTuple):
    """In minutes."""

    tests: float
    #: With an empty cache. On later nights the cache spares most of them.
    baselines: float


def hold_up(plan: Plan, fault: Fault, start: float) -> float:
    """From a fault until its victim is back, if every timeout that it can meet runs out."""
    lasts = 0.0 if math.isinf(fault.lasts) else fault.lasts
    if not fault.blocks:
        return lasts
    if fault.kind == "rccl-hang":
        lasts = 0.0
    noticed = PATIENCES_FOR_A_LOST_HOST * plan.job.monarch.patience * (fault.kind == "host-loss")
    dies = fault.fatal or fault.kind in ("exception", "oom", "gpu-error", "rccl-error")
    dies |= getattr(fault, "group", "") == "ranks"
    restart = (noticed + plan.job.restart_delay + start) * dies
    return lasts + plan.timeout("collective") + plan.timeout("join") + restart


def training_time(plan: Plan, start: float, step: float) -> float:
    job = plan.job
    waits = [hold_up(plan, plan.fault_of(index), start) for index in range(len(plan.occurrences))]
    if job.duration is None:
        return (job.steps or 0) * (job.sync_every or 1) * step + sum(waits)
    # Timed faults overlap the training, unless they have to queue.
    return max(job.duration + max(waits, default=0), sum(waits) / (plan.schedule.max_down or len(waits) or 1))


def estimate(plans: list[Plan], start: float = START, step: float = STEP) -> Night:
    tests = baselines = 0.0
    cached: dict[str, float] = {}
    for plan in plans:
        length = training_time(plan, start, step)
        tests += start + length
        # Survivors train on through a fault, so a baseline has to be as long as the longest test of its kind.
        shape = plan.job.model_dump(
            include={"replicas", "ranks_per_replica", "sync", "sync_every", "options"}
        )
        if length > cached.get(key := json.dumps([shape, plan.seed]), 0):
            cached[key] = length
            baselines += plan.profile.baseline_runs * (start + length)
    return Night(tests / 60, baselines / 60)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", type=float, default=START, help="seconds for a replica to start")
    parser.add_argument("--step", type=float, default=STEP, help="seconds for a step")
    args = parser.parse_args()
    plans = [each.plan for each in plan_the_suites(workflow.ROOT / workflow.profile()) if each.plan]
    night, limit = estimate(plans, args.start, args.step), workflow.minutes_for_the_suites()
    print(f"{len(plans)} tests, if a start takes {args.start:g} s and a step {args.step:g} s:")
    print(f"{night.tests:.0f} min, and {night.baselines:.0f} min of baselines with an empty cache.")
    print(f"The workflow allows {limit} min.")
    sys.exit(sum(night) > limit)


if __name__ == "__main__":
    main()
