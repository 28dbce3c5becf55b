"""Which processes died, of what, and whether a fault was aimed at them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from trainquake.history.events import Exited
from trainquake.history.records import Records
from trainquake.history.recoveries import Recovery
from trainquake.history.subjects import Hit, Incarnation, Rank
from trainquake.words import exit_status

#: Replicas may finish this many steps apart, and still have ended together.
_FINISH_SLACK = 2


@dataclass
class Death:
    """The end of a replica's ranks, which go down together, or of the lighthouse."""

    replica: int
    incarnation: int
    born: float
    t: float
    cause: str
    step: int | None = None
    #: The traceback, or else the end of its log.
    details: list[str] = field(default_factory=list)
    log: str = ""
    aimed: Hit | None = None


def deaths(records: Records, recoveries: list[Recovery], last_step: int, end: float) -> list[Death]:
    lives: dict[tuple[int, int], dict[str, list[Rank]]] = defaultdict(lambda: defaultdict(list))
    for rank in records.ranks:
        lives[rank.replica, rank.joined.incarnation][rank.joined.replica_id].append(rank)
    found = [
        death
        for known in records.incarnations.values()
        for each in known.values()
        for death in _deaths_of(each, list(lives[each.replica, each.number].values()), last_step)
        if death.t <= end
    ]
    # A victim is excused until it has recovered. One that had no proof yet may have died too fast to give it.
    until = {recovery.hit: recovery.until for recovery in recoveries}
    hits: dict[int, list[Hit]] = defaultdict(list)
    for hit in records.hits.values():
        hits[hit.replica].append(hit)
    for death in found:
        for hit in hits[death.replica]:
            in_time = hit.fired.t <= death.t <= until.get(hit, math.inf)
            if in_time and (
                hit.aims_at(death.replica, death.incarnation, death.born)
                or _tried_on_a_lost_host(records.incarnation(death.replica, death.incarnation), hit)
            ):
                death.aimed = hit
    if records.plan.job.orchestrator == "checkpoint-restart":
        found = list(_without_bystanders(records, found, until))
    return sorted(found, key=lambda death: death.t)


def _tried_on_a_lost_host(incarnation: Incarnation, hit: Hit) -> bool:
    """An evicted pod's trainer can die before its host, and Monarch then tries that host once more."""
    lost = hit.fault.kind == "host-loss" and hit.missed is None
    has_run = incarnation.spawned or incarnation.ranks or incarnation.exits
    return lost and incarnation.number == hit.fired.incarnation + 1 and not has_run


def _without_bystanders(records: Records, found: list[Death], until: dict[Hit, float]) -> Iterator[Death]:
    """Under checkpoint-restart the orchestrator ends every bystander, by design.

    But something must have led to it.
    """
    stopped = [each for each in found if _was_stopped(records.incarnation(each.replica, each.incarnation))]
    others = [each for each in found if not any(each is one for one in stopped)]
    yield from others
    for death in stopped:
        hit = any(each.fired.t <= death.t <= until.get(each, math.inf) for each in records.hits.values())
        if not hit and not any(death.born <= each.t <= death.t for each in others):
            yield replace(
                death, cause="the whole job was restarted after a refused step that no fault explains"
            )


def _was_stopped(incarnation: Incarnation) -> bool:
    crashed = any(rank.crashed for rank in incarnation.ranks.values())
    return bool(incarnation.exits) and not crashed and all(end.requested for end in incarnation.exits)


def _deaths_of(incarnation: Incarnation, lives: list[list[Rank]], last_step: int) -> Iterator[Death]:
    exits = sorted((end for end in incarnation.exits if not end.requested), key=lambda end: end.t)
    for ranks in lives[:-1]:
        # Its launcher restarted these, unless one process just built a second Manager.
        if any(not rank.running for rank in ranks):
            yield from _death(incarnation, ranks, None, early=True)
    ranks = lives[-1] if lives else []
    finished_at = max((rank.step - 1 for rank in ranks), default=0)
    ended = next((end for end in exits if end.code != 0), exits[0] if exits else None)
    yield from _death(
        incarnation, ranks, ended, early=finished_at < last_step - _FINISH_SLACK or _mid_step(ranks)
    )


def _mid_step(ranks: list[Rank]) -> bool:
    """A DDP trainer that leaves between its allreduce and its vote has met an error, whatever its status."""
    last_rounds = [
        rank.rounds[-1] for rank in ranks if rank.rounds and rank.ready and rank.ready.sync == "ddp"
    ]
    return any(attempt.contribution and not attempt.vote for attempt in last_rounds)


def _death(incarnation: Incarnation, ranks: list[Rank], ended: Exited | None, early: bool) -> Iterator[Death]:
    crash = min((rank.crashed for rank in ranks if rank.crashed), key=lambda crash: crash.t, default=None)
    signs = [rank.ended.t for rank in ranks if rank.ended and (early or not rank.ended.clean)]
    if ended is not None and ended.code == 0 and not early and crash is None:
        return
    noticed = incarnation.noticed
    signs += [sign.t for sign in (crash, ended, noticed) if sign is not None]
    if not signs:
        return
    # When a signal ends one rank, its siblings crash of that.
    if noticed is not None and (crash is None or (ended and not ended.known and ended.t < crash.t)):
        lines = noticed.report.strip().splitlines() or [""]
        cause, details = f"Monarch reported: {lines[-1].strip()}", lines + (ended.tail if ended else [])
    elif ended is not None and (crash is None or (ended.code < 0 and ended.t < crash.t)):
        why = " in the middle of a step" if _mid_step(ranks) else " while the job went on"
        cause = exit_status(ended.code) + why * (ended.code == 0)
        details = ended.tail
    elif crash is not None:
        cause, details = crash.error, crash.traceback.splitlines()
    else:
        cause, details = "its process ended", []
    spawned = [each for each in incarnation.spawned if ended is None or each.rank == ended.rank]
    born = min((rank.joined.t for rank in ranks), default=min((each.t for each in spawned), default=0.0))
    step = max((rank.step for rank in ranks if rank.rounds), default=None)
    log = spawned[0].log if spawned else ""
    yield Death(incarnation.replica, incarnation.number, born, min(signs), cause, step, details, log)
