"""Finds settings that are each valid alone, but wrong or unwise together."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from trainquake.errors import BadInput
from trainquake.scenario.faults import Fault
from trainquake.scenario.faults.network import NetworkFault
from trainquake.scenario.models import Expect, Job
from trainquake.scenario.timeouts import PATIENCES_FOR_A_LOST_HOST
from trainquake.wire import LIGHTHOUSE
from trainquake.words import counted, seconds

#: Linux sends a lost segment again at least this often.
_LONGEST_BACK_OFF = 120.0


def refuse_mismatches(job: Job, faults: list[Fault], expect: Expect, max_down: int | None) -> None:
    problems = []
    counts = {"job.min_replicas": job.min_replicas, "expect.min_participants": expect.min_participants}
    counts |= {f"faults[{index}].burst": fault.burst for index, fault in enumerate(faults)}
    for key, count in counts.items():
        if count is not None and count > job.replicas:
            has = counted(job.replicas, "replica")
            problems.append((key, f"is {count}, but the job has {has}; lower it or raise job.replicas"))
    for index, entry in enumerate(faults):
        if entry.when == "trouble" and (index == 0 or faults[index - 1].at_step is None):
            problems.append((f"faults[{index}].when", 'is "trouble", so the entry above it needs at_step'))
        for fault, _ in entry.choices:
            problems += [(f"faults[{index}].{key}", text) for key, text in _misaimed(fault, job, max_down)]
    if problems:
        raise BadInput(problems=dict.fromkeys(problems))


def _misaimed(fault: Fault, job: Job, max_down: int | None) -> Iterator[tuple[str, str]]:
    aim, far = fault.aim, fault.named_replicas if isinstance(fault, NetworkFault) else ()
    for key, noun, number, size, setting in (
        ("target", "replica", max(aim.replicas, default=None), job.replicas, "replicas"),
        ("cut_from", "replica", max(far, default=None), job.replicas, "replicas"),
        ("target", "rank", aim.rank, job.ranks_per_replica, "ranks_per_replica"),
    ):
        if number is not None and size is not None and number >= size:
            yield key, f"there is no {noun} {number} of {size}; use 0 to {size - 1}, or raise job.{setting}"
    if max_down is not None and max(len(aim.group(job.replicas)), fault.burst or 1) > max_down:
        yield (
            "burst" if fault.burst else "target",
            f"takes down more replicas than schedule.max_down, which is {max_down}",
        )
    victim = LIGHTHOUSE if aim.selector == "lighthouse" else min(aim.replicas, default=0)
    if isinstance(fault, NetworkFault) and not far and not fault.others(victim, job.replicas):
        yield "cut_from", "leaves nobody on the other side; aim at fewer replicas"


def join_warning(join: float, collective: float) -> str:
    return (
        f"job.timeouts.join ({seconds(join)}) is not above the collective timeout ({seconds(collective)}):"
        " a bystander still waiting in a collective will be dropped from the quorum"
    )


def warnings(
    job: Job,
    faults: list[Fault],
    expect: Expect,
    first_due: Mapping[int, float | None],
    longest_outage: Mapping[int, float],
) -> Iterator[str]:
    yield from _timeout_warnings(job, expect)
    for index, fault in enumerate(faults):
        for member, _ in fault.choices:
            traced = getattr(member, "duration", None) == "trace"
            lasts = longest_outage.get(index, 0.0) if traced else member.lasts
            yield from (f"faults[{index}]: {text}" for text in _outlasted(member, lasts, job, expect))
        at = first_due.get(index)
        too_late = (fault.at_step or 0) > (job.steps or float("inf")) or (at or 0) > (job.duration or at or 0)
        if index not in first_due or too_late:
            yield f"faults[{index}] is not due before the job ends, so the run will be inconclusive"


def _outlasted(fault: Fault, lasts: float, job: Job, expect: Expect) -> Iterator[str]:
    """The timeouts that will end more than this fault was aimed at."""
    patience, quorum = job.monarch.patience, job.timeouts.quorum
    is_cut, at_lighthouse = isinstance(fault, NetworkFault), fault.target == "lighthouse"
    given_up = PATIENCES_FOR_A_LOST_HOST * patience
    if job.orchestrator == "monarch" and fault.kind == "host-loss" and given_up >= expect.max_recovery:
        yield (
            f"Monarch gives up a lost host after {seconds(given_up)}, by job.monarch.patience,"
            f" which uses up all of expect.max_recovery ({seconds(expect.max_recovery)})"
        )
    # A replica that is silenced for ever is meant to be given up.
    if not fault.blocks or fault.in_rank or (math.isinf(lasts) and not at_lighthouse):
        return
    what = f"{fault.kind} lasts {seconds(lasts)}"
    # Monarch's manager is on the lighthouse's host.
    unheard = at_lighthouse or getattr(fault, "far_side", "all") in ("all", "lighthouse")
    silence = lasts + is_cut * min(lasts, _LONGEST_BACK_OFF)
    if job.orchestrator == "monarch" and not fault.fatal and unheard and silence >= patience:
        back_off = f", or {seconds(silence)} with TCP's back-off" * (lasts < patience)
        outcome = "the whole job" if is_cut and at_lighthouse else "the victim"
        yield (
            f"{what}{back_off}, and job.monarch.patience is {seconds(patience)}:"
            f" Monarch may restart {outcome}. Raise it, unless that is what you are testing"
        )
    left = job.replicas - max(len(fault.aim.group(job.replicas)), fault.burst or 1)
    if quorum and lasts >= quorum and (is_cut or at_lighthouse or left < (job.min_replicas or 1)):
        yield (
            f"{what}, and job.timeouts.quorum is {seconds(quorum)}:"
            " replicas that wait for a quorum meanwhile may give up"
        )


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
