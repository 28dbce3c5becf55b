"""Finds the lines that draw only a few numbers in each step, and pins each such draw to other numbers.

One number cannot show that the odds of a choice have changed: 0.1 is below both 0.3 and 0.7.
"""

from __future__ import annotations

import collections
import os
import threading
from typing import Any

import torch

from trainquake.host.probe.experiments import entropy
from trainquake.host.protocol.settings import SETTINGS

#: A larger draw shows its odds by itself, as a dropout's mask does.
_MOST_NUMBERS = 16
#: Not a line that fills a buffer now and then, since it may do that at other steps after a resume.
_STEPS_IN_A_ROW = 3


class Choices:
    def __init__(self) -> None:
        self._step = -1
        #: The process and thread that commit. Others draw at no fixed step.
        self._trainer: tuple[int, int] | None = None
        #: By line. A draw with no gradients counts as 0, since evaluation may share a line with training.
        self._draws_in_this_step: collections.Counter[str] = collections.Counter()
        self._steps_in_a_row: dict[str, int] = {}

    def seed_of(self, line: str) -> int | None:
        """None if that line gets the same numbers as ever."""
        experiment = SETTINGS.experiment
        varies = line in experiment.choice_lines and self._step >= experiment.choices_vary_after
        if not varies or self._trainer != _this_thread():
            return None
        return entropy.seed_for(line, self._step, self._draws_in_this_step[line])

    def has_drawn(self, line: str, drawn: Any) -> None:
        size = drawn.numel() if isinstance(drawn, torch.Tensor) else getattr(drawn, "size", 1)
        if not (isinstance(size, int) and size > _MOST_NUMBERS) and self._trainer == _this_thread():
            self._draws_in_this_step[line] += torch.is_grad_enabled()

    def committed(self, step: int) -> list[str]:
        """The lines that have now been found to make a choice in each step."""
        self._step, self._trainer = step, _this_thread()
        before = self._steps_in_a_row
        self._steps_in_a_row = {line: before.get(line, 0) + 1 for line in self._draws_in_this_step}
        self._draws_in_this_step.clear()
        return sorted(line for line, steps in self._steps_in_a_row.items() if steps == _STEPS_IN_A_ROW)


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()
