"""Finds settings that are each valid alone, but wrong or unwise together."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping

from trainquake.errors import BadInput, Unsupported
from trainquake.scenario.faults import Fault
from trainquake.scenario.faults.network import NetworkFault
from trainquake.scenario.faults.trigger import DURING_RECOVERY
from trainquake.scenario.models import Expect, Job
from trainquake.scenario.targets import SERVICES
from trainquake.scenario.timeouts import PATIENCES_FOR_A_LOST_HOST
from trainquake.words import counted, listed, seconds

SAY_OWN = 'for a launcher that starts its own lighthouse and all replicas, set job.orchestrator = "own"'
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
        if entry.when == DURING_RECOVERY and (index == 0 or faults[index - 1].at_step is None):
            problems.append(
                (f"faults[{index}].when", f'is "{entry.when}", so the entry above it needs at_step')
            )
        for fault, _ in entry.choices:
            problems += [(f"faults[{index}].{key}", text) for key, text in misaimed(fault, job, max_down)]
    if job.command and os.path.basename(job.command[0]) == "sbatch" and not job.is_launcher:
        problems.append(
            ("job.command", f"submits a whole job, and is taken for one {job.terms.replica}; {SAY_OWN}")
        )
    if job.ranks and not job.takes("ranks"):
        problems.append(("job.ranks", "needs {ranks} in the command, as in --nproc-per-node={ranks}"))
    if job.takes("ranks") and not job.ranks and job.restart_policy.spreads_crashes:
        problems.append(("job.ranks", "is missing, and the command has {ranks}; give for instance 2,1"))
    if problems:
        raise BadInput(problems=dict.fromkeys(problems))
    for index, entry in enumerate(faults if job.is_launcher else ()):
        for fault, _ in entry.choices:
            if (
                isinstance(fault, NetworkFault)
                or fault.needs_file_operations
                or fault.needs == "rccl"
                or fault.kind == "host-loss"
            ):
                why = (
                    "trainquake has to start the hosts and the ranks for it, and here the job's launcher does"
                )
                raise Unsupported(
                    f'{fault.kind} cannot run under orchestrator = "own": {why}', f"faults[{index}]"
                )


def misaimed(fault: Fault, job: Job, max_down: int | None) -> Iterator[tuple[str, str]]:
    aim, far = fault.aim, fault.named_replicas if isinstance(fault, NetworkFault) else ()
    if problems := list(_of_another_stack(fault, job)):
        yield from problems
        return
    if fault.kind.startswith("bucket-") and not (fault.plugin or job.takes("bucket")):
        yield "kind", f"{fault.kind} needs {{bucket}} in the command, as in s3://{{bucket}}/ck"
    replica = job.terms.replica
    for key, noun, number, size, setting in (
        ("target", replica, max(aim.replicas, default=None), job.replicas, f"{replica}s"),
        ("cut_from", replica, max(far, default=None), job.replicas, f"{replica}s"),
        ("target", "rank", aim.rank, job.ranks_per_replica, "ranks_per_replica"),
    ):
        if number is not None and size is not None and number >= size:
            yield key, f"there is no {noun} {number} of {size}; use 0 to {size - 1}, or raise job.{setting}"
    if max_down is not None and max(len(aim.group(job.replicas)), fault.burst or 1) > max_down:
        yield (
            "burst" if fault.burst else "target",
            f"takes down more replicas than schedule.max_down, which is {max_down}",
        )
    victim = aim.service or min(aim.replicas, default=0)
    if (
        isinstance(fault, NetworkFault)
        and not far
        and not fault.others(victim, job.replicas, job.terms.services)
    ):
        is_alone = job.replicas == 1 and not job.terms.services
        fix = f"raise job.{replica}s" if is_alone else f"aim at fewer {replica}s"
        yield "cut_from", f"leaves nobody on the other side; {fix}"


def _of_another_stack(fault: Fault, job: Job) -> Iterator[tuple[str, str]]:
    terms, selector = job.terms, fault.aim.selector
    if selector not in ("random", "all", "replica", *terms.targets):
        forms = " or ".join(f'"{example}"' for example in terms.target_examples)
        yield "target", f"a {job.stack} job has no target {fault.target}; write for instance {forms}"
    phases = [each.name for each in terms.phases]
    if fault.phase and fault.firing_phase not in phases:
        yield "phase", f"a {job.stack} job has no phase {fault.phase}; use {listed(phases, 'or')}"
    if isinstance(fault, NetworkFault) and fault.far_side in set(SERVICES) - set(terms.services):
        yield "cut_from", f"a {job.stack} job has no {fault.far_side}"
    has_a_launcher_on_each_host = job.restart_policy.is_the_jobs_own and not job.is_launcher
    if has_a_launcher_on_each_host and fault.kind in ("host-loss", "power-loss"):
        yield "kind", f'{fault.kind} ends the job\'s launcher too; use job.orchestrator = "restart"'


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
    if job.terms.membership_timeouts:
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
    is_cut, at_service = isinstance(fault, NetworkFault), bool(fault.aim.service)
    given_up = PATIENCES_FOR_A_LOST_HOST * patience
    if job.restart_policy.uses_monarch and fault.kind == "host-loss" and given_up >= expect.max_recovery:
        yield (
            f"Monarch gives up a lost host after {seconds(given_up)}, by job.monarch.patience,"
            f" which uses up all of expect.max_recovery ({seconds(expect.max_recovery)})"
        )
    if not job.terms.membership_timeouts or fault.needs in ("storage", "rdma"):
        return
    # A replica that is silenced for ever is meant to be given up.
    if not fault.blocks or fault.in_rank or (math.isinf(lasts) and not at_service):
        return
    what = f"{fault.kind} lasts {seconds(lasts)}"
    # Monarch's manager is on the first service's host.
    unheard = at_service or getattr(fault, "far_side", "all") in ("all", *job.terms.services)
    silence = lasts + is_cut * min(lasts, _LONGEST_BACK_OFF)
    if job.restart_policy.uses_monarch and not fault.fatal and unheard and silence >= patience:
        back_off = f", or {seconds(silence)} with TCP's back-off" * (lasts < patience)
        outcome = "the whole job" if is_cut and at_service else "the victim"
        yield (
            f"{what}{back_off}, and job.monarch.patience is {seconds(patience)}:"
            f" Monarch may restart {outcome}. Raise it, unless that is what you are testing"
        )
    left = job.replicas - max(len(fault.aim.group(job.replicas)), fault.burst or 1)
    if quorum and lasts >= quorum and (is_cut or at_service or left < (job.min_replicas or 1)):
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
        if job.command and value and value % 1 and not job.takes(f"{name}_timeout"):
            yield f"job.timeouts.{name} is rounded up: torchft's variables take whole seconds"
