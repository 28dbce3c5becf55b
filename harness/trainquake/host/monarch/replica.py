"""The actor that supervises one replica's mesh of processes, or a service's."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import queue
import time
from typing import Any

from monarch.actor import Actor, endpoint

from trainquake.host.monarch.attempts import Attempts, attempt_in
from trainquake.host.monarch.processes import ServiceActor, TrainerActor
from trainquake.host.protocol import PORT_VARIABLES, Component, Fields, is_service
from trainquake.host.protocol.messages import FailureNoticed, FromDaemon, Spawn

#: How Monarch says that a host has fallen silent. It never calls `__supervise__` for that.
_HOST_LOST = "no status received"


#: Shared with the manager, in whose process these actors live.
reports: queue.SimpleQueue[FromDaemon] = queue.SimpleQueue()
given_up: set[Component] = set()


class ReplicaActor(Actor):
    def __init__(self, component: Component, policy: Fields) -> None:
        self._component = component
        self._policy = policy
        self._attempts = Attempts(component, policy["restarts_in_place"])
        self._failure: asyncio.Future[str] | None = None

    async def __supervise__(self, failure: Any) -> bool:
        report = failure.report()
        if (attempt := attempt_in(f"{failure.mesh_name} {report}")) is not None:
            self._reported(attempt, report)
        return True

    @endpoint
    async def run_on(self, hosts: Any, requests: list[Spawn]) -> str:
        """Keep the replica running on these hosts. Returns why it needs others, or nothing if it is done."""
        self._attempts.moved()
        while self._component not in given_up:
            if self._attempts.attempt >= 0:
                await asyncio.sleep(self._policy["restart_delay"])
            report, started, stopped = await self._run_attempt(hosts, requests)
            if not report:
                break
            # Replicas cannot be told of a service's new address, so it stays where it is.
            if is_service(self._component):
                continue
            if _HOST_LOST in report or not started or not stopped:
                return "its host does not answer"
            if self._attempts.used_up and self._component not in given_up:
                return f"it failed {self._policy['restarts_in_place'] + 1} times on its host"
        return ""

    async def _run_attempt(self, hosts: Any, requests: list[Spawn]) -> tuple[str, bool, bool]:
        """The first report of its failure, whether its processes started, and whether they could be
        stopped.
        """
        name, attempt = self._attempts.begin(), self._attempts.attempt
        failure = self._failure = asyncio.get_running_loop().create_future()
        processes = hosts.spawn_procs({"gpus": len(requests) // hosts.size()}, name=name)
        actors = processes.spawn(name, ServiceActor if is_service(self._component) else TrainerActor).flatten(
            "rank"
        )
        started = asyncio.Event()

        async def call(endpoint: Any, *arguments: Any) -> Any:
            try:
                return await endpoint.call_one(*arguments)
            except Exception as error:
                self._reported(attempt, str(error))

        async def run() -> None:
            if port := await call(actors.slice(rank=0).free_port):
                started.set()
                # One call for each rank: a call to the whole mesh would not raise until every rank had
                # answered.
                # They stay pending, which is the only way to hear of a lost host.
                ranks = (actors.slice(rank=rank).run for rank in range(len(requests)))
                await asyncio.gather(
                    *(
                        call(rank, _for(request, attempt, port))
                        for rank, request in zip(ranks, requests, strict=True)
                    )
                )

        running = asyncio.ensure_future(run())
        await asyncio.wait([failure, running], return_when=asyncio.FIRST_COMPLETED)
        self._attempts.finished()
        report = failure.result() if failure.done() else ""
        # A host that is known to be lost has used up its patience already.
        patience = 0 if _HOST_LOST in report else self._policy["patience"]
        return report, started.is_set(), await self._stop(processes, patience)

    async def _stop(self, processes: Any, patience: float) -> bool:
        async def stop() -> None:
            await processes.stop()

        # It can block for half a minute.
        with contextlib.suppress(Exception):
            await asyncio.wait_for(stop(), patience + 5)
            return True
        return False

    def _reported(self, attempt: int, report: str) -> None:
        acted = self._attempts.is_news(attempt)
        reports.put(FailureNoticed(time.monotonic(), self._component, attempt, report, acted))
        if acted and self._failure is not None:
            self._failure.set_result(report)


def _for(request: Spawn, attempt: int, port: int) -> Spawn:
    """The controller wrote the request for attempt 0."""
    env = request.env | dict.fromkeys(PORT_VARIABLES, str(port))
    if "TRAINQUAKE_ATTEMPT" in env:
        env["TRAINQUAKE_ATTEMPT"] = f"{request.component}/{attempt}"
    log = request.log.replace(".0.", f".{attempt}.", 1)
    return dataclasses.replace(request, attempt=attempt, env=env, log=log)
