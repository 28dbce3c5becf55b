"""A pre-imported parent, from which a built-in workload's ranks fork in milliseconds instead of seconds."""

from __future__ import annotations

import atexit
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from trainquake.backends.helper import end_helper, start_helper
from trainquake.host.system import scratch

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


def parent_for(module: str, env: dict[str, str], libraries: dict[str, bytes]) -> str:
    """The socket of a parent that has imported `module` under `env`. It may still be importing.

    `libraries` are preloaded in that order, since a rank that is forked can load none of its own.
    """
    key = (module, tuple(libraries), *sorted(env.items()))
    parent = _parents.pop(key, None)
    if parent is None or parent[0].poll() is not None:
        parent = _start(module, env, libraries)
    _parents[key] = parent
    while len(_parents) > _KEPT:
        end_helper(_parents.pop(next(iter(_parents)))[0])
    return parent[1]


def _start(
    module: str, env: dict[str, str], libraries: dict[str, bytes]
) -> tuple[subprocess.Popen[bytes], str]:
    folder = tempfile.mkdtemp(prefix=scratch.PREFIX, dir=scratch.parent())
    scratch.hold(folder)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path, env = os.path.join(folder, "warm"), {**os.environ, **IMPORT_ENV, **env}
    for name, library in reversed(libraries.items()):
        (preloaded := Path(folder, name)).write_bytes(library)
        env["LD_PRELOAD"] = os.pathsep.join(filter(None, (str(preloaded), env.get("LD_PRELOAD"))))
    # Listening already, so that requests queue while it imports.
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path)
        server.listen(512)
        process = start_helper(
            "trainquake.host.warm_parent",
            module,
            str(server.fileno()),
            pass_fds=[server.fileno()],
            env=env,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
    return process, path
