"""Starts a process under a shepherd, and reports its output and its exit."""

from __future__ import annotations

import collections
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from trainquake import scratch
from trainquake.agent import linux
from trainquake.agent.tail import LINES_NEEDED, last_words
from trainquake.agent.uplink import Uplink
from trainquake.wire import Connection, Message, in_background

PACKAGE_ROOT = str(Path(__file__).parents[2])
_SHEPHERD = "import sys; sys.path[:0] = sys.argv[1:]; from trainquake.agent.shepherd import main; main()"
_TAIL_LINES = 30
_LONGEST_LINE = 1 << 16


class Watched:
    """A process of the job's, whose start, output and end are reported."""

    watcher: threading.Thread

    def __init__(self, request: Message, uplink: Uplink) -> None:
        self.identity = {key: request[key] for key in ("replica", "incarnation", "rank")}
        self._request = request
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
        if "service" not in self._request:
            warm, log = bool(self._request.get("warm")), self._request["log"]
            self._uplink.event("spawned", **self.identity, pid=pid, warm=warm, log=log)
        if self._request.get("listens"):
            in_background(self._await_port, self._request["listens"])

    def _ended(self, **fields: object) -> None:
        tail = last_words(self._tail, _TAIL_LINES)
        if "service" in self._request:
            self._uplink.send(
                {"op": "service", "says": "ended", "name": self._request["service"], "tail": tail, **fields}
            )
        else:
            self._uplink.event("exited", **self.identity, tail=tail, **fields)

    def _await_port(self, port: int) -> None:
        while self._running:
            with socket.socket() as sock:
                if sock.connect_ex(("127.0.0.1", port)) == 0:
                    self._uplink.event("listening", **self.identity)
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
            self._uplink.log(self._request["log"], text)


class Child(Watched):
    def __init__(self, request: Message, env: dict[str, str], uplink: Uplink, ledger: int) -> None:
        super().__init__(request, uplink)
        self._ledger = ledger
        self._shepherd: int | None = None
        self._cold: subprocess.Popen[bytes] | None = None
        self._connection = Connection.to(request["warm"]) if request["warm"] else self._start_shepherd()

        output, log = os.pipe()
        # A warm parent is outside this host, so its child has to come in.
        handed = [log, *(map(linux.open_namespace, linux.NAMESPACES) if request["warm"] else ())]
        socket.send_fds(self._connection.socket, [b"."], handed)
        for descriptor in handed:
            os.close(descriptor)
        argv = [sys.executable, "-m", *request["argv"]] if request["module"] else request["argv"]
        self._connection.send({"argv": argv, "env": env, "cwd": request["cwd"] or PACKAGE_ROOT})
        self._relay = in_background(self._relay_output, output)
        self.watcher = in_background(self._watch)

    def stop(self) -> None:
        self._stop_requested = True
        if self.watcher.is_alive():
            self._connection.send({"op": "stop"})

    def family(self) -> list[linux.Process]:
        return linux.descendants([self._shepherd]) if self._running and self._shepherd else []

    def _start_shepherd(self) -> Connection:
        ours, theirs = socket.socketpair()
        with theirs:
            argv = [sys.executable, "-IS", "-c", _SHEPHERD, PACKAGE_ROOT]
            self._cold = subprocess.Popen(argv, stdin=theirs.fileno(), stdout=subprocess.DEVNULL)
        return Connection(ours)

    def _watch(self) -> None:
        code = None
        for message in self._connection.receive():
            if "pid" not in message:
                code = message["code"]
                break
            self._shepherd = message["shepherd"]
            for pid in (message["shepherd"], message["pid"]):
                scratch.enter(self._ledger, linux.Process.of(pid))
            self._started(message["pid"])
        self._running, ended, requested = False, time.monotonic(), self._stop_requested
        self._relay.join(2)
        self._connection.close()
        if code is None:
            self._uplink.event("gap", reason=f"the shepherd of {self._request['log']} was lost")
        if self._cold is not None:
            self._cold.wait()
        self._ended(t=ended, code=-9 if code is None else code, requested=requested)
