"""Starts a process under a subreaper, and reports its output and its exit."""

from __future__ import annotations

import collections
import logging
import os
import socket
import subprocess
import sys
import threading
import time

from trainquake.host.agent.uplink import Uplink
from trainquake.host.protocol.connection import Connection, in_background
from trainquake.host.protocol.messages import (
    DaemonEnded,
    Execute,
    ExitStatus,
    ProcessStarted,
    Spawn,
    StopAttempt,
)
from trainquake.host.storage.results import files_left
from trainquake.host.system import PACKAGE_ROOT, linux, scratch
from trainquake.host.system.tail import LINES_NEEDED, last_words

_SUBREAPER = (
    "import sys; sys.path[:0] = sys.argv[1:]; from trainquake.host.agent.subreaper import main; main()"
)
_log = logging.getLogger(__name__)
_TAIL_LINES = 60
_LONGEST_LINE = 1 << 16


class JobProcess:
    """A process of the job's, whose start, output and end are reported."""

    watcher: threading.Thread

    def __init__(self, request: Spawn, uplink: Uplink) -> None:
        self.request = request
        self._identity = {"component": request.component, "attempt": request.attempt, "rank": request.rank}
        self._uplink = uplink
        self._running = False
        self._stop_requested = False
        self._tail: collections.deque[str] = collections.deque(maxlen=LINES_NEEDED)

    def stop(self) -> None:
        raise NotImplementedError

    def family(self) -> list[linux.Process]:
        """The process, and all that it has started."""
        raise NotImplementedError

    def _started(self, pid: int) -> None:
        self._running = True
        _log.info("pid %d runs %s", pid, self.request.log)
        if not self.request.daemon:
            warm, log = bool(self.request.warm), self.request.log
            self._uplink.event("spawned", **self._identity, pid=pid, warm=warm, log=log)
        if self.request.listens:
            in_background(self._await_port, self.request.listens)

    def _ended(self, t: float, code: int, requested: bool, known: bool = True) -> None:
        _log.info("%s ended with status %s", self.request.log, code if known else "unknown")
        tail = last_words(self._tail, _TAIL_LINES)
        if self.request.daemon:
            self._uplink.send(DaemonEnded(self.request.daemon, code, requested, tail))
        else:
            how = {"code": code, "requested": requested, "known": known}
            self._uplink.event("exited", t=t, **self._identity, **how, tail=tail)

    def _await_port(self, port: int) -> None:
        while self._running:
            with socket.socket() as sock:
                if sock.connect_ex(("127.0.0.1", port)) == 0:
                    self._uplink.event("listening", **self._identity)
                    return
            time.sleep(0.01)

    def _relay_output(self, descriptor: int) -> None:
        # Whole lines only, so that the controller can find a secret in them.
        held = b""
        with open(descriptor, "rb", buffering=0) as pipe:
            while chunk := pipe.read(1 << 16):
                held += chunk
                cut = held.rfind(b"\n") + 1
                if len(held) - cut > _LONGEST_LINE:
                    cut = max(held.rfind(b" "), held.rfind(b"\r")) + 1 or len(held)
                self._relay_text(held[:cut])
                held = held[cut:]
                # Lets a chatty process's lines gather.
                time.sleep(0.02 if len(chunk) < 4096 else 0)
        self._relay_text(held)

    def _relay_text(self, raw: bytes) -> None:
        if raw:
            text = raw.decode(errors="replace")
            self._tail.extend(text.splitlines())
            self._uplink.log(self.request.log, text)


class Child(JobProcess):
    def __init__(self, request: Spawn, env: dict[str, str], uplink: Uplink, ledger: int) -> None:
        super().__init__(request, uplink)
        self._ledger = ledger
        self._subreaper: int | None = None
        self._cold: subprocess.Popen[bytes] | None = None
        self._connection = Connection.to(request.warm) if request.warm else self._start_subreaper()

        output, log = os.pipe()
        # A warm parent is outside this host, so its child has to come in.
        handed = [log, *(map(linux.open_namespace, linux.NAMESPACES) if request.warm else ())]
        socket.send_fds(self._connection.socket, [b"."], handed)
        for descriptor in handed:
            os.close(descriptor)
        argv = [sys.executable, "-m", *request.argv] if request.is_module else request.argv
        self._connection.send(Execute(argv, env, request.cwd or PACKAGE_ROOT))
        self._relay = in_background(self._relay_output, output)
        self.watcher = in_background(self._watch)

    def stop(self) -> None:
        self._stop_requested = True
        if self.watcher.is_alive():
            self._connection.send(StopAttempt(self.request.attempt))

    def family(self) -> list[linux.Process]:
        return linux.descendants([self._subreaper]) if self._running and self._subreaper else []

    def _start_subreaper(self) -> Connection:
        ours, theirs = socket.socketpair()
        with theirs:
            argv = [sys.executable, "-IS", "-c", _SUBREAPER, PACKAGE_ROOT]
            self._cold = subprocess.Popen(argv, stdin=theirs.fileno(), stdout=subprocess.DEVNULL)
        return Connection(ours)

    def _watch(self) -> None:
        if (started := self._connection.wait_for(ProcessStarted)) is not None:
            self._subreaper = started.subreaper
            for pid in (started.subreaper, started.pid):
                scratch.enter(self._ledger, linux.Process.of(pid))
            self._started(started.pid)
        status = self._connection.wait_for(ExitStatus)
        self._running, ended, requested = False, time.monotonic(), self._stop_requested
        self._relay.join(2)
        self._connection.close()
        if status is None:
            self._uplink.event("gap", reason=f"the subreaper of {self.request.log} was lost")
        if self._cold is not None:
            self._cold.wait()
        if self.request.results and status is not None and status.code == 0:
            self._uplink.event(
                "files-left", t=ended, **self._identity, files=files_left(self.request.results)
            )
        self._ended(ended, code=-9 if status is None else status.code, requested=requested)
