"""Applies the faults that the agent hands to this rank, each on the thread where it belongs."""

from __future__ import annotations

import collections
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from trainquake.host.injectors.collective_hook import CollectiveHook
from trainquake.host.injectors.command import UNDO_AT_THE_END
from trainquake.host.injectors.victims import RankInjection, RankVictim
from trainquake.host.plugins import installed
from trainquake.host.plugins.injection import apply
from trainquake.host.plugins.registry import IMPORTED, FaultKind
from trainquake.host.probe.agent_link.link import Link
from trainquake.host.protocol.connection import in_background
from trainquake.host.protocol.messages import Inject


class RankFaults:
    def __init__(
        self, link: Link, optimizers: Callable[[], list[Any]], parameters: Callable[[], list[Any]]
    ) -> None:
        self.replicas_hook = CollectiveHook()
        #: Set when the run is ending, which undoes the faults that are in force.
        self.closing = threading.Event()
        self._undoing: list[threading.Thread] = []
        self._link = link
        self._kinds = dict(IMPORTED.faults)
        self._deferred: collections.deque[Callable[[], None]] = collections.deque()
        self._victim = RankVictim(optimizers, parameters, self.replicas_hook, self._deferred.append)

    def import_plugins(self) -> None:
        """Before the first step, since an import in the middle of one could make the peers time out."""
        self._kinds = installed.available(os.path.dirname(os.environ["TRAINQUAKE_AGENT"]), "rank")

    def accept(self, request: Inject) -> None:
        """Called on the probe's own thread."""
        injection = RankInjection(request, self._link.send, self.closing, self._victim)
        with injection.guarded():
            kind = self._kinds[request.kind]
            if kind.manual:
                apply(kind, injection)
            else:
                self._deferred.append(functools.partial(self._apply, kind, injection))

    def run_deferred(self) -> None:
        """The one place where the probe raises into the trainer."""
        while self._deferred:
            self._deferred.popleft()()

    def undo_all(self) -> None:
        """The trainer is exiting by itself."""
        self.closing.set()
        for thread in self._undoing:
            thread.join(UNDO_AT_THE_END)
            if thread.is_alive():
                self._link.fail("a plug-in's fault was still being undone when its rank exited")

    def _apply(self, kind: FaultKind, injection: RankInjection) -> None:
        with injection.guarded():
            if finish := apply(kind, injection):
                # The trainer's thread may be stuck by then.
                self._undoing.append(in_background(injection.guarded()(finish)))
