"""A network fault's rule on the job's own sockets, on the victim's host and on the far side's."""

from __future__ import annotations

import dataclasses
import itertools
import sys
from typing import Literal

from trainquake.host.injectors.victims import HostInjection
from trainquake.host.network.watcher import NetworkWatcher
from trainquake.host.plugins.injection import Missed
from trainquake.host.protocol.messages import RuleStatus, SocketRule

Direction = Literal["both", "inbound", "outbound"]
#: As long as a channel may be down.
_PATIENCE = 60.0


class SocketRules:
    """Each change returns when it is in force on every host. Leaving the context ends the fault."""

    def __init__(self, injection: HostInjection, watcher: NetworkWatcher, direction: Direction) -> None:
        self._injection, self._watcher = injection, watcher
        self._inbound, self._outbound = direction != "outbound", direction != "inbound"
        self._number = injection.request.injection
        self._serials = itertools.count(1)

    def __enter__(self) -> SocketRules:
        if problem := self._watcher.unseen_rank():
            raise Missed(problem)
        self._injection.when_redirected = lambda: self._watcher.redirect(
            self._number, self._injection.far_side
        )
        return self

    def __exit__(self, *_: object) -> None:
        last = dataclasses.replace(self._nothing(), serial=sys.maxsize, is_last=True)
        self._injection.tell_far_side(last)
        self._watcher.set_rule(last)

    def cut(self) -> None:
        rule = dataclasses.replace(self._nothing(), is_cut=True)
        self._set(
            dataclasses.replace(rule, drops=self._inbound), dataclasses.replace(rule, drops=self._outbound)
        )

    def delay(self, delay: float, jitter: float) -> None:
        nothing = self._nothing()
        late = dataclasses.replace(nothing, delay=delay, jitter=jitter)
        self._set(late if self._outbound else nothing, late if self._inbound else nothing)

    def lift(self) -> None:
        self._set(nothing := self._nothing(), nothing)

    def hits(self) -> int:
        """Packets dropped, or sends delayed."""
        return self._own.hits + self._far.hits * self._injection.request.tells_far_side

    def mean_wait(self) -> float:
        return (self._own.waited + self._far.waited) / (self._own.hits + self._far.hits)

    @property
    def _far(self) -> RuleStatus:
        return self._watcher.far_sides.get(self._number) or RuleStatus(self._number, 0)

    def _nothing(self) -> SocketRule:
        return SocketRule(
            injection=self._number, serial=next(self._serials), far_side=self._injection.far_side
        )

    def _set(self, here: SocketRule, there: SocketRule) -> None:
        injection = self._injection
        injection.tell_far_side(there)
        self._own = self._watcher.set_rule(here)
        if not (
            injection.wait(_PATIENCE, lambda: self._far.serial >= there.serial) or injection.closing.is_set()
        ):
            raise Missed(f"the agents on its far side did not answer in {_PATIENCE:g} s")
        if problem := self._far.problem or self._watcher.unseen_rank():
            raise Missed(problem)
