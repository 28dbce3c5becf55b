"""Monarch decides on every restart. This side starts its workers and its manager, and gets it hosts."""

from __future__ import annotations

import json
import math
import re

from trainquake.backends.warm import IMPORT_ENV
from trainquake.errors import BackendError, Unsupported
from trainquake.history.events import Escalated, Event, HostGranted, Listening, Noticed
from trainquake.orchestrators import Orchestrator
from trainquake.orchestrators.crash_loops import MAX_UNEXPLAINED, CrashLoops
from trainquake.runner.cluster import Cluster
from trainquake.runner.host_loss import HostLosses
from trainquake.runner.journal import Journal
from trainquake.runner.spawner import Spawner
from trainquake.scenario.models import MonarchSettings
from trainquake.scenario.plan import Plan
from trainquake.wire import LIGHTHOUSE, Message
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
        self._bare = set(range(LIGHTHOUSE, plan.job.replicas))
        self._workers: dict[int, dict[int, str]] = {}
        #: Replicas that the manager is waiting to be given hosts for.
        self._wanted = {LIGHTHOUSE}
        self._escalated: dict[int, float] = {}
        self._over: set[int] = set()
        self._manager_is_ready = False

    def observe(self, event: Event) -> None:
        self._crash_loops.observe(event)
        if isinstance(event, Listening) and event.incarnation == 0:
            self._wanted |= set(range(self._plan.job.replicas))
        elif isinstance(event, HostGranted):
            self._bare.add(event.replica)
            self._escalated.pop(event.replica, None)

    def tick(self, now: float) -> None:
        for replica in [replica for replica in self._bare if self._cluster.has_host(replica)]:
            self._bare.remove(replica)
            self._workers[replica] = {}
            for node, host in enumerate(self._cluster.hosts(replica)):
                self._serve(replica, node, "worker", host.address)
            if replica == LIGHTHOUSE:
                policy = self._plan.job.monarch.model_dump() | {"restart_delay": self._plan.job.restart_delay}
                self._serve(
                    replica, 0, "manager", self._cluster.hosts(replica)[0].address, json.dumps(policy)
                )
        for replica in [replica for replica in self._wanted if self._can_be_given(replica)]:
            self._wanted.remove(replica)
            workers = [address for _, address in sorted(self._workers.pop(replica).items())]
            requests = [request | {"replica": replica} for _, request in self._spawner.requests(replica, 0)]
            self._tell(replica=replica, workers=workers, requests=requests)

    def will_run(self, replica: int) -> bool:
        return replica not in self._over or not self._journal.records.current(replica).exits

    def wants_host_since(self, replica: int) -> float | None:
        return self._escalated.get(replica)

    def hear(self, replica: int, node: int, message: Message) -> None:
        if self._journal.records.ending is not None:
            return
        match message["says"]:
            case "ready" if message["name"] == "manager":
                self._manager_is_ready = True
            case "ready":
                self._workers.setdefault(replica, {})[node] = message["address"]
            case "noticed":
                self._noticed(message)
            case "escalate":
                self._escalate(message["replica"], message["reason"])
            case "done":
                self._over.add(message["replica"])
            case "ended" if replica not in self._host_losses and not message["requested"]:
                said = next((line for line in reversed(message["tail"]) if line.strip()), "")
                fix = "; install torchmonarch there" * ("No module named 'monarch" in said)
                where = self._cluster.hosts(replica)[node].name
                raise BackendError(
                    f"Monarch's {message['name']} on {where} ended with"
                    f" {exit_status(message['code'])}: {said}{fix}"
                )

    def _can_be_given(self, replica: int) -> bool:
        ready = len(self._workers.get(replica, ())) == len(self._cluster.hosts(replica))
        return self._manager_is_ready and ready and self._cluster.has_host(replica)

    def _noticed(self, message: Message) -> None:
        replica, incarnation, t = (
            message["replica"],
            message["incarnation"],
            self._journal.time_of(message["t"]),
        )
        # Of a duplicate, that it came is enough.
        text = self._journal.redactor.text(
            message["text"][-50_000:] if message["acted"] else _gist(message["text"])
        )
        self._journal.note(
            Noticed, t=t, replica=replica, incarnation=incarnation, report=text, acted=message["acted"]
        )
        if message["acted"]:
            self._crash_loops.died(replica, incarnation, t)
            if self._crash_loops.is_hopeless(replica):
                self._over.add(replica)
                self._tell(replica=replica)

    def _escalate(self, replica: int, reason: str) -> None:
        if replica == LIGHTHOUSE:
            raise BackendError(f"Monarch cannot start the lighthouse: {reason}")
        self._journal.note(Escalated, replica=replica, reason=reason)
        if replica not in self._over:
            self._wanted.add(replica)
            self._escalated[replica] = self._journal.now()
            if replica not in self._host_losses:
                self._host_losses.begin(replica)

    def _tell(self, **message: object) -> None:
        self._cluster.send(LIGHTHOUSE, {"op": "tell", "name": "manager", **message})

    def _serve(self, replica: int, node: int, name: str, *arguments: str) -> None:
        settings, host = self._plan.job.monarch, self._cluster.hosts(replica)[node]
        env = {
            **timeout_variables(settings),
            "MONARCH_FILE_LOG": "error",
            **(IMPORT_ENV if self._plan.job.command is None else {}),
            **host.env,
            **self._plan.variables,
        }
        log = f"monarch-{name}.{re.sub(r'[^a-zA-Z0-9.-]', '-', host.name)}.log"
        request = {"service": name, "incarnation": None, "cwd": None, "log": log, "env": env}
        self._spawner.start(replica, node, request | {"argv": [f"trainquake.actors.{name}", *arguments]})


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


def vet(plan: Plan) -> None:
    for entry, fault in plan.kinds() if plan.job.orchestrator == "monarch" else ():
        if fault.kind == "host-loss" and fault.target == "lighthouse":
            reason = "Monarch's manager is on the lighthouse's host, and nothing would restart it"
            raise Unsupported(reason, f"faults[{entry}]")


def _gist(report: str) -> str:
    return (report.strip().splitlines() or [""])[-1].strip()[:300]
