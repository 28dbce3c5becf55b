"""Answers the ranks of a job that has no count of steps which the probe could read."""

from __future__ import annotations

import os
from collections.abc import Iterator

from trainquake.history.events import Held
from trainquake.history.layouts import PartIndex, digest_at
from trainquake.history.model import Rank
from trainquake.history.records import Records
from trainquake.host.protocol import combined
from trainquake.host.protocol.messages import Question, WhichStep


class Starts:
    def __init__(self, records: Records) -> None:
        self._records = records
        self._number = len(records.ranks) - 1
        #: The attempt of each node and rank of this start.
        self._members: dict[tuple[int, int], int] = {}
        self._steps: dict[str, int] = {}

    def answer(self, node: int, question: Question) -> int:
        if not isinstance(question, WhichStep):
            return self._start_of(node, question)
        rank = self._records.attempt(node, question.attempt).ranks[question.rank]
        # The first to ask decides. If the others hold another step's state, `resume-parity` says so.
        if rank.start not in self._steps:
            self._steps[rank.start] = self._step_of(rank, Held(question.layout, question.items))
        return self._steps[rank.start]

    def _start_of(self, node: int, question: Question) -> int:
        def is_over(place: tuple[int, int], attempt: int) -> bool:
            current = self._records.current(place[0])
            return current.number != attempt or (
                place[1] in current.ranks and not current.ranks[place[1]].running
            )

        place = node, question.rank
        if (
            not self._members
            or place in self._members
            or any(is_over(*each) for each in self._members.items())
        ):
            self._number, self._members = self._number + 1, {}
        self._members[place] = question.attempt
        return self._number

    def _step_of(self, rank: Rank, held: Held) -> int:
        """When the job last held these weights, or else this optimizer, or else saved what was read."""
        earlier = [each for each in self._records.ranks if each.start != rank.start]
        for kind in ("parameters", "optimizer"):
            if own := self._digests(held, kind):
                found = [step for each in reversed(earlier) for step in self._steps_with(each, kind, own)]
                if found and (kind == "optimizer" or not self._is_initial(earlier, held)):
                    # Weights may stay as they are for a while, as under a learning rate of 0.
                    saved = {save.step for each in earlier for save in each.saves}
                    return max(found, key=lambda step: (step in saved, step))
        return 0 if self._is_initial(earlier, held) else self._step_of_files(earlier)

    def _is_initial(self, earlier: list[Rank], held: Held) -> bool:
        own = self._digests(held, "parameters")
        return any(each.began and self._digests(each.began.held, "parameters") == own for each in earlier)

    def _steps_with(self, rank: Rank, kind: str, wanted: list[str]) -> Iterator[int]:
        yield from (save.step for save in rank.saves if self._digests(save.held, kind) == wanted)
        for round_ in rank.rounds:
            if (digest := round_.digest) and digest.layout is not None:
                places = _places(self._records.layouts[digest.layout], kind)
                if sorted(digest_at(digest.parts, place) for place in places) == wanted:
                    yield round_.step

    def _digests(self, held: Held, kind: str) -> list[str]:
        layout = self._records.layouts[held.layout]
        return sorted(combined(layout.items(held.items, place)) for place in _places(layout, kind))

    def _step_of_files(self, earlier: list[Rank]) -> int:
        steps = {save.path: save.step for each in earlier for save in each.saves}
        # By the path from the checkpoint folder, through every renaming.
        written: dict[str, int] = {}
        for each in self._records.file_operations:
            if each.kind in ("create", "mkdir") and each.step >= 0:
                written[each.path] = each.step
            elif each.kind == "rename":
                moved = [path for path in written if os.path.join(path, "").startswith(f"{each.path}/")]
                written |= {each.to + path.removeprefix(each.path): written.pop(path) for path in moved}
                written.setdefault(each.to, max(each.step, 0))
        last_sign = max((each.rounds[0].started.t for each in earlier if each.rounds), default=0.0)
        reads = [each.path for each in self._records.disk_reads if each.t > last_sign]
        known = (
            next((step for name, step in written.items() if path.endswith(f"/{name}")), steps.get(path, 0))
            for path in reversed(reads)
        )
        return next(filter(None, known), 0)


def _places(layout: PartIndex, kind: str) -> list[int]:
    """An optimizer that has not stepped has no items, and would match any other."""
    return [place for place, part in enumerate(layout.parts) if part.kind == kind and part.items]
