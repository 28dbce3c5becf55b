"""The parent of one spawned process. It reports the exit, and never lets a descendant outlive it.

It ends them all when its socket to the agent closes, so they go even if the agent is killed.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

from trainquake.host import guard
from trainquake.host.guard.supervisor import Supervision
from trainquake.host.protocol.connection import Connection, in_background
from trainquake.host.protocol.messages import Execute, ExitStatus, ProcessStarted
from trainquake.host.system import linux


def subreaper(sock: socket.socket, become: Callable[[Execute], object]) -> NoReturn:
    """Take one request from `sock`, and run `become(request)` in a child."""
    try:
        _, (log, *namespaces), _, _ = socket.recv_fds(sock, 1, 1 + len(linux.NAMESPACES))
        agent = Connection(sock)
        request = agent.wait_for(Execute)
        assert request is not None
        os.setsid()
        linux.adopt_orphans()
        for kind, descriptor in zip(linux.NAMESPACES, namespaces, strict=False):
            linux.enter(kind, descriptor)
            os.close(descriptor)
        supervision = (
            Supervision(address) if (address := request.env.get(guard.VARIABLE, "")).startswith("/") else None
        )
        child = os.fork()
        if child == 0:
            agent.close()
            _run(request, log, become, supervision)
        os.close(log)
        if supervision:
            supervision.take_charge(child)
        agent.send(ProcessStarted(child, os.getpid()))
        in_background(_end_on_request, agent, linux.Process.of(child))
        while (ended := os.wait())[0] != child:
            pass
        linux.end_descendants()
        if supervision:
            supervision.finish()
        agent.send(ExitStatus(os.waitstatus_to_exitcode(ended[1])))
    finally:
        os._exit(0)


def _end_on_request(agent: Connection, child: linux.Process) -> None:
    next(agent.receive(), None)
    child.signal(signal.SIGKILL)


def _run(
    request: Execute, log: int, become: Callable[[Execute], object], supervision: Supervision | None
) -> NoReturn:
    code = 127
    try:
        # Its own group, so that a trainer's killpg cannot take the subreaper with it.
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)
        _enter(request.cwd)
        os.environ.clear()
        os.environ.update(request.env)
        if supervision:
            supervision.submit()
        become(request)
        code = 0
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        code = 1
        sys.excepthook(*sys.exc_info())
    finally:
        sys.stderr.flush()
        os._exit(code)


def _enter(folder: str) -> None:
    try:
        os.chdir(folder)
    except OSError as error:
        fix = "mount or copy it there, or name another as the profile's workdir"
        print(f"cannot enter {folder} on this host ({error.strerror}); {fix}", file=sys.stderr)
        sys.exit(127)


def _execute(request: Execute) -> None:
    # Python ignores these, and a program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execvp(request.argv[0], request.argv)
    except OSError as error:
        print(f"cannot run {request.argv[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


def main() -> None:
    subreaper(socket.socket(fileno=os.dup(0)), _execute)
