"""A process that has imported a built-in workload, and forks a rank for each request. It is local only."""

import contextlib
import faulthandler
import fcntl
import gc
import importlib
import os
import select
import shutil
import signal
import socket
import sys
from collections.abc import Callable, Iterable
from types import ModuleType

from trainquake.host import probe
from trainquake.host.agent.subreaper import subreaper
from trainquake.host.protocol.messages import Execute
from trainquake.host.startup import package


def main() -> None:
    # Building an optimizer imports the second.
    serve(int(sys.argv[2]), [sys.argv[1], "torch._dynamo"], _become_a_rank)


def serve(descriptor: int, modules: Iterable[str], become: Callable[[Execute], None]) -> None:
    server = socket.socket(fileno=descriptor)
    folder = os.path.dirname(server.getsockname())

    def leave(*_: object) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    # The controller may go during the import, and no thread may watch for that, so the kernel does.
    signal.signal(signal.SIGIO, leave)
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([0], [], [], 0)[0]:
        leave()
    gc.disable()
    # If this fails, each rank meets the same error itself, and it goes to the rank's log.
    for name in modules:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with server.accept()[0] as sock:
            if os.fork() == 0:
                server.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                signal.signal(signal.SIGIO, signal.SIG_DFL)
                subreaper(sock, become)


def _become_a_rank(request: Execute) -> None:
    _, _, name, *arguments = request.argv
    sys.argv = [name, *arguments]
    faulthandler.enable()
    # A plug-in is to find what it would on any host, and not to import the whole controller.
    vars(sys.modules["trainquake"])["__getattr__"] = package.__getattr__
    probe.install()
    module: ModuleType = importlib.import_module(name)
    module.main()
