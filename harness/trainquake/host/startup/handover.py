"""For `trainquake resume`, which starts a job dozens of times: spares each start the import of its libraries.

In the first run, each Python process notes what it has imported. In later ones it hands its work to a child
of a warm parent that has those imported, and stays only to pass on signals and the exit status.
"""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import json
import os
import signal
import socket
import sys

from trainquake.host.protocol.connection import Connection
from trainquake.host.protocol.messages import Execute, ExitStatus, ProcessStarted

#: Each names the folder of the notes and the parents' sockets.
LEARN, USE = "TRAINQUAKE_NOTE_IMPORTS", "TRAINQUAKE_WARM_PARENTS"
#: Importing these does no work of the job's. A user's own installed package might.
_LIBRARIES = """
    accelerate aiobotocore aiohttp boto3 botocore datasets deepspeed fsspec huggingface_hub lightning
    lightning_fabric numpy pandas pyarrow pytorch_lightning s3fs safetensors scipy sklearn sympy tokenizers
    torch torchdata torchmetrics torchvision transformers
""".split()  # noqa: SIM905
_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def script_arguments(argv: list[str]) -> list[str]:
    """From the script or `-m` on. Empty if Python has a flag that a warm parent would lack."""
    words = argv[1 + (argv[1:2] == ["-u"]) :]
    return words if words and (words[0] == "-m" or not words[0].startswith("-")) else []


def start() -> None:
    """It does not return if a warm parent takes over."""
    if not ((words := script_arguments(sys.orig_argv)) and os.path.sameopenfile(1, 2)):
        return
    # A restart may have other arguments. Libraries read the rank as they are imported.
    program = words[: 1 + (words[0] == "-m")]
    who = [sys.executable, program, *map(os.environ.get, ("RANK", "LOCAL_RANK", "WORLD_SIZE"))]
    name = hashlib.sha256(ascii(who).encode()).hexdigest()[:12]
    if LEARN in os.environ:
        atexit.register(_note, os.path.join(os.environ[LEARN], f"{name}.json"), os.getpid())
    elif os.path.exists(path := os.path.join(os.environ[USE], name)):
        _hand_over(Connection.to(path))


def _note(path: str, pid: int) -> None:
    modules = [
        name
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in _LIBRARIES and "-packages/" in str(vars(module).get("__file__"))
    ]
    if "torch" in modules and os.getpid() == pid:
        with contextlib.suppress(OSError), open(path, "w") as file:
            json.dump({"python": sys.executable, "env": dict(os.environ), "modules": modules}, file)


def _hand_over(parent: Connection) -> None:
    socket.send_fds(parent.socket, [b"."], [1])
    parent.send(Execute(sys.orig_argv, dict(os.environ), os.getcwd()))
    if started := parent.wait_for(ProcessStarted):

        def pass_on(number: int, _: object) -> None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(started.pid, number)

        for number in _PASSED_ON:
            signal.signal(number, pass_on)
    status = parent.wait_for(ExitStatus)
    code = status.code if status else 1
    if code < 0:
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)
