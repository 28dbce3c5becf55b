"""Estimates how long a real night takes, from the plans of its tests. Exits 1 if it is over six hours."""

from __future__ import annotations

import argparse
import heapq
import json
import math
import sys
from collections import deque
from typing import NamedTuple

import workflow
from plans import plan_the_suites

from trainquake.runs.baselines import may_do_without, seeds_of
from trainquake.scenario.faults import Fault
from trainquake.scenario.plan import Plan
from trainquake.scenario.timeouts import PATIENCES_FOR_A_LOST_HOST

#: Assumptions, in seconds, since neither has been measured on a GPU. A start includes compiling.
START, STEP = 90.0, 0.1
#: Seconds around each job: making and removing its hosts, judging it, and writing its reports.
OVERHEAD = 15.0
MINUTES_IN_A_NIGHT = 360


class Night(NamedTuple):
    """In minutes."""

    tests: float
    #: With an empty cache, and with every seed that a test may need.
    baselines: float
    #: When each test ends, with some side by side.
    ends: list[float]

    @property
    def length(self) -> float:
        return max(self.ends)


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


def job_time(plan: Plan, start: float, step: float) -> float:
    return OVERHEAD + start + training_time(plan, start, step)


def baselines_of(plan: Plan) -> int:
    return 0 if "loss-parity" in plan.expect.skip or may_do_without(plan) else len(seeds_of(plan))


def estimate(plans: list[Plan], start: float = START, step: float = STEP) -> Night:
    """`plans` are in pytest's order."""
    cached: dict[str, float] = {}
    jobs = []
    for plan in plans:
        # Survivors train on through a fault, so a baseline has to be as long as the longest test of its kind.
        length = job_time(plan, start, step)
        shape = plan.job.model_dump(
            include={"replicas", "ranks_per_replica", "sync", "sync_every", "options"}
        )
        baselines = baselines_of(plan) * (length > cached.get(key := json.dumps([shape, plan.seed]), 0))
        if baselines:
            cached[key] = length
        jobs.append([length / 60] * (1 + baselines))
    gpus = [plan.job.replicas * plan.hosts_per_replica * plan.gpus_per_host for plan in plans]
    ends = side_by_side(jobs, gpus, len(plans[0].profile.docker.gpus or ()), workflow.workers())
    return Night(sum(own[0] for own in jobs), sum(sum(own[1:]) for own in jobs), ends)


def side_by_side(jobs: list[list[float]], gpus: list[int], free: int, workers: int) -> list[float]:
    """When each test ends. Its jobs run in turn, each as soon as its GPUs are free."""
    left, ends, now = [deque(own) for own in jobs], [0.0] * len(jobs), 0.0
    pending = deque(range(len(jobs)))
    # xdist gives a worker its next test before it starts on the present one.
    held = [deque(pending.popleft() for _ in range(min(2, len(pending)))) for _ in range(workers)]
    waiting, running = [worker for worker in range(workers) if held[worker]], list[tuple[float, int]]()
    while waiting or running:
        for worker in list(waiting):
            if gpus[test := held[worker][0]] <= free:
                free -= gpus[test]
                waiting.remove(worker)
                heapq.heappush(running, (now + left[test].popleft(), worker))
        now, worker = heapq.heappop(running)
        free += gpus[test := held[worker][0]]
        if not left[test]:
            ends[held[worker].popleft()] = now
            held[worker].extend([pending.popleft()] if pending else [])
        waiting += [worker] if held[worker] else []
    return ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", type=float, default=START, help="seconds for a replica to start")
    parser.add_argument("--step", type=float, default=STEP, help="seconds for a step")
    parser.add_argument("--each", action="store_true", help="show each test")
    args = parser.parse_args()
    tests = {
        each.test: each.plan for each in plan_the_suites(workflow.ROOT / workflow.profile()) if each.plan
    }
    night = estimate(list(tests.values()), args.start, args.step)
    for (name, plan), end in zip(tests.items(), night.ends, strict=True) if args.each else ():
        print(f"{job_time(plan, args.start, args.step) / 60:5.1f} min, done by {end:3.0f}: {name}")
    print(f"{len(tests)} tests, if a start takes {args.start:g} s and a step {args.step:g} s:")
    print(f"{night.tests:.0f} min, and {night.baselines:.0f} min of baselines with an empty cache.")
    print(f"With tests side by side, the night takes {night.length:.0f} min, of {MINUTES_IN_A_NIGHT}.")
    sys.exit(night.length > MINUTES_IN_A_NIGHT)


if __name__ == "__main__":
    main()
