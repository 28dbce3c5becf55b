"""How Monarch's processes make themselves known to their host's agent."""

from __future__ import annotations

import dataclasses
import os
import socket
import sys

from trainquake.host.protocol.connection import Connection
from trainquake.host.protocol.messages import Message, RegisterDaemon, RegisterProcess, Spawn, Welcome


def _register(hello: Message, *descriptors: int) -> Connection:
    connection = Connection.to(os.path.join(os.path.dirname(os.environ["TRAINQUAKE_AGENT"]), "registrar"))
    socket.send_fds(connection.socket, [b"."], descriptors)
    connection.send(hello)
    return connection


def register_daemon(name: str) -> Connection:
    """Returns a connection to the controller."""
    return _register(RegisterDaemon(name))


def register_process(request: Spawn) -> Connection:
    """From here on the agent logs this process's output, reports its end, and can aim faults at it."""
    output, log = os.pipe()
    connection = _register(RegisterProcess(dataclasses.replace(request, warm=None), os.getpid()), output)
    connection.wait_for(Welcome)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    os.close(output)
    os.register_at_fork(after_in_child=connection.leave_to_parent)
    return connection
