"""Processes that an orchestrator has started, and that report to the agent by themselves."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable

from trainquake.host.agent.spawning import JobProcess
from trainquake.host.agent.uplink import Uplink
from trainquake.host.protocol.connection import Connection, in_background
from trainquake.host.protocol.messages import ExitStatus, RegisterDaemon, RegisterProcess, ToManager, Welcome
from trainquake.host.system import linux


class ExternalProcess(JobProcess):
    """A rank or a service. Its exit status goes to its own parent, so the agent may not learn it."""

    def __init__(
        self, hello: RegisterProcess, uplink: Uplink, output: int | None, connection: Connection
    ) -> None:
        super().__init__(hello.request, uplink)
        self._process = linux.Process.of(hello.pid)
        self._started(hello.pid)
        # A launcher keeps its processes' output.
        self._relay = None if output is None else in_background(self._relay_output, output)
        self.watcher = in_background(self._watch, connection)

    def stop(self) -> None:
        self._stop_requested = True
        self._process.signal(signal.SIGKILL)

    def family(self) -> list[linux.Process]:
        return [self._process, *linux.descendants([self._process.pid])] if self._running else []

    def _watch(self, connection: Connection) -> None:
        said = [message for message in connection.receive() if isinstance(message, ExitStatus)]
        status = said[0] if said else ExitStatus(1, known=False)
        self._running, ended = False, time.monotonic()
        if self._relay is not None:
            self._end_orphans()
            self._relay.join(2)
        self._ended(ended, status.code, self._stop_requested, status.known)

    def _end_orphans(self) -> None:
        mark = f"\0TRAINQUAKE_ATTEMPT={self.request.component}/{self.request.attempt}\0".encode()
        for process in linux.descendants([os.getpid()]):
            with contextlib.suppress(OSError), open(f"/proc/{process.pid}/environ", "rb") as environment:
                if mark in b"\0" + environment.read():
                    process.signal(signal.SIGKILL)


class Registrar:
    """Where external processes register, and the orchestrator's daemons, which talk with the controller."""

    def __init__(self, path: str, uplink: Uplink, admit: Callable[[JobProcess], None]) -> None:
        self.path = path
        self._uplink = uplink
        self._admit = admit
        self._daemons: dict[str, Connection] = {}
        self._server = socket.socket(socket.AF_UNIX)
        self._server.bind(path)
        self._server.listen(128)
        in_background(self._accept)

    def tell_manager(self, message: ToManager) -> None:
        if manager := self._daemons.get("manager"):
            manager.send(message)

    def _accept(self) -> None:
        while True:
            in_background(self._serve, self._server.accept()[0])

    def _serve(self, sock: socket.socket) -> None:
        descriptors = socket.recv_fds(sock, 1, 1)[1]
        with contextlib.closing(Connection(sock)) as connection:
            match next(connection.receive(), None):
                case RegisterDaemon(name):
                    self._daemons[name] = connection
                    for message in connection.receive():
                        self._uplink.send(message)
                case RegisterProcess() as hello:
                    if (output := next(iter(descriptors), None)) is not None:
                        os.set_inheritable(output, False)
                    self._admit(process := ExternalProcess(hello, self._uplink, output, connection))
                    connection.send(Welcome([]))
                    process.watcher.join()
