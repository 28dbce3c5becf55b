"""`host-loss`: the one fault that belongs to the backend, since no agent survives it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from trainquake.controller.hosts.cluster import Cluster
from trainquake.controller.journal import Journal
from trainquake.history.events import Exited, FaultEnded, FaultLanded, FaultMissed, RankEnded
from trainquake.history.model import InjectionRecord
from trainquake.host.protocol import Component


@dataclass
class _Loss:
    #: None if the orchestrator has given the host up.
    injection: InjectionRecord | None
    since: float
    how: str
    released: bool = False


class HostLosses:
    def __init__(self, journal: Journal, cluster: Cluster) -> None:
        self._journal = journal
        self._cluster = cluster
        self._losses: dict[Component, _Loss] = {}

    def __contains__(self, component: Component) -> bool:
        return component in self._losses

    def since(self, component: Component) -> float:
        return self._losses[component].since

    def begin(self, component: Component, injection: InjectionRecord | None = None) -> None:
        since = self._journal.now()
        self._losses[component] = _Loss(injection, since, self._cluster.lose(component))

    def closed(self, component: Component) -> InjectionRecord | None:
        """The last of the lost hosts' channels has closed."""
        self._record_what_ended(component)
        self._cluster.release(component)
        return self._losses[component].injection

    def released(self, component: Component) -> None:
        loss = self._losses[component]
        loss.released = True
        if loss.injection is not None:
            ended = len(self._journal.records.attempt(component, loss.injection.fired.attempt).exits)
            proof = f"{loss.how}; its agent is gone, and processes that ended with it: {ended}"
            self._journal.note(
                FaultLanded, t=loss.since, injection=loss.injection.fired.injection, proof=proof
            )

    def tick(self, now: float, wanted_since: Callable[[Component], float | None]) -> None:
        for component, loss in list(self._losses.items()):
            end = loss.since + (loss.injection.fault.lasts if loss.injection else 0)
            if not loss.released or now < end:
                continue
            if loss.injection is not None and loss.injection.ended is None:
                self._journal.note(FaultEnded, t=end, injection=loss.injection.fired.injection, proof="")
            if (since := wanted_since(component)) is not None:
                del self._losses[component]
                self._cluster.connect(component, since=max(end, since))

    def _record_what_ended(self, component: Component) -> None:
        """An agent that went with its host could not report what ended there."""
        journal, loss = self._journal, self._losses[component]
        attempt = journal.records.current(component)
        when = {"t": max(loss.since, journal.records.latest), "attempt": attempt.number}
        for number, rank in attempt.ranks.items():
            if rank.ended is None:
                journal.note(RankEnded, **when, replica=rank.replica, rank=number, clean=False)
        unreported = [each.rank for each in attempt.spawned]
        for end in attempt.exits:
            if end.rank in unreported:
                unreported.remove(end.rank)
        for which in unreported:
            journal.note(Exited, **when, component=component, rank=which, code=-9, requested=True)
        for injection in journal.records.injections.values():
            if (
                injection.component == component
                and injection is not loss.injection
                and not (injection.ended or injection.missed)
            ):
                if injection.landed:
                    journal.note(
                        FaultEnded,
                        t=loss.since,
                        injection=injection.fired.injection,
                        proof="its host was lost",
                    )
                else:
                    journal.note(
                        FaultMissed,
                        injection=injection.fired.injection,
                        reason="its host was lost",
                        code="gone",
                    )
