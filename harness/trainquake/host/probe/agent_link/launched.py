"""How a rank or a service that the job's own launcher has started finds out who it is."""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
import sys
import time
from typing import Any

from trainquake.host.protocol import LAUNCHER_LOG, LAUNCHER_VARIABLE
from trainquake.host.protocol.connection import Connection
from trainquake.host.protocol.messages import ExitStatus, Found, Identity, RegisterProcess, Spawn, Welcome
from trainquake.host.system.linux import user_of

#: A batch job may start before the agent on its node does.
_PATIENCE = 120.0


def register(rank: int | None, listens: int | None = None, **who: Any) -> None:
    """From here on its agent reports this process's end, and can aim faults at it."""
    identity = _ask(Found(os.urandom(8).hex(), **who))
    os.environ["TRAINQUAKE_AGENT"] = identity.agent
    os.environ["TRAINQUAKE_ATTEMPT"] = f"{identity.component}/{identity.attempt}"
    request = Spawn(
        component=identity.component,
        attempt=identity.attempt,
        rank=rank,
        argv=[],
        env={},
        log=LAUNCHER_LOG,
        listens=listens,
    )
    connection = Connection.to(os.path.join(os.path.dirname(identity.agent), "registrar"))
    connection.socket.send(b".")
    connection.send(RegisterProcess(request, os.getpid()))
    connection.wait_for(Welcome)
    # Python sets `last_value` for an exception that nothing caught.
    atexit.register(lambda: connection.send(ExitStatus(int(hasattr(sys, "last_value")), known=False)))
    os.register_at_fork(after_in_child=connection.leave_to_parent)


def _ask(question: Found) -> Identity:
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with (
            contextlib.suppress(OSError),
            contextlib.closing(Connection.to(f"\0{os.environ[LAUNCHER_VARIABLE]}")) as desk,
        ):
            # Anyone may bind an abstract socket.
            if user_of(desk.socket) == os.getuid():
                desk.send(question)
                if identity := desk.wait_for(Identity):
                    return identity
        time.sleep(0.05)
    raise SystemExit(f"trainquake: no agent answers on {socket.gethostname()}, so the run may be over")
