"""Finds settings that are each valid alone, but wrong or unwise together."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from trainquake.errors import BadInput
from trainquake.scenario.faults import Fault
from trainquake.scenario.models import Expect, Job
from trainquake.words import counted, seconds


def refuse_mismatches(job: Job, faults: list[Fault], expect: Expect) -> None:
    problems = []
    floors = {"job.min_replicas": job.min_replicas, "expect.min_participants": expect.min_participants}
    for key, floor in floors.items():
        if floor is not None and floor > job.replicas:
            has = counted(job.replicas, "replica")
            problems.append((key, f"is {floor}, but the job has {has}; lower it or raise job.replicas"))
    for index, fault in enumerate(faults):
        for noun, number, size, key in (
            ("replica", fault.aim.replica, job.replicas, "replicas"),
            ("rank", fault.aim.rank, job.ranks_per_replica, "ranks_per_replica"),
        ):
            if number is not None and size is not None and number >= size:
                fix = f"use 0 to {size - 1}, or raise job.{key}"
                problems.append((f"faults[{index}].target", f"there is no {noun} {number} of {size}; {fix}"))
    if problems:
        raise BadInput(problems=problems)


def join_warning(join: float, collective: float) -> str:
    return (
        f"job.timeouts.join ({seconds(join)}) is not above the collective timeout ({seconds(collective)}):"
        " a bystander still waiting in a collective will be dropped from the quorum"
    )


def warnings(
    job: Job, faults: list[Fault], expect: Expect, first_due: Mapping[int, float | None]
) -> Iterator[str]:
    yield from _timeout_warnings(job, expect)
    for index, fault in enumerate(faults):
        at = first_due.get(index)
        too_late = (fault.at_step or 0) > (job.steps or float("inf")) or (at or 0) > (job.duration or at or 0)
        if index not in first_due or too_late:
            yield f"faults[{index}] is not due before the job ends, so the run will be inconclusive"


def _timeout_warnings(job: Job, expect: Expect) -> Iterator[str]:
    timeouts = job.timeouts
    assert timeouts.join and timeouts.heartbeat and timeouts.run
    if timeouts.collective and timeouts.join <= timeouts.collective:
        yield join_warning(timeouts.join, timeouts.collective)
    if timeouts.heartbeat < 0.3:
        yield (
            f"job.timeouts.heartbeat ({seconds(timeouts.heartbeat)}) leaves little room:"
            " torchft beats every 0.1 s, so a busy machine will evict healthy replicas"
        )
    for name, wait in (("heartbeat", timeouts.heartbeat), ("join", timeouts.join)):
        if timeouts.quorum and timeouts.quorum <= wait:
            yield (
                f"job.timeouts.quorum ({seconds(timeouts.quorum)}) is not above {name} ({seconds(wait)}):"
                " survivors will give up before the lighthouse drops a lost replica"
            )
    if expect.max_stall <= timeouts.heartbeat:
        yield (
            f"expect.max_stall ({seconds(expect.max_stall)}) is not above job.timeouts.heartbeat"
            f" ({seconds(timeouts.heartbeat)}): losing a replica stalls the others for that long"
        )
    if expect.max_recovery <= job.restart_delay:
        yield f"job.restart_delay ({seconds(job.restart_delay)}) uses up all of expect.max_recovery"
    if job.duration and timeouts.run <= job.duration:
        yield f"job.timeouts.run ({seconds(timeouts.run)}) will end the run before job.duration is over"
    for name, value in (("collective", timeouts.collective), ("quorum", timeouts.quorum)):
        if job.command and value and value % 1:
            yield f"job.timeouts.{name} is rounded up: torchft's variables take whole seconds"
