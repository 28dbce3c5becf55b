"""The job's command starts the lighthouse and all replicas, and restarts them. This side finds them.

The service's agents, one on each machine, hear of each new process. Each replica gets an agent of its own on
every machine where one of its ranks turns up, so faults reach it as they reach any other replica.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from trainquake.controller.hosts.cluster import Cluster
from trainquake.controller.journal import Journal
from trainquake.controller.orchestrators.base import Orchestrator
from trainquake.controller.orchestrators.spawner import Spawner
from trainquake.errors import BackendError
from trainquake.history.events import Event, Gap, ServiceFound, Spawned
from trainquake.host.protocol import LAUNCHER_VARIABLE, Component
from trainquake.host.protocol.messages import (
    AwaitLauncher,
    DaemonEnded,
    Found,
    FromDaemon,
    Identity,
    StartTraining,
)
from trainquake.words import counted, exit_status, seconds

#: While replicas are being counted, no more are expected once none has come for this long.
_QUIET = 8.0


class _Asker(NamedTuple):
    token: str
    #: Which of the service's hosts it is on.
    machine: int
    component: Component
    attempt: int


class OwnLauncher(Orchestrator):
    def __init__(self, journal: Journal, cluster: Cluster, spawner: Spawner, counts_replicas: bool) -> None:
        self._journal, self._cluster, self._spawner = journal, cluster, spawner
        self._records, self._plan = journal.records, journal.records.plan
        (self._service,) = self._plan.services
        self._socket = f"trainquake-launcher-{os.urandom(8).hex()}"
        self._is_counting = counts_replicas
        self._started = False
        self._ended: DaemonEnded | None = None
        self._last_found = 0.0
        #: The replica and the attempt of each replica id, and the last attempt of each component.
        self._known: dict[str, tuple[int, int]] = {}
        self._attempts: dict[Component, int] = {}
        #: For each replica, the machines that it has an agent on, in the order of its hosts.
        self._machines: dict[Component, list[int]] = {}
        self._askers: list[_Asker] = []
        self._surplus = ""

    def observe(self, event: Event) -> None:
        if isinstance(event, Spawned):
            self._last_found = event.t

    def tick(self, now: float) -> None:
        cluster = self._cluster
        if not self._started:
            self._started = True
            cluster.send(self._service, AwaitLauncher(self._socket))
            cluster.send(self._service, self._spawner.launcher({LAUNCHER_VARIABLE: self._socket}), 0)
            cluster.extend(self._service, cluster.launching.launchers_machines)
        self._askers = [each for each in self._askers if not self._answer(each)]
        found = [self._records.current(each) for each in self._machines]
        if self._is_counting and found and all(each.up for each in found) and now > self._last_found + _QUIET:
            self._is_counting = False
            cluster.send_to_replicas(StartTraining())

    def will_run(self, component: Component) -> bool:
        attempt = self._records.current(component)
        if self._ended is not None:
            # Its agent may not have reported its end yet.
            return len(attempt.exits) < len(attempt.spawned)
        was_hit = any(
            each.fault.fatal and (each.component, each.fired.attempt) == (component, attempt.number)
            for each in self._records.injections.values()
        )
        if was_hit or not attempt.exits or any(each.code for each in attempt.exits):
            return True
        # Only the launcher knows whether that exit was a success, and it may be waiting for its lighthouse.
        return self._journal.now() - attempt.exits[-1].t < self._plan.expect.max_stall / 2

    def has_finished(self, before: float) -> bool:
        exits = [self._records.current(replica).exits for replica in self._machines]
        return bool(exits) and all(
            own and all(not end.code or end.t < before for end in own) for own in exits
        )

    def start_problem(self, is_late: bool) -> str:
        found, wanted = len(self._machines), self._plan.job.replicas
        if self._surplus:
            return self._surplus
        if self._ended is not None:
            said = next((line.strip() for line in reversed(self._ended.tail) if line.strip()), "")
            fix = "; it has to wait for what it starts" * (self._ended.code == 0) or f": {said}" * bool(said)
            return f"the launcher ended with {exit_status(self._ended.code)} before a step was committed{fix}"
        within = f"within job.timeouts.start ({seconds(self._plan.timeout('start'))})"
        if is_late and not found:
            needs = "; its nodes have to share the run's folder" * (self._plan.profile.backend != "local")
            return f"the launcher started no rank that built a torchft Manager {within}{needs}"
        if is_late and found < wanted and not self._is_counting:
            return f"the launcher started {counted(found, 'replica')} {within}, and job.replicas is {wanted}"
        return ""

    def handle(self, component: Component, node: int, message: FromDaemon) -> None:
        if self._records.ending is not None:
            return
        if isinstance(message, DaemonEnded):
            self._ended = message
            # Above 128 a shell has died of a signal, as when its own trap ends its process group.
            if 0 < message.code < 128 and self._records.clock is not None:
                self._journal.note(Gap, reason=f"the launcher ended with {exit_status(message.code)}")
        elif isinstance(message, Found) and message.service:
            self._journal.note(ServiceFound, component=message.service, settings=message.settings)
            self._askers.append(
                _Asker(message.token, node, message.service, self._next_attempt(message.service))
            )
        elif isinstance(message, Found):
            self._found_a_rank(message, node)

    def _found_a_rank(self, found: Found, machine: int) -> None:
        if found.replica_id not in self._known:
            if (replica := next(filter(self._is_free, self._likely(found)), None)) is None:
                more = (
                    f"the launcher runs more replicas than job.replicas, which is {self._plan.job.replicas}"
                )
                if self._records.clock is not None:
                    raise BackendError(f"{more}: it has started one without ending the one before")
                self._surplus = f"{more}; raise that"
                return
            self._known[found.replica_id] = replica, self._next_attempt(replica)
        replica, attempt = self._known[found.replica_id]
        self._askers.append(_Asker(found.token, machine, replica, attempt))
        self._machines.setdefault(replica, [])

    def _likely(self, found: Found) -> Iterator[int]:
        """The replica that had this name before; the launcher's own number for it; or else any."""
        name = found.replica_id.rpartition(":")[0]
        yield from (
            replica for known, (replica, _) in self._known.items() if name and known.startswith(f"{name}:")
        )
        numbers = [found.number, *map(int, re.findall(r"\d+$", name))]
        yield from (each for each in numbers if each is not None and each < self._plan.job.replicas)
        # One that never ran comes first, since a name that is new is rarely a restart.
        yield from sorted(range(self._plan.job.replicas), key=lambda each: each in self._attempts)

    def _is_free(self, replica: int) -> bool:
        if replica not in self._attempts:
            return True
        return bool(self._records.attempt(replica, self._attempts[replica]).exits)

    def _next_attempt(self, component: Component) -> int:
        self._attempts[component] = self._attempts.get(component, -1) + 1
        return self._attempts[component]

    def _answer(self, asker: _Asker) -> bool:
        """False while its agent is not there yet."""
        cluster, component = self._cluster, asker.component
        host = reception = cluster.hosts(self._service)[asker.machine]
        if component != self._service:
            machines = self._machines[component]
            is_idle = len(cluster.channels.get(component, ())) == len(machines)
            # One at a time, so that its hosts come in this order.
            if asker.machine not in machines and is_idle:
                machines.append(asker.machine)
                cluster.extend(
                    component, lambda waiting: [cluster.launching.beside(reception, component, waiting)]
                )
                return False
            if not (is_idle and cluster.has_host(component)):
                return False
            host = cluster.hosts(component)[machines.index(asker.machine)]
        assert host.hello is not None
        agent = os.path.join(host.hello.folder, "probes")
        cluster.send(self._service, Identity(asker.token, component, asker.attempt, agent), asker.machine)
        return True
