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

from trainquake.actors import replica as supervision
from trainquake.actors.attempts import name_of
from trainquake.actors.door import as_service
from trainquake.wire import Message, in_background


class OrchestrationManager:
    def __init__(self, address: str, policy: Message) -> None:
        self._policy = policy
        self._actors: dict[int, Any] = {}
        self._meshes: list[Any] = []
        self._controller = as_service("manager")
        in_background(self._pass_on_reports)
        monarch.actor.enable_transport(f"tcp://{address}:0")
        # By default it would end this process, for instance when a host that was given up is missed.
        monarch.actor.unhandled_fault_hook = lambda failure: print(failure.report(), flush=True)

    def serve(self) -> None:
        self._controller.send({"says": "ready"})
        for message in self._controller.receive():
            if "workers" in message:
                self._start(message["replica"], message["workers"], message["requests"])
            else:
                supervision.given_up.add(message["replica"])

    def _pass_on_reports(self) -> None:
        while True:
            self._controller.send(supervision.reports.get())

    def _start(self, replica: int, workers: list[str], requests: list[Message]) -> None:
        if replica not in self._actors:
            self._actors[replica] = monarch.actor.this_proc().spawn(
                name_of(replica), supervision.ReplicaActor, replica, self._policy
            )
        name = f"hosts{len(self._meshes)}"
        hosts = monarch.actor.attach_to_workers(ca="trust_all_connections", workers=workers, name=name)
        self._meshes.append(hosts)
        in_background(self._follow, replica, hosts, requests)

    def _follow(self, replica: int, hosts: Any, requests: list[Message]) -> None:
        try:
            # A mesh cannot be sent before it is there, and one that never comes must not hold up the rest.
            hosts.initialized.get()
        except Exception as error:
            supervision.reports.put(
                {"says": "escalate", "replica": replica, "reason": f"its worker cannot be reached: {error}"}
            )
            return
        try:
            reason = self._actors[replica].run_on.call_one(hosts, requests).get()
        except Exception:
            traceback.print_exc()
            os._exit(1)
        supervision.reports.put(
            {"says": "escalate" if reason else "done", "replica": replica, "reason": reason}
        )


if __name__ == "__main__":
    OrchestrationManager(sys.argv[1], json.loads(sys.argv[2])).serve()
