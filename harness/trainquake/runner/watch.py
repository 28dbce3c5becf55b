"""How the job stands right now. It steers the run; the checks never rely on it."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Iterator

from trainquake.checks.peer_heal import FOLLOWED_STEPS
from trainquake.history.events import ClockStarted, Event, FaultFired, Healed, Joined, Vote, Warned
from trainquake.history.recoveries import first_round_back, is_owed
from trainquake.history.subjects import Hit, RoundKey
from trainquake.runner.journal import Journal
from trainquake.scenario.vetting import join_warning

#: Steps that the job makes after each recovery, so that the checks see what came of it.
SETTLE_STEPS = FOLLOWED_STEPS + 1


class Watch:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.records = journal.records
        self.plan = journal.records.plan
        #: The latest commit's step and time, and how many steps there have been, redone ones included.
        self.step = 0
        self.advanced: float | None = None
        self.advances = 0
        self.first_commit = math.inf
        #: When the last of the first hosts was there. Timeouts count from here, and not from the queue.
        self.began = 0.0
        #: When something last happened that may hold the job up for good reason.
        self.disturbed = 0.0
        #: Replicas that have had to heal.
        self.fell_behind: set[int] = set()
        self._settled_at = 0
        self._intervals: collections.deque[float] = collections.deque(maxlen=21)
        self._recent: collections.deque[RoundKey] = collections.deque(maxlen=8)
        self._together: dict[RoundKey, set[int]] = collections.defaultdict(set)
        #: Hits whose victims are not back, with the job's step when each was fired.
        self._open: dict[Hit, int] = {}
        self._written_off: set[Hit] = set()

    def observe(self, event: Event) -> None:
        if isinstance(event, Vote):
            if event.committed and event.rank == 0:
                self._committed(event)
        elif isinstance(event, FaultFired):
            self._open[self.records.hits[event.hit]] = self.step
            self._disturb(event.t)
        elif isinstance(event, Healed):
            rounds = self.records.incarnation(event.replica, event.incarnation).ranks[event.rank].rounds
            if rounds[-1].quorum.max_step > 0:
                self.fell_behind.add(event.replica)
            # One that heals at every step must not keep the run going.
            if not any(attempt.healed for attempt in rounds[-2:-1]):
                self._settled_at = self.advances + SETTLE_STEPS
        elif isinstance(event, Joined) and (event.collective_timeout or 0) >= self.plan.timeout("join"):
            # Only now is the timeout in a user's own code known.
            text = join_warning(self.plan.timeout("join"), event.collective_timeout or 0)
            if text not in self.records.warnings + self.plan.warnings:
                self.journal.note(Warned, text=text)

    def tick(self, now: float) -> None:
        for hit in list(self._open):
            back = first_round_back(self.records, hit, lambda attempt: attempt.committed)
            if hit.missed or back:
                del self._open[hit]
                self._written_off.discard(hit)
                self._disturb(now)
            elif hit not in self._written_off and self._beyond_waiting_for(hit, now):
                self._written_off.add(hit)
                self._disturb(now)

    def awaited(self) -> Iterator[Hit]:
        """Hits that are still in force, or whose recovery is not decided."""
        return (hit for hit in self._open if hit not in self._written_off)

    def festering(self) -> Iterator[Hit]:
        """Faults that never end, whose victims have been in a quorum since. A few good steps prove little."""
        for hit in self._written_off:
            if (
                hit.landed
                and hit.fault.blocks
                and hit.fault.on_host
                and not hit.fault.fatal
                and math.isinf(hit.fault.lasts)
            ):
                lives = self.records.leaders[hit.replica][-1:]
                if any(
                    each.quorum.t > hit.start + self.plan.timeout("heartbeat")
                    for life in lives
                    for each in life.rounds[-1:]
                ):
                    yield hit

    def is_up(self, replica: int) -> bool:
        incarnation = self.records.current(replica)
        dying = (hit for hit in self._open if hit.replica == replica and hit.fault.fatal and not hit.missed)
        born = max((rank.joined.t for rank in incarnation.ranks.values()), default=-math.inf)
        return incarnation.up and not any(
            hit.fired.incarnation == incarnation.number and born < hit.fired.t for hit in dying
        )

    def troubled(self) -> set[int]:
        """Those under a fault, or recovering from one."""
        return {hit.replica for hit in self._open if not hit.missed}

    def healthy(self) -> set[int]:
        troubled = self.troubled()
        replicas = range(self.plan.job.replicas)
        return {replica for replica in replicas if replica not in troubled and self.is_up(replica)}

    def lagging(self) -> bool:
        """Whether the others are going on without a healthy replica, which has still time to catch up."""
        for replica in self.healthy():
            rank = self.records.current(replica).ranks[0]
            behind = rank.step < self.step or any(
                attempt.quorum.donor for attempt in rank.rounds[-SETTLE_STEPS:]
            )
            if behind and (self.advanced or 0) - rank.in_step_at <= self.plan.expect.max_recovery + 1:
                return True
        return False

    def finishing(self, step: int) -> bool:
        """Whether a healthy rank that keeps up has still to report its state after that step."""
        return any(
            rank.step >= max(step, self.step)
            and not any(each.step > step or (each.step == step and each.digest) for each in rank.rounds[-2:])
            for replica in self.healthy()
            for rank in self.records.current(replica).ranks.values()
        )

    @property
    def settled(self) -> bool:
        return self.advances >= self._settled_at

    @property
    def usual_interval(self) -> float | None:
        return statistics.median(self._intervals) if self._intervals else None

    def _beyond_waiting_for(self, hit: Hit, now: float) -> bool:
        budget = self.plan.expect.max_recovery
        if hit.landed is None:
            # Proof can be slow: SIGTERM has its grace, and a collective fault waits for a collective.
            lasts = hit.fault.lasts if hit.fault.on_host and math.isfinite(hit.fault.lasts) else 0.0
            waited = now - hit.fired.t > budget + hit.fault.settings().get("grace", 0.0) + lasts
            return waited and (self.step > self._open[hit] + 1 or now - (self.advanced or 0) > budget)
        return (
            not is_owed(self.records, hit)
            or now > hit.end + self.records.queued(hit.replica, hit.end, now) + budget
        )

    def _disturb(self, now: float) -> None:
        self.disturbed = max(self.disturbed, now)
        self._settled_at = self.advances + SETTLE_STEPS

    def _committed(self, vote: Vote) -> None:
        rank = self.records.incarnation(vote.replica, vote.incarnation).ranks.get(0)
        if rank is None or not rank.rounds:
            return
        key = rank.rounds[-1].key
        if key not in self._recent and vote.t > (self.advanced or 0):
            self._recent.append(key)
            self.first_commit = min(self.first_commit, vote.t)
            if self.advanced is not None and not self._open:
                self._intervals.append(vote.t - self.advanced)
            self.step, self.advanced, self.advances = vote.step, vote.t, self.advances + 1
        if self.records.clock is None and len(key[1]) >= self.plan.job.replicas:
            self._together[key].add(vote.replica)
            if len(self._together[key]) == self.plan.job.replicas:
                self.journal.note(ClockStarted)
