"""Chooses the seed of each pinned draw, so that a resumed run gets its twin's.

One seed for all draws does that, but it hides the odds of a choice: 0.1 is below both 0.3 and 0.7. It also
never ends a loop that waits for another number. So draws are counted wherever both runs count alike.
"""

from __future__ import annotations

import collections
import functools
import os
import threading
from typing import Any

import torch
from torch.utils.data._utils import fetch

from trainquake.host.probe.experiments.entropy import noise_seed_for
from trainquake.host.protocol.settings import SETTINGS

#: A choice draws at most this many. A larger draw shows its odds by itself, as a dropout's mask does.
_MOST_NUMBERS = 16
#: Not a line that fills a buffer now and then, since it may do that at other steps after a resume.
_STEPS_IN_A_ROW = 3
#: A line that draws this often in one pass is waiting for another number.
_MOST_IN_A_PASS = 20_000


class Seeds:
    def __init__(self) -> None:
        self.usual = noise_seed_for()
        self._step = -1
        #: The process and thread that commit. Others draw at no fixed step.
        self._trainer: tuple[int, int] | None = None
        self._draws_in_this_pass: collections.Counter[str] = collections.Counter()
        #: By line. One with no gradients counts as 0, since evaluation may share a line with training.
        self._choices_in_this_step: collections.Counter[str] = collections.Counter()
        self._steps_in_a_row: dict[str, int] = {}
        #: Has `draws`, by line, while a loader on this thread fetches a batch by its indices.
        self._batch = threading.local()
        self._watch_fetches()

    def next_for(self, line: str) -> int:
        experiment = SETTINGS.experiment
        varies = line in experiment.choice_lines and self._step >= experiment.choices_vary_after
        step = self._step if varies and self._trainer == _this_thread() else None
        if (draws := getattr(self._batch, "draws", None)) is not None:
            draws[line] += 1
            return noise_seed_for(line, step, "batch", draws[line])
        self._draws_in_this_pass[line] += 1
        if self._draws_in_this_pass[line] > _MOST_IN_A_PASS:
            return noise_seed_for(line, "waiting", self._draws_in_this_pass[line])
        return self.usual if step is None else noise_seed_for(line, step, self._choices_in_this_step[line])

    def has_drawn(self, line: str, drawn: Any) -> None:
        size = drawn.numel() if isinstance(drawn, torch.Tensor) else getattr(drawn, "size", 1)
        if not (isinstance(size, int) and size > _MOST_NUMBERS) and self._trainer == _this_thread():
            self._choices_in_this_step[line] += torch.is_grad_enabled()

    def pass_begins(self) -> None:
        self._draws_in_this_pass.clear()

    def committed(self, step: int) -> list[str]:
        """The lines that have now been found to make a choice in each step."""
        self._step, self._trainer = step, _this_thread()
        before = self._steps_in_a_row
        self._steps_in_a_row = {line: before.get(line, 0) + 1 for line in self._choices_in_this_step}
        self._choices_in_this_step.clear()
        return sorted(line for line, steps in self._steps_in_a_row.items() if steps == _STEPS_IN_A_ROW)

    def _watch_fetches(self) -> None:
        """Not a stream's, whose first batch after a resume may make earlier draws again."""
        kind: Any = fetch._MapDatasetFetcher
        fetch_batch = kind.fetch

        @functools.wraps(fetch_batch)
        def watched(*args: Any) -> Any:
            outer, self._batch.draws = getattr(self._batch, "draws", None), collections.Counter()
            try:
                return fetch_batch(*args)
            finally:
                self._batch.draws = outer

        kind.fetch = watched


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()
