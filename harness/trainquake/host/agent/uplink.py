"""The agent's end of the channel to the controller."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import os
import queue
import socket
import threading
import time
from typing import Any, BinaryIO

from trainquake.host.protocol import LOG_FORMAT, EventType, Fields, event
from trainquake.host.protocol.connection import decode, encode, in_background
from trainquake.host.protocol.messages import Close, Goodbye, LogText, Message, Ping, Pong
from trainquake.host.protocol.spool import GREETING, Spool
from trainquake.host.system.linux import user_of

#: Past this many waiting messages, log lines are dropped. Events never are.
_BACKLOG = 5_000


class Uplink:
    def __init__(self, lease: float) -> None:
        #: What the controller has said. None ends the agent.
        self.inbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self.last_heard = time.monotonic()
        #: Whether the controller has gone for good.
        self.abandoned = False
        self._lease = lease
        self._spool = Spool()
        self._dropped = 0
        self._lock = threading.Lock()
        self._stream: BinaryIO | None = None

    def serve_standard_streams(self, stdin: BinaryIO, server: socket.socket | None) -> None:
        """With a `server`, a relay may hand over new streams. Without, the end of these is the end."""
        in_background(self._serve, stdin, open(os.dup(1), "wb", buffering=0), server is None)  # noqa: SIM115
        if server is not None:
            in_background(self._accept, server)

    def send(self, message: Message | Fields) -> None:
        self._spool.put(message)

    def send_line(self, line: bytes) -> None:
        self._spool.put_line(line)

    def event(self, type: EventType, **fields: Any) -> None:
        self.send(event(type, **fields))

    def log(self, name: str, text: str) -> None:
        if self._spool.backlog > _BACKLOG:
            self._dropped += 1
            return
        if self._dropped:
            text, self._dropped = f"[trainquake: some output of this host was dropped here]\n{text}", 0
        self.send(LogText(name, text))

    @property
    def lease_left(self) -> float:
        return max(0.0, self.last_heard + self._lease - time.monotonic())

    def close(self, patience: float) -> None:
        self.send(Goodbye())
        deadline = time.monotonic() + patience
        while not (self._spool.settle(0.02) or self.abandoned or time.monotonic() > deadline):
            pass

    def _accept(self, server: socket.socket) -> None:
        server.settimeout(None)
        while True:
            relay = server.accept()[0]
            with contextlib.suppress(OSError, ValueError):
                # The socket is abstract, so no file's mode keeps others out. A container's relay is root.
                if user_of(relay) in (os.getuid(), 0):
                    incoming, outgoing = socket.recv_fds(relay, 1, 2)[1]
                    for descriptor in (incoming, outgoing):
                        os.set_inheritable(descriptor, False)
                    in_background(self._serve_relay, relay, incoming, outgoing)
                    continue
            relay.close()

    def _serve_relay(self, relay: socket.socket, incoming: int, outgoing: int) -> None:
        with relay, open(incoming, "rb") as stream, open(outgoing, "wb", buffering=0) as sink:
            self._serve(stream, sink, False)

    def _serve(self, stream: BinaryIO, sink: BinaryIO, only: bool) -> None:
        with contextlib.suppress(OSError, ValueError):
            opening = json.loads(stream.readline())
            if opening and "size" in opening:
                # The first stream dropped before it was answered, so the agent's code comes a second time.
                stream.read(opening["size"])
                opening = json.loads(stream.readline())
            # The reaper says null: the controller is dead.
            if opening is None:
                only = True
            else:
                with self._lock:
                    self._stream, received = stream, self._spool.received
                    self._spool.detach()
                    _write_all(sink, b"\n" + GREETING + encode({"received": received}))
                    self._spool.attach(functools.partial(_write_all, sink), opening["received"])
                self._listen(stream)
        with self._lock:
            if self._stream is stream:
                self._spool.detach()
        if only:
            self.abandoned = True
            self.inbox.put(None)

    def _listen(self, stream: BinaryIO) -> None:
        for line in stream:
            with self._lock:
                if self._stream is not stream or not line.endswith(b"\n"):
                    return
                message = decode(self._spool.take(line))
                self.last_heard = time.monotonic()
                if isinstance(message, Ping):
                    self._spool.acknowledge(message.received)
                    self._spool.aside(Pong(message.sent, self._spool.received, time.monotonic()))
                elif isinstance(message, Message):
                    self.inbox.put(None if isinstance(message, Close) else message)


class UplinkLog(logging.Handler):
    """Sends the agent's own log to the run folder."""

    def __init__(self, uplink: Uplink, name: str) -> None:
        super().__init__()
        self._uplink, self._file = uplink, name
        self.setFormatter(logging.Formatter(LOG_FORMAT))

    def emit(self, record: logging.LogRecord) -> None:
        self._uplink.log(self._file, self.format(record) + "\n")


def _write_all(sink: BinaryIO, data: bytes) -> None:
    left = memoryview(data)
    while left:
        left = left[sink.write(left) :]
