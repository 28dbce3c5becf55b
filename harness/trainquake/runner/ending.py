"""Decides when a run is over, and says why."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from trainquake import words
from trainquake.history.events import EndReason
from trainquake.history.subjects import Incarnation
from trainquake.orchestrators import Orchestrator
from trainquake.runner.digests import DigestRequests
from trainquake.runner.firing import Firing
from trainquake.runner.watch import SETTLE_STEPS, Watch
from trainquake.wire import LIGHTHOUSE, Message
from trainquake.words import exit_status, seconds


class End(NamedTuple):
    reason: EndReason
    detail: str = ""
    #: The incarnation whose log best explains it.
    witness: Incarnation | None = None
    #: From when on the history is no evidence, if that is not now.
    since: float | None = None


class Endings:
    def __init__(
        self,
        watch: Watch,
        firing: Firing,
        orchestrator: Orchestrator,
        digests: DigestRequests,
        tell_probes: Callable[[Message], None],
    ) -> None:
        self._digests = digests
        self._tell_probes = tell_probes
        self._next_question = 0.0
        self._watch = watch
        self._firing = firing
        self._orchestrator = orchestrator
        self._plan = watch.plan
        self._records = watch.records
        self._replicas = range(watch.plan.job.replicas)
        #: The step at which the job had run its length.
        self._last_step: int | None = None

    def decide(self, now: float, informed: bool) -> End | None:
        """Only the time limit applies while some host's news is missing or unread."""
        if now - self._watch.began > self._plan.timeout("run") + self._queued(now):
            return End("timeout", f"the run passed job.timeouts.run ({seconds(self._plan.timeout('run'))})")
        if not informed:
            return None
        if self._watch.advanced is None:
            return self._failed_to_start(now)
        return self._by_itself(now) or self._completed(now) or self._stalled(now)

    def _queued(self, now: float) -> float:
        """Time in the queue for a replacement host is bounded by the profile's `wait`."""
        return max(self._records.queued(replica, self._watch.began, now) for replica in self._replicas)

    def _failed_to_start(self, now: float) -> End | None:
        for replica in (LIGHTHOUSE, *self._replicas):
            incarnation = self._records.current(replica)
            hit = any(hit.replica == replica for hit in self._records.hits.values())
            if incarnation.exits and not hit and not self._orchestrator.will_run(replica):
                return End("start-failed", _why_it_ended(incarnation), incarnation)
        if now - self._watch.disturbed <= (limit := self._plan.timeout("start")) or any(
            self._watch.awaited()
        ):
            return None
        waited = f"within job.timeouts.start ({seconds(limit)})"
        current = [self._records.current(replica) for replica in (LIGHTHOUSE, *self._replicas)]
        if current[0].listening is None:
            return End("start-failed", f"the lighthouse did not start {waited}", current[0])
        if silent := [each for each in current[1:] if not each.ranks]:
            who = words.replicas(each.replica for each in silent)
            return End("start-failed", f"{who} built no torchft Manager {waited}", silent[0])
        if idle := [each for each in current[1:] if not each.up]:
            who = words.replicas(each.replica for each in idle)
            return End("start-failed", f"{who} asked for no quorum {waited}", idle[0])
        return End("start-failed", f"no step was committed {waited}", current[1])

    def _by_itself(self, now: float) -> End | None:
        current = [self._records.current(replica) for replica in self._replicas]
        left = [each for each in current if self._orchestrator.will_run(each.replica)]
        finished = [
            each
            for each in current
            if each not in left and each.exits and not any(end.code for end in each.exits) and _trained(each)
        ]
        if not finished:
            if left:
                return None
            return End("job-died", f"no replica was left after step {self._watch.step}", current[0])
        # The others are waited for: they finish too, wait for ever, or show that one left early.
        if left and now >= self._next_question:
            self._next_question = now + 0.5
            self._tell_probes({"op": "report-waiting"})
        last_step = max(rank.step - 1 for each in finished for rank in each.ranks.values())
        return End("job-ended") if all(self._will_not_finish(each, last_step) for each in left) else None

    def _will_not_finish(self, incarnation: Incarnation, last_step: int) -> bool:
        rank = incarnation.ranks.get(0)
        if rank and rank.is_left_waiting(self._plan) and not any(self._watch.awaited()):
            return True
        # One that was set back may have attempts left, and would go on alone.
        is_away = not (rank and rank.rounds) or incarnation.replica in self._watch.troubled()
        return self._was_set_back(incarnation) and (is_away or bool(rank and rank.step - 1 > last_step))

    def _was_set_back(self, incarnation: Incarnation) -> bool:
        return (
            incarnation.number > 0 or incarnation.replica in self._watch.troubled() | self._watch.fell_behind
        )

    def _completed(self, now: float) -> End | None:
        job, watch, clock = self._plan.job, self._watch, self._records.clock
        # If the fault clock never starts, the job still has to end.
        elapsed = now - (clock if clock is not None else watch.first_commit + self._plan.timeout("start"))
        by_time = job.duration is not None and elapsed >= job.duration
        if self._last_step is None and (by_time or (job.steps is not None and watch.step >= job.steps)):
            self._last_step = watch.step
            if job.steps is None or watch.step < job.steps:
                self._digests.stop_sampling()
            self._firing.wind_down(min(elapsed, job.duration or elapsed))
        if self._last_step is None or any(watch.awaited()) or not watch.settled:
            return None
        if self._digests.is_owed:
            return None
        in_line = (self._firing.sequence.held and clock is not None) or any(
            self._plan.fault_of(index).when for index in self._firing.armed
        )
        if self._firing.next_due < math.inf or in_line or watch.lagging() or watch.finishing(self._last_step):
            return None
        if any(now < hit.start + 2 * self._plan.expect.max_stall for hit in watch.festering()):
            return None
        for index in (*self._firing.armed, *self._firing.unfired):
            at_step, due = self._plan.fault_of(index).at_step, self._records.due.get(index)
            if at_step is not None and watch.step < at_step + SETTLE_STEPS:
                return None
            if due is not None and now < max(due, watch.disturbed) + self._plan.expect.max_recovery + (
                watch.usual_interval or 0
            ):
                return None
        return End("completed")

    def _stalled(self, now: float) -> End | None:
        watch, expect = self._watch, self._plan.expect
        assert watch.advanced is not None
        usual = watch.usual_interval
        patience = expect.max_stall + (self._plan.timeout("start") if usual is None else 2 * usual + 1)
        job = self._plan.job
        if job.steps is None and job.duration is None:
            # A job that ends by itself may be saving its model.
            patience = max(patience, self._plan.timeout("start"))
        if any(watch.awaited()) or now - max(watch.advanced, watch.disturbed) <= patience:
            return None
        current = [self._records.current(replica) for replica in self._replicas]
        # The one that has been silent longest is what the others are waiting for.
        witness = min(current, key=_last_sign)
        detail = (
            f"the job hung: nothing was committed for {seconds(now - watch.advanced)} after step {watch.step}"
        )
        return End("stalled", detail, witness)


def _trained(incarnation: Incarnation) -> bool:
    return any(rank.rounds for rank in incarnation.ranks.values())


def _last_sign(incarnation: Incarnation) -> float:
    rounds = [rank.rounds[-1] for rank in incarnation.ranks.values() if rank.rounds]
    return max(((each.vote or each.contribution or each.quorum).t for each in rounds), default=0.0)


def _why_it_ended(incarnation: Incarnation) -> str:
    who = "the lighthouse" if incarnation.replica == LIGHTHOUSE else f"replica {incarnation.replica}"
    ended = incarnation.exits[0]
    crash = next((rank.crashed for rank in incarnation.ranks.values() if rank.crashed), None)
    if ended.code == 0 and not incarnation.ranks:
        return (
            f"{who} ended without using torchft: it never built a Manager, or its Python ignored PYTHONPATH"
        )
    if ended.code == 0:
        return f"{who} ended before it had committed a step"
    last_line = next((line.strip() for line in reversed(ended.tail) if any(map(str.isalnum, line))), "")
    cause = crash.error if crash else last_line
    return f"{who} died at start-up with {exit_status(ended.code)}{': ' if cause else ''}{cause}"
