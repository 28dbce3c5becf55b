"""Asks for the ranks' stacks when the job stands still for too long, and before it is ended for that."""

from __future__ import annotations

from trainquake.controller.hosts.cluster import Cluster
from trainquake.controller.job_state import JobState
from trainquake.history.events import StacksWanted
from trainquake.host.protocol.messages import TakeStacks

#: A long run may have many stalls that its faults excuse.
_MOST = 50
_PATIENCE = 5.0
#: Stacks are taken with this share of a grace period left, and no sooner than `_PATIENCE` before its end.
_OF_A_GRACE_PERIOD = 0.25


class StackRequests:
    def __init__(self, state: JobState, cluster: Cluster) -> None:
        self._state, self._cluster, self._records = state, cluster, state.records
        self._replicas = range(state.plan.job.replicas)
        #: The commit after which stacks were last taken.
        self._taken_after: float | None = None
        self._asked = 0
        #: The injections, by their numbers, before whose SIGKILL stacks were taken.
        self._before_a_kill: set[int] = set()

    def tick(self, now: float) -> None:
        state = self._state
        if state.plan.job.restart_policy.spreads_crashes:
            self._before_a_grace_period_ends(now)
        if state.advanced in (None, self._taken_after) or len(self._records.stack_dumps) >= _MOST:
            return
        if now - (state.advanced or 0) > state.plan.expect.max_stall + (state.usual_interval or 0):
            self._taken_after = state.advanced
            self._ask([])

    def _before_a_grace_period_ends(self, now: float) -> None:
        for number, injection in self._records.injections.items():
            if injection.signalled and number not in self._before_a_kill:
                lead = min(_PATIENCE, _OF_A_GRACE_PERIOD * (injection.grace_ends - injection.signalled.t))
                if now > injection.grace_ends - lead:
                    self._before_a_kill.add(number)
                    if any(
                        rank.ended is None and rank.joined.t < injection.fired.t
                        for rank in self._records.ranks
                    ):
                        self._ask([])

    def at_the_end(self) -> None:
        ending, state = self._records.ending, self._state
        assert ending is not None
        if ending.reason in ("stalled", "timeout") or ending.code == "start-timeout":
            self._ask([])
        elif behind := [
            replica
            for replica in self._replicas
            for rank in self._records.first_ranks[replica][-1:]
            if rank.running and rank.step < state.step - 1
        ]:
            self._ask(behind)

    def are_awaited(self, now: float) -> bool:
        wanted, answers = self._records.stack_dumps.get(len(self._records.stack_dumps) - 1, (None, {}))
        return wanted is not None and len(answers) < self._asked and now < wanted.t + _PATIENCE

    def _ask(self, left_behind: list[int]) -> None:
        number, replicas = len(self._records.stack_dumps), left_behind or self._replicas
        ranks = (rank for replica in replicas for rank in self._records.current(replica).ranks.values())
        self._asked = sum(rank.ended is None for rank in ranks)
        self._state.journal.note(StacksWanted, number=number, left_behind=left_behind)
        for replica in replicas:
            self._cluster.send(replica, TakeStacks(number))
