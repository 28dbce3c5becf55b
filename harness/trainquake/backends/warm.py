"""A pre-imported parent, from which a built-in workload's ranks fork in milliseconds instead of seconds."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import gc
import importlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from types import ModuleType

from trainquake import probe, scratch
from trainquake.agent.shepherd import shepherd
from trainquake.backends.helper import end_helper, start_helper
from trainquake.wire import Message

#: A built-in workload's variables that its libraries read when they are imported.
IMPORT_ENV = {
    # One thread is what makes a run repeat bit for bit, and what makes the parent safe to fork.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "RUST_LOG": "warn",
    # c10d warns of every peer that has no name in DNS.
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "PYTHONUNBUFFERED": "1",
}
_KEPT = 2

_parents: dict[tuple[object, ...], tuple[subprocess.Popen[bytes], str]] = {}


def parent_for(module: str, env: dict[str, str]) -> str:
    """The socket of a parent that has imported `module` under `env`. It may still be importing."""
    key = (module, *sorted(env.items()))
    parent = _parents.pop(key, None)
    if parent is None or parent[0].poll() is not None:
        parent = _start(module, env)
    _parents[key] = parent
    while len(_parents) > _KEPT:
        end_helper(_parents.pop(next(iter(_parents)))[0])
    return parent[1]


def _start(module: str, env: dict[str, str]) -> tuple[subprocess.Popen[bytes], str]:
    folder = tempfile.mkdtemp(prefix=scratch.PREFIX, dir=scratch.parent())
    scratch.hold(folder)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = os.path.join(folder, "warm")
    # Listening already, so that requests queue while it imports.
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path)
        server.listen(512)
        process = start_helper(
            __name__,
            module,
            str(server.fileno()),
            pass_fds=[server.fileno()],
            env={**os.environ, **IMPORT_ENV, **env},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
    return process, path


def main() -> None:
    import fcntl
    import select

    server = socket.socket(fileno=int(sys.argv[2]))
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
    with contextlib.suppress(Exception):
        importlib.import_module(sys.argv[1])
        # Building an optimizer imports this.
        importlib.import_module("torch._dynamo")
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with server.accept()[0] as sock:
            if os.fork() == 0:
                server.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                signal.signal(signal.SIGIO, signal.SIG_DFL)
                shepherd(sock, _become_a_rank)


def _become_a_rank(request: Message) -> None:
    _, _, name, *arguments = request["argv"]
    sys.argv = [name, *arguments]
    faulthandler.enable()
    probe.install()
    module: ModuleType = importlib.import_module(name)
    module.main()
