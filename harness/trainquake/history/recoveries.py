"""When each victim came back, and what the time went on."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from trainquake.history.lineage import Lineage
from trainquake.history.model import Attempt, InjectionRecord, Round
from trainquake.history.records import Records
from trainquake.host.protocol import Component, is_service

PHASES = ("detect", "restart", "rejoin", "heal", "first commit")


@dataclass
class Recovery:
    injection: InjectionRecord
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
        return self.until - self.injection.end - self.queued if self.step is not None else None


def first_round_back(
    records: Records, injection: InjectionRecord, counts: Callable[[Round], bool]
) -> Round | None:
    """The first round that `counts` and has the victim's own gradient, computed wholly after the fault."""
    if injection.ended is None:
        return None
    if is_service(injection.component):
        since = _service_back(records, injection)
        ranks = [rank for first_ranks in records.first_ranks.values() for rank in first_ranks]
    else:
        since = injection.end
        # A dying rank may get through a few more rounds.
        ranks = [
            rank
            for rank in records.first_ranks[injection.component]
            if not injection.fault.fatal or rank.joined.t > since
        ]
    found = []
    for rank in ranks:
        time_of = (lambda r: r.started.t) if is_service(injection.component) else (lambda r: r.work_began)
        for index in range(bisect.bisect_left(rank.rounds, since, key=time_of), len(rank.rounds)):
            if rank.rounds[index].own_gradient and counts(rank.rounds[index]):
                found.append(rank.rounds[index])
                break
    return min(found, key=lambda round_: round_.started.t, default=None)


def _service_back(records: Records, injection: InjectionRecord) -> float:
    if not injection.fault.fatal:
        return injection.end
    later = [
        each
        for each in records.attempts[injection.component].values()
        if each.number > injection.fired.attempt
    ]
    return min((each.spawned[0].t for each in later if each.spawned), default=math.inf)


def is_expected(records: Records, injection: InjectionRecord) -> bool:
    """Whether the fault ends, and the victim is alive or restartable."""
    if math.isinf(injection.fault.lasts):
        return False
    if records.plan.job.restart_policy.restarts:
        return True
    victim = records.attempt(injection.component, injection.fired.attempt)
    return not any(end.code != 0 and not end.requested for end in victim.exits) and not (
        injection.fault.fatal and victim.exits
    )


def recoveries(records: Records, lineage: Lineage, end: float) -> list[Recovery]:
    by_victim: dict[Component, list[InjectionRecord]] = defaultdict(list)
    for injection in sorted(records.injections.values(), key=lambda injection: injection.start):
        if injection.landed is not None:
            by_victim[injection.component].append(injection)
    found = []
    for injections in by_victim.values():
        own = [_recovery(records, lineage, injection, end) for injection in injections]
        _restart_clocks(own, records.plan.expect.max_recovery)
        found += own
    return sorted(found, key=lambda recovery: recovery.injection.start)


def _restart_clocks(own: list[Recovery], budget: float) -> None:
    """Of one victim's overlapping injections, the one that ends last carries the clock."""
    own = sorted(own, key=lambda recovery: (recovery.injection.end, recovery.injection.start))
    earliest_later: Recovery | None = None
    for recovery in reversed(own):
        if earliest_later is not None and recovery.status != "not owed":
            injection_again = earliest_later.injection.start
            if (
                injection_again < recovery.until
                and injection_again <= recovery.injection.end + recovery.queued + budget
            ):
                recovery.status, recovery.until = "superseded", earliest_later.until
                recovery.step, recovery.phases, recovery.start = None, {}, None
        # A little latency is no reason for a killed replica to stay away.
        if recovery.injection.fault.blocks and (
            earliest_later is None or recovery.injection.start <= earliest_later.injection.start
        ):
            earliest_later = recovery


def _recovery(records: Records, lineage: Lineage, injection: InjectionRecord, end: float) -> Recovery:
    def survived(round_: Round) -> bool:
        return round_.commit is not None and round_.commit.survived

    back = first_round_back(records, injection, survived)
    queued = records.queued(injection.component, injection.end, lineage.by_key[back.key].t if back else end)
    deadline = injection.end + queued + records.plan.expect.max_recovery
    if back is None:
        if not is_expected(records, injection):
            return Recovery(injection, "not owed")
        return Recovery(injection, "never" if end >= deadline else "undecided", queued=queued)
    until = lineage.by_key[back.key].t
    attempt = records.attempt(back.rank.replica, back.rank.joined.attempt)
    if is_service(injection.component):
        alive = records.attempts[injection.component].values()
        attempt = [each for each in alive if each.spawned and each.spawned[0].t <= back.started.t][-1]
    restarted = (
        injection.fault.fatal if is_service(injection.component) else back.rank.joined.t > injection.start
    )
    noticed = records.attempt(injection.component, injection.fired.attempt).noticed
    return Recovery(
        injection,
        "recovered" if until <= deadline else "late",
        until,
        back.step,
        _phases(records, injection, back, attempt if restarted else None, until),
        None if not restarted else "warm" if any(each.warm for each in attempt.spawned) else "cold",
        queued,
        noticed.t - injection.start if noticed and injection.start <= noticed.t <= until else None,
    )


def _phases(
    records: Records, injection: InjectionRecord, back: Round, new: Attempt | None, until: float
) -> dict[str, float]:
    so_far = back.rank.rounds[: back.rank.rounds.index(back) + 1]
    rounds = [each for each in so_far if each.started.t >= injection.end]
    marks = dict.fromkeys(PHASES, injection.end)
    if new is not None:
        old = records.attempt(injection.component, injection.fired.attempt)
        marks["detect"] = (
            old.noticed.t if old.noticed else min((end.t for end in old.exits), default=injection.end)
        )
        marks["restart"] = new.listening or back.rank.joined.t
    marks["rejoin"] = rounds[0].started.t
    if not is_service(injection.component):
        marks["heal"] = max((each.healed.t for each in rounds if each.healed), default=injection.end)
    marks["first commit"] = until
    phases, reached = {}, injection.end
    for name, mark in marks.items():
        mark = min(max(mark, reached), until)
        phases[name], reached = mark - reached - records.queued(injection.component, reached, mark), mark
    return phases
