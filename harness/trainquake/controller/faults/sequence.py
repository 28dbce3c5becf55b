"""Holds back the entries that have `when`, until their turn."""

from __future__ import annotations

import collections
from collections.abc import Collection

from trainquake.controller.job_state import JobState
from trainquake.scenario.faults.trigger import DURING_RECOVERY


class Sequence:
    def __init__(self, state: JobState) -> None:
        self._state = state
        self._plan = plan = state.plan
        by_step = [index for index, each in enumerate(plan.occurrences) if each.at is None]
        self._by_step = sorted(by_step, key=lambda index: plan.occurrences[index].entry)
        self.held = collections.deque(index for index in self._by_step if plan.fault_of(index).when)
        #: When each was let go, or for the others when its step came.
        self._since: dict[int, float] = {}

    def next_turn(self, now: float, waiting: Collection[int]) -> int | None:
        """The occurrence to arm now, given those that are armed and have not fired."""
        if not self.held or self._state.records.clock is None:
            return None
        index = self.held[0]
        entry = self._plan.occurrences[index].entry
        above = [each for each in self._by_step if self._plan.occurrences[each].entry < entry]
        settled = self._has_recovered() and not any(each in waiting for each in above)
        if not settled and not (
            self._plan.fault_of(index).when == DURING_RECOVERY and self._has_landed(entry - 1)
        ):
            return None
        self._since[index] = now
        return self.held.popleft()

    def too_late(self, now: float, index: int) -> bool:
        """Whether an armed one has lost its chance. It then counts as not landed, and holds up no other."""
        fault = self._plan.fault_of(index)
        if fault.when == DURING_RECOVERY:
            return self._has_recovered()
        if not (self.held or fault.when) or (fault.at_step or 0) > self._state.step:
            self._since[index] = now
        return now - self._since.setdefault(index, now) > self._plan.expect.max_recovery

    def _has_recovered(self) -> bool:
        return self._state.settled and not any(self._state.awaited()) and not self._state.lagging()

    def _has_landed(self, entry: int) -> bool:
        injections = self._state.records.injections.values()
        return any(
            injection.landed and self._plan.occurrences[injection.fired.occurrence].entry == entry
            for injection in injections
        )
