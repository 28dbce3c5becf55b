"""The end of a process's output, which says why it died."""

from __future__ import annotations

import re
from collections.abc import Iterable

#: Enough to reach back past torchrun's own report.
LINES_NEEDED = 300
_TORCHRUN = re.compile(r"torch/distributed/elastic/\S+:\d+\] (failed \(exitcode: (-?))?")


def last_words(output: Iterable[str], count: int) -> list[str]:
    # faulthandler ends with a list of every native module, which says nothing.
    lines = [line for line in output if not line.startswith("Extension modules:")]
    said = [_TORCHRUN.search(line) for line in lines]
    failures = [(number, each[2]) for number, each in enumerate(said) if each and each[1]]
    if failures and any("ChildFailedError" in line for line in lines[failures[-1][0] :]):
        # torchrun's report would push out the trainer's error. Only a signal is news that the trainer lacks.
        end, by_a_signal = failures[-1]
        own = [line for line, torchrun in zip(lines[:end], said, strict=False) if not torchrun]
        lines = [*own, lines[end]] if by_a_signal or not own else own
    return [line[-500:] for line in lines[-count:]]
