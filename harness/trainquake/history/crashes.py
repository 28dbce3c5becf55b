"""Which processes died, of what, and whether a fault was aimed at them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from trainquake.history.events import Exited
from trainquake.history.model import Attempt, InjectionRecord, Rank
from trainquake.history.records import Records
from trainquake.history.recoveries import Recovery
from trainquake.host.protocol import Component, is_service
from trainquake.host.protocol.terms import Terms
from trainquake.host.system.source_lines import error_in
from trainquake.words import exit_status

#: Replicas may finish this many steps apart, and still have ended together.
_FINISH_SLACK = 2


@dataclass
class Crash:
    """The end of a replica's ranks, which go down together, or of a service."""

    component: Component
    attempt: int
    born: float
    t: float
    cause: str
    step: int | None = None
    #: The traceback, or else the end of its log.
    details: list[str] = field(default_factory=list)
    log: str = ""
    aimed: InjectionRecord | None = None


def crashes(records: Records, recoveries: list[Recovery], last_step: int, end: float) -> list[Crash]:
    job = records.plan.job
    starts: dict[tuple[Component, int], dict[str, list[Rank]]] = defaultdict(lambda: defaultdict(list))
    for rank in records.ranks:
        starts[rank.replica, rank.joined.attempt][rank.joined.replica_id].append(rank)

    def last_step_for(attempt: Attempt) -> int:
        again = records.restarted_when_finished
        return again.step if again and all(ended.t <= again.t for ended in attempt.exits) else last_step

    found = [
        crash
        for known in records.attempts.values()
        for each in known.values()
        for crash in _crashes_of(
            each, list(starts[each.component, each.number].values()), last_step_for(each), job.terms
        )
        if crash.t <= end
    ]
    # A victim is excused until it has recovered. One that had no proof yet may have died too fast to give it.
    until = {recovery.injection: recovery.until for recovery in recoveries}
    injections: dict[Component, list[InjectionRecord]] = defaultdict(list)
    for injection in records.injections.values():
        injections[injection.component].append(injection)
    spreads = job.restart_policy.spreads_crashes
    for crash in found:
        for injection in records.injections.values() if spreads else injections[crash.component]:
            # The error of a save in the background is raised when the job next waits for it.
            last = math.inf if injection.fault.needs == "storage" else until.get(injection, math.inf)
            if injection.fired.t <= crash.t <= last and (
                (spreads and injection.meets(crash.born))
                or injection.aims_at(crash.component, crash.attempt, crash.born)
                or _tried_on_a_lost_host(records.attempt(crash.component, crash.attempt), injection)
            ):
                crash.aimed = injection
    if job.is_launcher and records.ending and records.ending.reason in ("job-ended", "job-died"):
        # The launcher ends its own services once no step needs them.
        last = max((rank.rounds[-1].started.t for rank in records.ranks if rank.rounds), default=0.0)
        found = [each for each in found if each.aimed or each.t < last or not is_service(each.component)]
    if job.restart_policy.restarts_whole_job:
        found = list(_without_bystanders(records, found, until))
    return sorted(found, key=lambda crash: crash.t)


def _tried_on_a_lost_host(attempt: Attempt, injection: InjectionRecord) -> bool:
    """An evicted pod's trainer can die before its host, and Monarch then tries that host once more."""
    lost = injection.fault.kind == "host-loss" and injection.missed is None
    has_run = attempt.spawned or attempt.ranks or attempt.exits
    return lost and attempt.number == injection.fired.attempt + 1 and not has_run


def _without_bystanders(
    records: Records, found: list[Crash], until: dict[InjectionRecord, float]
) -> Iterator[Crash]:
    """Under checkpoint-restart the orchestrator ends every bystander, by design.

    But something must have led to it.
    """
    stopped = [each for each in found if _was_stopped(records.attempt(each.component, each.attempt))]
    others = [each for each in found if not any(each is one for one in stopped)]
    yield from others
    for crash in stopped:
        injection = any(
            each.fired.t <= crash.t <= until.get(each, math.inf) for each in records.injections.values()
        )
        if not injection and not any(crash.born <= each.t <= crash.t for each in others):
            yield replace(
                crash, cause="the whole job was restarted after an aborted step that no fault explains"
            )


def _was_stopped(attempt: Attempt) -> bool:
    crashed = any(rank.crashed for rank in attempt.ranks.values())
    return bool(attempt.exits) and not crashed and all(end.requested for end in attempt.exits)


def _crashes_of(attempt: Attempt, starts: list[list[Rank]], last_step: int, terms: Terms) -> Iterator[Crash]:
    exits = sorted((end for end in attempt.exits if not end.requested), key=lambda end: end.t)
    # Such ranks join long after their start, so a sibling may have been killed before.
    since = (
        min((each.t for each in attempt.spawned), default=math.inf) if terms.joins_when_training else math.inf
    )
    for ranks in starts[:-1]:
        # Its launcher restarted these, unless one process just joined a second time.
        if any(not rank.running for rank in ranks):
            yield from _crash(attempt, ranks, None, since, early=True)
        if terms.joins_when_training:
            since = max((rank.ended.t for rank in ranks if rank.ended), default=math.inf)
    ranks = starts[-1] if starts else []
    # One that resumes from the job's last checkpoint has nothing left to do.
    steps = (rank.step - 1 for rank in ranks if rank.rounds or not terms.joins_when_training)
    finished_at = max(steps, default=last_step if terms.joins_when_training else 0)
    ended = next((end for end in exits if end.code != 0), exits[0] if exits else None)
    early = finished_at < last_step - _FINISH_SLACK or _mid_step(ranks)
    for crash in _crash(attempt, ranks, ended, since, early):
        # A rank that had not joined yet could not report what it raised while it loaded.
        raised = error_in(crash.details) if terms.joins_when_training and not ranks else ""
        yield replace(crash, cause=raised or crash.cause)


def _mid_step(ranks: list[Rank]) -> bool:
    """A DDP trainer that leaves between its allreduce and its commit has failed, whatever its status."""
    last_rounds = [
        rank.rounds[-1] for rank in ranks if rank.rounds and rank.ready and rank.ready.sync == "ddp"
    ]
    return any(round_.contribution and not round_.ended for round_ in last_rounds)


def _crash(
    attempt: Attempt, ranks: list[Rank], ended: Exited | None, since: float, early: bool
) -> Iterator[Crash]:
    """`since` is when those ranks were started, if that is known better than by when they joined."""
    raised = min((rank.crashed for rank in ranks if rank.crashed), key=lambda raised: raised.t, default=None)
    signs = [rank.ended.t for rank in ranks if rank.ended and (early or not rank.ended.clean)]
    if ended is not None and ended.code == 0 and not early and raised is None:
        return
    noticed = attempt.noticed
    signs += [sign.t for sign in (raised, ended, noticed) if sign is not None]
    if not signs:
        return
    # When a signal ends one rank, its siblings crash of that.
    if noticed is not None and (raised is None or (ended and not ended.known and ended.t < raised.t)):
        lines = noticed.report.strip().splitlines() or [""]
        cause, details = f"Monarch reported: {lines[-1].strip()}", lines + (ended.tail if ended else [])
    elif ended is not None and (raised is None or (ended.code < 0 and ended.t < raised.t)):
        why = " in the middle of a step" if _mid_step(ranks) else " while the job went on"
        cause = (exit_status(ended.code) if ended.known else "its process ended") + why * (ended.code == 0)
        details = ended.tail
    elif raised is not None:
        cause, details = raised.error, raised.traceback.splitlines()
    else:
        cause, details = "its process ended", []
    spawned = [each for each in attempt.spawned if ended is None or each.rank == ended.rank]
    born = min((rank.joined.t for rank in ranks), default=min((each.t for each in spawned), default=0.0))
    step = max((rank.step for rank in ranks if rank.rounds), default=None)
    log = spawned[0].log if spawned else ""
    yield Crash(attempt.component, attempt.number, min(born, since), min(signs), cause, step, details, log)
