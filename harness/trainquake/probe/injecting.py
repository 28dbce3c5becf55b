"""Applies the faults that the agent hands to this rank, each on the thread where it belongs."""

from __future__ import annotations

import collections
import functools
import sys
from collections.abc import Callable
from typing import Any

from trainquake.injectors import collective, hardware, interpreter, rccl
from trainquake.injectors.hit import Report
from trainquake.probe.link import Link
from trainquake.wire import Message

_AT_ONCE = {"exit": interpreter.exit_at_once, "gil-hold": interpreter.gil_hold}
_IN_THE_TRAINER = {
    "exception": interpreter.exception,
    "oom": interpreter.oom,
    "gpu-error": hardware.gpu_error,
    "gpu-hang": hardware.gpu_hang,
}


class Injections:
    def __init__(self, link: Link, parameters: Callable[[], list[Any]]) -> None:
        self.replicas_gate = collective.Gate()
        self._link = link
        self._parameters = parameters
        self._deferred: collections.deque[Callable[[], None]] = collections.deque()

    def accept(self, request: Message) -> None:
        kind, hit = request["kind"], Report(request, self._link.send)
        if kind in _AT_ONCE:
            _AT_ONCE[kind](hit)
        elif kind in _IN_THE_TRAINER:
            self._deferred.append(functools.partial(_IN_THE_TRAINER[kind], hit))
        elif kind in rccl.MODES:
            rccl.arm(kind, hit)
        elif kind == "bit-flip" and hit.settings["tensor"] == "parameter":
            self._deferred.append(lambda: hardware.flip_a_bit(hit, self._parameters()))
        elif kind == "bit-flip" or hit.settings["group"] == "replicas":
            self.replicas_gate.add(kind, hit)
        elif not sys.modules["torch.distributed"].is_initialized():
            hit.missed('the rank has no process group of its own; use group = "replicas"')
        elif kind == "collective-abort":
            self._deferred.append(functools.partial(collective.abort_ranks, hit))
        else:
            collective.ranks_gate().add(kind, hit)

    def run_deferred(self) -> None:
        """The one place where the probe raises into the trainer."""
        while self._deferred:
            self._deferred.popleft()()
