"""When each victim came back, and what the time went on."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from trainquake.history.lineage import Lineage
from trainquake.history.records import Records
from trainquake.history.subjects import Hit, Incarnation, Round
from trainquake.wire import LIGHTHOUSE

PHASES = ("detect", "restart", "rejoin", "heal", "first commit")


@dataclass
class Recovery:
    hit: Hit
    status: Literal["recovered", "late", "never", "undecided", "superseded", "not owed"]
    #: Until when the victim was not healthy.
    until: float = math.inf
    step: int | None = None
    phases: dict[str, float] = field(default_factory=dict)
    #: How the victim was restarted, if it was.
    start: Literal["warm", "cold"] | None = None
    #: The wait for a new host. It is the cluster's doing, so it is no part of the recovery time.
    queued: float = 0.0
    #: From the fault's landing until Monarch noticed, if it did.
    noticed_after: float | None = None

    @property
    def seconds(self) -> float | None:
        return self.until - self.hit.end - self.queued if self.step is not None else None


def first_round_back(records: Records, hit: Hit, counts: Callable[[Round], bool]) -> Round | None:
    """The first round that `counts` and has the victim's own gradient, computed wholly after the fault."""
    if hit.ended is None:
        return None
    if hit.replica == LIGHTHOUSE:
        since = _lighthouse_back(records, hit)
        ranks = [rank for leaders in records.leaders.values() for rank in leaders]
    else:
        since = hit.end
        # A dying rank may get through a few more rounds.
        ranks = [
            rank for rank in records.leaders[hit.replica] if not hit.fault.fatal or rank.joined.t > since
        ]
    found = []
    for rank in ranks:
        time_of = (lambda r: r.quorum.t) if hit.replica == LIGHTHOUSE else (lambda r: r.began)
        for index in range(bisect.bisect_left(rank.rounds, since, key=time_of), len(rank.rounds)):
            if rank.rounds[index].own_gradient and counts(rank.rounds[index]):
                found.append(rank.rounds[index])
                break
    return min(found, key=lambda attempt: attempt.quorum.t, default=None)


def _lighthouse_back(records: Records, hit: Hit) -> float:
    if not hit.fault.fatal:
        return hit.end
    later = [
        each for each in records.incarnations[LIGHTHOUSE].values() if each.number > hit.fired.incarnation
    ]
    return min((each.spawned[0].t for each in later if each.spawned), default=math.inf)


def is_owed(records: Records, hit: Hit) -> bool:
    """Whether the fault ends, and the victim is alive or restartable."""
    if math.isinf(hit.fault.lasts):
        return False
    if records.plan.job.orchestrator != "none":
        return True
    victim = records.incarnation(hit.replica, hit.fired.incarnation)
    return not any(end.code != 0 and not end.requested for end in victim.exits) and not (
        hit.fault.fatal and victim.exits
    )


def recoveries(records: Records, lineage: Lineage, end: float) -> list[Recovery]:
    by_victim: dict[int, list[Hit]] = defaultdict(list)
    for hit in sorted(records.hits.values(), key=lambda hit: hit.start):
        if hit.landed is not None:
            by_victim[hit.replica].append(hit)
    found = []
    for hits in by_victim.values():
        own = [_recovery(records, lineage, hit, end) for hit in hits]
        _restart_clocks(own, records.plan.expect.max_recovery)
        found += own
    return sorted(found, key=lambda recovery: recovery.hit.start)


def _restart_clocks(own: list[Recovery], budget: float) -> None:
    """Of one victim's overlapping hits, the one that ends last carries the clock."""
    own = sorted(own, key=lambda recovery: (recovery.hit.end, recovery.hit.start))
    earliest_later: Recovery | None = None
    for recovery in reversed(own):
        if earliest_later is not None and recovery.status != "not owed":
            hit_again = earliest_later.hit.start
            if hit_again < recovery.until and hit_again <= recovery.hit.end + recovery.queued + budget:
                recovery.status, recovery.until = "superseded", earliest_later.until
                recovery.step, recovery.phases, recovery.start = None, {}, None
        # A little latency is no reason for a killed replica to stay away.
        if recovery.hit.fault.blocks and (
            earliest_later is None or recovery.hit.start <= earliest_later.hit.start
        ):
            earliest_later = recovery


def _recovery(records: Records, lineage: Lineage, hit: Hit, end: float) -> Recovery:
    def survived(attempt: Round) -> bool:
        return attempt.commit is not None and attempt.commit.survived

    back = first_round_back(records, hit, survived)
    queued = records.queued(hit.replica, hit.end, lineage.by_key[back.key].t if back else end)
    deadline = hit.end + queued + records.plan.expect.max_recovery
    if back is None:
        if not is_owed(records, hit):
            return Recovery(hit, "not owed")
        return Recovery(hit, "never" if end >= deadline else "undecided", queued=queued)
    until = lineage.by_key[back.key].t
    incarnation = records.incarnation(back.rank.replica, back.rank.joined.incarnation)
    if hit.replica == LIGHTHOUSE:
        alive = records.incarnations[LIGHTHOUSE].values()
        incarnation = [each for each in alive if each.spawned and each.spawned[0].t <= back.quorum.t][-1]
    restarted = hit.fault.fatal if hit.replica == LIGHTHOUSE else back.rank.joined.t > hit.start
    noticed = records.incarnation(hit.replica, hit.fired.incarnation).noticed
    return Recovery(
        hit,
        "recovered" if until <= deadline else "late",
        until,
        back.step,
        _phases(records, hit, back, incarnation if restarted else None, until),
        None if not restarted else "warm" if any(each.warm for each in incarnation.spawned) else "cold",
        queued,
        noticed.t - hit.start if noticed and hit.start <= noticed.t <= until else None,
    )


def _phases(
    records: Records, hit: Hit, back: Round, new: Incarnation | None, until: float
) -> dict[str, float]:
    so_far = back.rank.rounds[: back.rank.rounds.index(back) + 1]
    rounds = [each for each in so_far if each.quorum.t >= hit.end]
    marks = dict.fromkeys(PHASES, hit.end)
    if new is not None:
        old = records.incarnation(hit.replica, hit.fired.incarnation)
        marks["detect"] = old.noticed.t if old.noticed else min((end.t for end in old.exits), default=hit.end)
        marks["restart"] = new.listening or back.rank.joined.t
    marks["rejoin"] = rounds[0].quorum.t
    if hit.replica != LIGHTHOUSE:
        marks["heal"] = max((each.healed.t for each in rounds if each.healed), default=hit.end)
    marks["first commit"] = until
    phases, reached = {}, hit.end
    for name, mark in marks.items():
        mark = min(max(mark, reached), until)
        phases[name], reached = mark - reached - records.queued(hit.replica, reached, mark), mark
    return phases
