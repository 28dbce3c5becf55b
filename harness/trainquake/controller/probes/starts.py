"""Answers the ranks of a job that has no count of steps which the probe could read."""

from __future__ import annotations

import math
from collections import Counter

from trainquake.history.alignment import holds_a_save, step_held
from trainquake.history.events import Held
from trainquake.history.model import Rank
from trainquake.history.records import Records
from trainquake.host.protocol.messages import Question, WhichStart, WhichStep


class Starts:
    def __init__(self, records: Records) -> None:
        self._records = records
        self._number = len(records.ranks) - 1
        #: For each node and rank of this start, its attempt and its launcher's count of restarts.
        self._members: dict[tuple[int, int], tuple[int, int]] = {}
        #: By the start, and by how often its ranks have asked. One that warms up before its load asks twice.
        self._steps: dict[tuple[str, int], int] = {}
        self._asked: Counter[Rank] = Counter()

    def answer(self, node: int, question: Question) -> int:
        if isinstance(question, WhichStart):
            return self._start_of(node, question)
        assert isinstance(question, WhichStep)
        rank = self._records.attempt(node, question.attempt).ranks[question.rank]
        self._asked[rank] += 1
        # The first to ask decides, so that all count alike.
        if (key := (rank.start, self._asked[rank])) not in self._steps:
            held = Held(question.layout, question.items)
            is_training = any(round_.committed for round_ in rank.rounds) and not holds_a_save(
                self._records, rank, held
            )
            self._steps[key] = (
                rank.step - 1 if is_training else step_held(self._records, rank, held, math.inf)
            )
        return self._steps[key]

    def _start_of(self, node: int, question: WhichStart) -> int:
        asker, own = (node, question.rank), (question.attempt, question.restarts)
        is_restarted = any(other[0] == node and theirs != own for other, theirs in self._members.items())
        if not self._members or asker in self._members or is_restarted or self._has_lost_a_member():
            self._number, self._members = self._number + 1, {}
        self._members[asker] = own
        return self._number

    def _has_lost_a_member(self) -> bool:
        for (node, number), (attempt, _) in self._members.items():
            current = self._records.current(node)
            # Until a member's own event has arrived, the rank of that number is the last start's.
            rank = current.ranks.get(number)
            if current.number != attempt or (rank and rank.start == str(self._number) and _has_died(rank)):
                return True
        return False


def _has_died(rank: Rank) -> bool:
    """Not so one that has finished. Ranks that do not wait for each other may do so before the last joins."""
    return rank.crashed is not None or (rank.ended is not None and not rank.ended.clean)
