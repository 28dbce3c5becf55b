"""Decides when a run is over, and says why."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from trainquake.controller.faults.scheduler import FaultScheduler
from trainquake.controller.job_state import JobState
from trainquake.controller.orchestrators.base import Orchestrator
from trainquake.controller.probes.digests import DigestRequests
from trainquake.history.events import EndReason
from trainquake.history.model import Attempt
from trainquake.host.protocol import Component
from trainquake.host.protocol.messages import Message, ReportWaiting
from trainquake.stacks import stack_of
from trainquake.stacks.base import StartProblems
from trainquake.words import exit_status, seconds

#: The code of a run that was stopped at its deadline.
OUT_OF_TIME = "out-of-time"


class End(NamedTuple):
    reason: EndReason
    detail: str = ""
    #: The attempt whose log best explains it.
    culprit: Attempt | None = None
    #: From when on the history is no evidence, if that is not now.
    since: float | None = None
    code: str = ""


class Endings:
    def __init__(
        self,
        state: JobState,
        scheduler: FaultScheduler,
        orchestrator: Orchestrator,
        digests: DigestRequests,
        tell_probes: Callable[[Message], None],
        deadline: float = math.inf,
    ) -> None:
        """`deadline` is by `time.monotonic()`."""
        self._deadline = deadline
        self._digests = digests
        self._tell_probes = tell_probes
        self._next_question = 0.0
        self._state = state
        self._scheduler = scheduler
        self._orchestrator = orchestrator
        self._plan = state.plan
        self._stack = stack_of(state.plan)
        self._records = state.records
        self._replicas = range(state.plan.job.replicas)
        #: The step at which the job had run its length.
        self._last_step: int | None = None

    def decide(self, now: float, informed: bool) -> End | None:
        """Only the time limits apply while some host's news is missing or unread."""
        if time.monotonic() > self._deadline:
            return End("timeout", "the budget was spent", code=OUT_OF_TIME)
        if now - self._state.began > self._plan.timeout("run") + self._queued(now):
            return End("timeout", f"the run passed job.timeouts.run ({seconds(self._plan.timeout('run'))})")
        if not informed:
            return None
        if self._state.advanced is None:
            return self._failed_to_start(now)
        # The end of a victim may be reported before the fault that ended it.
        if self._state.is_owed_a_proof():
            return None
        return self._by_itself(now) or self._completed(now) or self._stalled(now)

    def _queued(self, now: float) -> float:
        """Time in the queue for a replacement host is bounded by the profile's `wait`."""
        return max(self._records.queued(replica, self._state.began, now) for replica in self._plan.components)

    def _failed_to_start(self, now: float) -> End | None:
        problems, limit = self._stack.start_problems, self._plan.timeout("start")
        # A launcher's job may wait in a queue.
        queued = sum(self._records.queued(name, self._state.disturbed, now) for name in self._plan.services)
        is_late = now - self._state.disturbed - queued > limit and not any(self._state.awaited())
        if problem := self._orchestrator.start_problem(is_late):
            return End("start-failed", problem, code="start-timeout" * is_late)
        for component in self._plan.components:
            attempt = self._records.current(component)
            was_hit = any(each.component == component for each in self._records.injections.values())
            if attempt.exits and not was_hit and not self._orchestrator.will_run(component):
                return End(
                    "start-failed", _why_it_ended(self._plan.name_of(component), attempt, problems), attempt
                )
        if not is_late:
            return None

        def too_late(what: str, culprit: Component) -> End:
            detail = f"{what} within job.timeouts.start ({seconds(limit)})"
            return End("start-failed", detail, self._records.current(culprit), code="start-timeout")

        for name in () if self._plan.job.is_launcher else self._plan.services:
            if self._records.current(name).listening is None:
                return too_late(f"the {name} did not start", name)
        if silent := [each for each in self._replicas if not self._records.current(each).ranks]:
            return too_late(
                f"{self._stack.name_replicas(self._plan, silent)} {problems.not_joined}", silent[0]
            )
        if idle := [each for each in self._replicas if not self._records.current(each).up]:
            return too_late(f"{self._stack.name_replicas(self._plan, idle)} {problems.not_ready}", idle[0])
        return too_late("no step was committed", 0)

    def _by_itself(self, now: float) -> End | None:
        rules = self._stack.endings
        current = [self._records.current(replica) for replica in self._replicas]
        running = [attempt for attempt in current if self._orchestrator.will_run(attempt.component)]
        finished = [
            attempt
            for attempt in current
            if attempt not in running
            and attempt.exits
            and not any(end.code for end in attempt.exits)
            and rules.has_finished(attempt)
        ]
        if not running:
            return End("job-ended") if finished else End("job-died", *rules.death(current, self._state.step))
        if not finished or not rules.leaves_replicas_behind:
            return None
        # The others are waited for: they finish too, wait for ever, or show that one left early.
        if now >= self._next_question:
            self._next_question = now + 0.5
            self._tell_probes(ReportWaiting())
        last_step = max(rank.step - 1 for attempt in finished for rank in attempt.ranks.values())
        is_over = all(self._will_not_finish(attempt, last_step) for attempt in running)
        return End("job-ended") if is_over else None

    def _will_not_finish(self, attempt: Attempt, last_step: int) -> bool:
        rank = attempt.ranks.get(0)
        if rank and rank.is_left_waiting(self._plan) and not any(self._state.awaited()):
            return True
        # One that was set back may have attempts left, and would go on alone.
        is_away = not (rank and rank.rounds) or attempt.component in self._state.disrupted()
        return self._restarted_or_healed(attempt) and (is_away or bool(rank and rank.step - 1 > last_step))

    def _restarted_or_healed(self, attempt: Attempt) -> bool:
        return attempt.number > 0 or attempt.component in self._state.disrupted() | self._state.fell_behind

    def _completed(self, now: float) -> End | None:
        job, state, clock = self._plan.job, self._state, self._records.clock
        # If the fault clock never starts, the job still has to end.
        elapsed = now - (clock if clock is not None else state.first_commit + self._plan.timeout("start"))
        by_time = job.duration is not None and elapsed >= job.duration
        again = self._records.restarted_when_finished
        # A job that trains on after it had finished may never end.
        by_steps = state.step >= (job.steps or math.inf) or (again is not None and state.step > again.step)
        if self._last_step is None and (by_time or by_steps):
            self._last_step = state.step
            self._digests.stop_sampling()
            self._scheduler.wind_down(min(elapsed, job.duration or elapsed))
        if self._last_step is None or any(state.awaited()) or not state.settled:
            return None
        if self._digests.is_owed:
            return None
        in_line = (self._scheduler.sequence.held and clock is not None) or any(
            self._plan.fault_of(index).when for index in self._scheduler.armed
        )
        if (
            self._scheduler.next_due < math.inf
            or in_line
            or state.lagging()
            or state.finishing(self._last_step)
        ):
            return None
        if any(
            now < injection.start + 2 * self._plan.expect.max_stall for injection in state.unresolved_faults()
        ):
            return None
        for index in (*self._scheduler.armed, *self._scheduler.unfired):
            at_step, due = self._plan.fault_of(index).at_step, self._records.due.get(index)
            if at_step is not None and state.step < at_step + state.steps_after_recovery:
                return None
            if due is not None and now < max(due, state.disturbed) + self._plan.expect.max_recovery + (
                state.usual_interval or 0
            ):
                return None
        return End("completed")

    def _stalled(self, now: float) -> End | None:
        state, expect = self._state, self._plan.expect
        assert state.advanced is not None
        usual = state.usual_interval
        patience = expect.max_stall + (self._plan.timeout("start") if usual is None else 2 * usual + 1)
        if self._stack.endings.may_pause(self._plan.job):
            patience = max(patience, self._plan.timeout("start"))
        if any(state.awaited()) or now - max(state.advanced, state.disturbed) <= patience:
            return None
        current = [self._records.current(replica) for replica in self._replicas]
        # The one that has been silent longest is what the others are waiting for.
        culprit = min(current, key=_last_sign)
        detail = (
            f"the job hung: nothing was committed for {seconds(now - state.advanced)} after step {state.step}"
        )
        return End("stalled", detail, culprit)


def _last_sign(attempt: Attempt) -> float:
    rounds = [rank.rounds[-1] for rank in attempt.ranks.values() if rank.rounds]
    return max(((each.ended or each.contribution or each.started).t for each in rounds), default=0.0)


def _why_it_ended(who: str, attempt: Attempt, problems: StartProblems) -> str:
    ended = attempt.exits[0]
    crash = next((rank.crashed for rank in attempt.ranks.values() if rank.crashed), None)
    if ended.code == 0 and not attempt.ranks:
        return f"{who} {problems.not_used}"
    if ended.code == 0:
        return f"{who} ended before it had committed a step"
    last_line = next((line.strip() for line in reversed(ended.tail) if any(map(str.isalnum, line))), "")
    cause = crash.error if crash else last_line
    return f"{who} crashed at start-up with {exit_status(ended.code)}{': ' if cause else ''}{cause}"
