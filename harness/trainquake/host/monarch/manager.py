"""The orchestration manager: Monarch's client.

It gives each replica's actor its hosts, and asks for others.
"""

from __future__ import annotations

import json
import os
import sys
import traceback
from typing import Any

import monarch.actor

from trainquake.host.monarch import replica as supervision
from trainquake.host.monarch.attempts import name_of
from trainquake.host.monarch.registration import register_daemon
from trainquake.host.protocol import Component, Fields
from trainquake.host.protocol.connection import in_background
from trainquake.host.protocol.messages import (
    ComponentFinished,
    DaemonReady,
    GiveUp,
    HostsNeeded,
    RunOnHosts,
    Spawn,
)


class OrchestrationManager:
    def __init__(self, address: str, policy: Fields) -> None:
        self._policy = policy
        self._actors: dict[Component, Any] = {}
        self._meshes: list[Any] = []
        self._controller = register_daemon("manager")
        in_background(self._pass_on_reports)
        monarch.actor.enable_transport(f"tcp://{address}:0")
        # By default it would end this process, for instance when a host that was given up is missed.
        monarch.actor.unhandled_fault_hook = lambda failure: print(failure.report(), flush=True)

    def serve(self) -> None:
        self._controller.send(DaemonReady("manager"))
        for message in self._controller.receive():
            if isinstance(message, RunOnHosts):
                self._start(message.component, message.workers, message.requests)
            elif isinstance(message, GiveUp):
                supervision.given_up.add(message.component)

    def _pass_on_reports(self) -> None:
        while True:
            self._controller.send(supervision.reports.get())

    def _start(self, component: Component, workers: list[str], requests: list[Spawn]) -> None:
        if component not in self._actors:
            self._actors[component] = monarch.actor.this_proc().spawn(
                name_of(component), supervision.ReplicaActor, component, self._policy
            )
        name = f"hosts{len(self._meshes)}"
        hosts = monarch.actor.attach_to_workers(ca="trust_all_connections", workers=workers, name=name)
        self._meshes.append(hosts)
        in_background(self._follow, component, hosts, requests)

    def _follow(self, component: Component, hosts: Any, requests: list[Spawn]) -> None:
        try:
            # A mesh cannot be sent before it is there, and one that never comes must not hold up the rest.
            hosts.initialized.get()
        except Exception as error:
            supervision.reports.put(HostsNeeded(component, f"its worker cannot be reached: {error}"))
            return
        try:
            reason = self._actors[component].run_on.call_one(hosts, requests).get()
        except Exception:
            traceback.print_exc()
            os._exit(1)
        supervision.reports.put(HostsNeeded(component, reason) if reason else ComponentFinished(component))


if __name__ == "__main__":
    OrchestrationManager(sys.argv[1], json.loads(sys.argv[2])).serve()
