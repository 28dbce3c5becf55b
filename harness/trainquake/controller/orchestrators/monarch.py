"""Monarch decides on every restart. This side starts its workers and its manager, and gets it hosts."""

from __future__ import annotations

import json
import math
import re

from trainquake.backends.warm import IMPORT_ENV
from trainquake.controller.faults.host_loss import HostLosses
from trainquake.controller.hosts.cluster import Cluster
from trainquake.controller.journal import Journal
from trainquake.controller.orchestrators.base import Orchestrator
from trainquake.controller.orchestrators.crash_loops import MAX_UNEXPLAINED, CrashLoops
from trainquake.controller.orchestrators.spawner import Spawner
from trainquake.errors import BackendError, Unsupported
from trainquake.history.events import Escalated, Event, HostGranted, Listening, Noticed
from trainquake.host.protocol import Component, is_service
from trainquake.host.protocol.messages import (
    ComponentFinished,
    DaemonEnded,
    DaemonReady,
    FailureNoticed,
    FromDaemon,
    GiveUp,
    HostsNeeded,
    RunOnHosts,
    Spawn,
)
from trainquake.scenario.models import MonarchSettings
from trainquake.scenario.plan import Plan
from trainquake.words import exit_status

#: With Monarch's defaults, in seconds. Each would give up a silent host before `patience` is over.
_OTHER_TIMEOUTS = {
    "MESSAGE_DELIVERY_TIMEOUT": 30,
    "PENDING_ACTOR_DELIVERY_TIMEOUT": 30,
    "CHANNEL_RECONNECT_TIMEOUT": 60,
    "CHANNEL_TCP_KEEPALIVE_IDLE": 60,
    "MESH_ORPHAN_TIMEOUT": 60,
    "MESH_SUPERVISION_WATCHDOG_TIMEOUT": 120,
    "MESH_ATTACH_CONFIG_TIMEOUT": 60,
    "HOST_SPAWN_READY_TIMEOUT": 30,
    "MESH_PROC_SPAWN_MAX_IDLE": 30,
    "MESH_ACTOR_SPAWN_MAX_IDLE": 30,
}


class Monarch(Orchestrator):
    def __init__(self, journal: Journal, cluster: Cluster, spawner: Spawner, host_losses: HostLosses) -> None:
        self._journal = journal
        self._cluster = cluster
        self._spawner = spawner
        self._host_losses = host_losses
        self._plan = plan = journal.records.plan
        # Enough for it to try a second host.
        self._crash_loops = CrashLoops(journal.records, plan.job.monarch.restarts_in_place + MAX_UNEXPLAINED)
        #: Replicas whose hosts have no workers yet, and the addresses of those that have.
        self._bare = set(plan.components)
        #: The manager runs on this one's host.
        self._home = plan.components[0]
        self._workers: dict[Component, dict[int, str]] = {}
        #: Replicas that the manager is waiting to be given hosts for.
        self._wanted = set[Component](plan.services or plan.components)
        self._escalated: dict[Component, float] = {}
        self._over: set[Component] = set()
        self._manager_is_ready = False

    def observe(self, event: Event) -> None:
        self._crash_loops.observe(event)
        if (
            isinstance(event, Listening)
            and event.attempt == 0
            and self._journal.records.services_have_started
        ):
            self._wanted |= set(range(self._plan.job.replicas))
        elif isinstance(event, HostGranted):
            self._bare.add(event.component)
            self._escalated.pop(event.component, None)

    def tick(self, now: float) -> None:
        for component in [component for component in self._bare if self._cluster.has_host(component)]:
            self._bare.remove(component)
            self._workers[component] = {}
            for node, host in enumerate(self._cluster.hosts(component)):
                self._start_daemon(component, node, "worker", host.address)
            if component == self._home:
                policy = self._plan.job.monarch.model_dump() | {"restart_delay": self._plan.job.restart_delay}
                self._start_daemon(
                    component, 0, "manager", self._cluster.hosts(component)[0].address, json.dumps(policy)
                )
        for component in [component for component in self._wanted if self._can_be_given(component)]:
            self._wanted.remove(component)
            workers = [address for _, address in sorted(self._workers.pop(component).items())]
            requests = [request for _, request in self._spawner.requests(component, 0)]
            self._cluster.send(self._home, RunOnHosts(component, workers, requests))

    def will_run(self, component: Component) -> bool:
        return component not in self._over or not self._journal.records.current(component).exits

    def wants_host_since(self, component: Component) -> float | None:
        return self._escalated.get(component)

    def handle(self, component: Component, node: int, message: FromDaemon) -> None:
        if self._journal.records.ending is not None:
            return
        match message:
            case DaemonReady("manager"):
                self._manager_is_ready = True
            case DaemonReady(_, address):
                self._workers.setdefault(component, {})[node] = address
            case FailureNoticed():
                self._noticed(message)
            case HostsNeeded(needy, reason):
                self._escalate(needy, reason)
            case ComponentFinished(finished):
                self._over.add(finished)
            case DaemonEnded(name, code, requested=False) if component not in self._host_losses:
                said = next((line for line in reversed(message.tail) if line.strip()), "")
                host = self._cluster.hosts(component)[node].name
                installed = any(
                    each.name == host and "torchmonarch" in each.versions
                    for each in self._journal.records.hosts
                )
                fix = "" if installed else "; install torchmonarch there"
                raise BackendError(f"Monarch's {name} on {host} ended with {exit_status(code)}: {said}{fix}")

    def _can_be_given(self, component: Component) -> bool:
        ready = len(self._workers.get(component, ())) == len(self._cluster.hosts(component))
        return self._manager_is_ready and ready and self._cluster.has_host(component)

    def _noticed(self, message: FailureNoticed) -> None:
        component, attempt, t = message.component, message.attempt, self._journal.time_of(message.t)
        # Of a duplicate, that it came is enough.
        text = self._journal.redactor.text(
            message.report[-50_000:] if message.acted else _gist(message.report)
        )
        self._journal.note(
            Noticed, t=t, component=component, attempt=attempt, report=text, acted=message.acted
        )
        if message.acted:
            self._crash_loops.died(component, attempt, t)
            if self._crash_loops.is_crash_looping(component):
                self._over.add(component)
                self._cluster.send(self._home, GiveUp(component))

    def _escalate(self, component: Component, reason: str) -> None:
        if is_service(component):
            raise BackendError(f"Monarch cannot start the {component}: {reason}")
        self._journal.note(Escalated, component=component, reason=reason)
        if component not in self._over:
            self._wanted.add(component)
            self._escalated[component] = self._journal.now()
            if component not in self._host_losses:
                self._host_losses.begin(component)

    def _start_daemon(self, component: Component, node: int, name: str, *arguments: str) -> None:
        settings, host = self._plan.job.monarch, self._cluster.hosts(component)[node]
        env = {
            **timeout_variables(settings),
            "MONARCH_FILE_LOG": "error",
            **(IMPORT_ENV if self._plan.job.command is None else {}),
            **host.env,
            **self._plan.variables,
        }
        log = f"monarch-{name}.{re.sub(r'[^a-zA-Z0-9.-]', '-', host.name)}.log"
        argv = [f"trainquake.host.monarch.{name}", *arguments]
        # A worker starts the job's processes.
        is_guarded = name == "worker" and self._plan.job.command is not None
        request = Spawn(component=component, argv=argv, env=env, log=log, daemon=name, is_guarded=is_guarded)
        self._cluster.send(component, request, node)


def timeout_variables(settings: MonarchSettings) -> dict[str, str]:
    patience = settings.patience
    seconds = {
        "MESH_SUPERVISION_POLL_FREQUENCY": settings.poll,
        "MESH_GET_ACTOR_STATE_MAX_IDLE": patience,
        "MESH_GET_PROC_STATE_MAX_IDLE": patience,
        # A trainer that is waiting in a collective never leaves by itself.
        "PROCESS_EXIT_TIMEOUT": 1,
        **{name: max(default, 1.5 * patience) for name, default in _OTHER_TIMEOUTS.items()},
    }
    return {f"HYPERACTOR_{name}": f"{math.ceil(value * 1000)}ms" for name, value in seconds.items()}


def validate(plan: Plan) -> None:
    for entry, fault in plan.kinds() if plan.job.restart_policy.uses_monarch else ():
        if fault.kind == "host-loss" and fault.target == plan.components[0]:
            reason = f"Monarch's manager is on the {fault.target}'s host, and nothing would restart it"
            raise Unsupported(reason, f"faults[{entry}]")


def _gist(report: str) -> str:
    return (report.strip().splitlines() or [""])[-1].strip()[:300]
