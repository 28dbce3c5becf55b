"""How Monarch's processes make themselves known to their host's agent."""

from __future__ import annotations

import os
import socket
import sys

from trainquake.wire import Connection, Message


def _knock(request: Message, *descriptors: int) -> Connection:
    connection = Connection.to(os.path.join(os.path.dirname(os.environ["TRAINQUAKE_AGENT"]), "door"))
    socket.send_fds(connection.socket, [b"."], descriptors)
    connection.send(request)
    return connection


def as_service(name: str) -> Connection:
    """A line to the controller."""
    return _knock({"name": name})


def as_guest(request: Message) -> Connection:
    """From here on the agent logs this process's output, reports its end, and can aim faults at it."""
    output, log = os.pipe()
    known = {key: request.get(key) for key in ("replica", "incarnation", "rank", "log", "listens")}
    connection = _knock(known | {"pid": os.getpid()}, output)
    next(connection.receive())
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    os.close(output)

    def leave_to_parent() -> None:
        if (descriptor := connection.socket.detach()) >= 0:
            os.close(descriptor)

    # A data loader's worker that kept the socket would hide this process's end.
    os.register_at_fork(after_in_child=leave_to_parent)
    return connection
