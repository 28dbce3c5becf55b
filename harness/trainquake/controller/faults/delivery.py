"""Sends each injection to the hosts of its victim, and merges what they report of it."""

from __future__ import annotations

import time
from dataclasses import dataclass

from trainquake.controller.faults.far_sides import FarSides
from trainquake.controller.hosts.cluster import Cluster
from trainquake.history import events as ev
from trainquake.history.model import InjectionRecord
from trainquake.history.records import Records
from trainquake.host.protocol import Component
from trainquake.host.protocol.messages import Inject, Redirect, SocketRule
from trainquake.scenario.faults.network import NetworkFault


@dataclass
class _OnSeveralHosts:
    """It lands when it has landed on one of them, and ends when it has ended on all."""

    unapplied: int
    unfinished: int
    landed: bool = False
    ended: ev.FaultEnded | None = None


class Delivery:
    def __init__(self, records: Records, cluster: Cluster) -> None:
        self._records = records
        self._plan = records.plan
        self._cluster = cluster
        self.far_sides = FarSides(cluster.channels, cluster.ports)
        self._node_of_rank: dict[tuple[Component, int], int] = {}
        self._spread: dict[int, _OnSeveralHosts] = {}

    def inject(self, injection: InjectionRecord, wait: float) -> None:
        fault, fired, channels = injection.fault, injection.fired, self._cluster.channels[injection.component]
        nodes = list(range(len(channels)))
        if fired.rank is not None or fault.in_rank:
            nodes = [self._node_of_rank.get((fired.component, fired.rank or 0), 0)]
        if len(nodes) > 1:
            self._spread[fired.injection] = _OnSeveralHosts(len(nodes), len(nodes))
        due, job = time.monotonic() + wait, self._plan.job
        for node in nodes:
            request = Inject(
                injection=fired.injection,
                kind=fault.kind,
                settings=fault.settings(),
                component=fired.component,
                attempt=fired.attempt,
                rank=fired.rank,
                in_rank=fault.in_rank,
                spares_launcher=fault.fatal and job.restart_policy.is_the_jobs_own and not job.is_launcher,
                phase=fault.firing_phase,
                step=fired.step,
                first_victim=min(fault.aim.group(job.replicas), default=fired.component),
                seed=self._plan.occurrences[fired.occurrence].draw,
                due=due + channels[node].offset,
                cwd=self._plan.command_folder,
                far_side=self.far_sides.seen_from(channels[node], self._others(injection)),
                tells_far_side=node == 0,
            )
            self._cluster.send(fired.component, request, node)

    def redirect(self) -> None:
        """A host has been replaced, so the faults in force have to know its new address."""
        for each in self._records.injections.values():
            if isinstance(each.fault, NetworkFault) and not (each.ended or each.missed):
                for node, channel in enumerate(self._cluster.channels[each.component]):
                    far_side = self.far_sides.seen_from(channel, self._others(each))
                    self._cluster.send(each.component, Redirect(each.fired.injection, far_side), node)
        self.far_sides.hosts_changed()

    def pass_on(self, rule: SocketRule) -> None:
        injection = self._records.injections[rule.injection]
        self.far_sides.pass_on(rule, injection.component, self._others(injection))

    def is_applied_everywhere(self, injection: int) -> bool:
        """Call this once for each host that has applied it."""
        if (spread := self._spread.get(injection)) is not None:
            spread.unapplied -= 1
        return spread is None or not spread.unapplied

    def merge(self, node: int, event: ev.Event) -> list[ev.Event]:
        """What is to be recorded of one host's event."""
        if isinstance(event, ev.Joined):
            self._node_of_rank[event.replica, event.rank] = node
        if not (self._spread and isinstance(event, ev.FaultLanded | ev.FaultEnded | ev.FaultMissed)):
            return [event]
        if (spread := self._spread.get(event.injection)) is None:
            return [event]
        if isinstance(event, ev.FaultLanded):
            first, spread.landed = not spread.landed, True
            return [event] if first else []
        spread.unfinished -= 1
        doubts: list[ev.Event] = []
        if isinstance(event, ev.FaultEnded):
            spread.ended = event
        elif event.code == "failed":
            doubts.append(
                ev.Gap(t=event.t, reason=f"a fault missed one of its victim's hosts: {event.reason}")
            )
        return doubts if spread.unfinished else [*doubts, spread.ended or event]

    def _others(self, injection: InjectionRecord) -> list[Component]:
        fault, plan = injection.fault, self._plan
        if not isinstance(fault, NetworkFault):
            return []
        return fault.others(injection.component, plan.job.replicas, plan.services)
