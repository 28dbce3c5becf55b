"""Processes that an orchestrator has started, and that report to the agent by themselves."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator

from trainquake.agent import linux
from trainquake.agent.spawning import Watched
from trainquake.agent.uplink import Uplink
from trainquake.wire import Connection, Message, in_background


class Guest(Watched):
    """A rank or a lighthouse. Its exit status goes to its own parent, so the agent may not learn it."""

    def __init__(self, request: Message, uplink: Uplink, output: int, messages: Iterator[Message]) -> None:
        super().__init__(request, uplink)
        self._process = linux.Process.of(request["pid"])
        self._started(request["pid"])
        self._relay = in_background(self._relay_output, output)
        self.watcher = in_background(self._watch, messages)

    def stop(self) -> None:
        self._stop_requested = True
        self._process.signal(signal.SIGKILL)

    def family(self) -> list[linux.Process]:
        return [self._process, *linux.descendants([self._process.pid])] if self._running else []

    def _watch(self, messages: Iterator[Message]) -> None:
        said = [message["code"] for message in messages]
        self._running, ended, code = False, time.monotonic(), next(iter(said), None)
        self._end_orphans()
        self._relay.join(2)
        self._ended(
            t=ended, code=1 if code is None else code, requested=self._stop_requested, known=code is not None
        )

    def _end_orphans(self) -> None:
        mark = b"\0TRAINQUAKE_INCARNATION=%d/%d\0" % (self.identity["replica"], self.identity["incarnation"])
        for process in linux.descendants([os.getpid()]):
            with contextlib.suppress(OSError), open(f"/proc/{process.pid}/environ", "rb") as environment:
                if mark in b"\0" + environment.read():
                    process.signal(signal.SIGKILL)


class Door:
    """Lets in guests, and services: the orchestrator's own processes, which talk with the controller."""

    def __init__(self, path: str, uplink: Uplink, admit: Callable[[Watched], None]) -> None:
        self.path = path
        self._uplink = uplink
        self._admit = admit
        self._services: dict[str, Connection] = {}
        self._server = socket.socket(socket.AF_UNIX)
        self._server.bind(path)
        self._server.listen(128)
        in_background(self._accept)

    def tell(self, message: Message) -> None:
        if service := self._services.get(message["name"]):
            service.send(message)

    def _accept(self) -> None:
        while True:
            in_background(self._serve, self._server.accept()[0])

    def _serve(self, sock: socket.socket) -> None:
        descriptors = socket.recv_fds(sock, 1, 1)[1]
        with contextlib.closing(Connection(sock)) as connection:
            messages = connection.receive()
            if (request := next(messages, None)) is None:
                return
            if "name" in request:
                self._services[request["name"]] = connection
                for message in messages:
                    self._uplink.send({"op": "service", "name": request["name"], **message})
                return
            os.set_inheritable(descriptors[0], False)
            self._admit(guest := Guest(request, self._uplink, descriptors[0], messages))
            connection.send({})
            guest.watcher.join()
