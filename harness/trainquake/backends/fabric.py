"""The controller's handle on the process that makes the local backend's networks."""

from __future__ import annotations

import functools
import json
import subprocess
import sys
import threading
from typing import Any

from trainquake.backends.helper import start_helper
from trainquake.errors import BackendError
from trainquake.host.protocol import Fields
from trainquake.host.protocol.connection import encode
from trainquake.host.system import PACKAGE_ROOT

INTERFACE = "eth0"
_ENTER = """
import os, sys
root, user, net, uts, *command = sys.argv[1:]
sys.path.append(root)
from trainquake.host.system.linux import enter
descriptors = [os.open(path, os.O_RDONLY) for path in (user, net, uts)]
for kind, descriptor in zip(("user", "net", "uts"), descriptors):
    enter(kind, descriptor)
os.execv(command[0], command)
"""


class _Fabric:
    def __init__(self) -> None:
        self.process = start_helper("trainquake.backends.fabric_server", stdout=subprocess.PIPE)
        self._lock = threading.Lock()
        self._asked = 0
        self.unavailable = ""
        try:
            self.ask("try")
        except BackendError as error:
            self.unavailable = f"this machine gives no network namespaces ({error})"

    def ask(self, op: str, **fields: Any) -> Fields:
        assert self.process.stdin is not None and self.process.stdout is not None
        with self._lock:
            self._asked += 1
            try:
                self.process.stdin.write(encode({"op": op, "number": self._asked, **fields}))
                self.process.stdin.flush()
                # Ctrl-C may have left an earlier answer unread.
                while (answer := json.loads(self.process.stdout.readline()))["number"] != self._asked:
                    pass
            except (OSError, ValueError):
                raise BackendError("the process that holds the namespaces has ended") from None
        if "error" in answer:
            raise BackendError(answer["error"])
        return dict(answer)


@functools.cache
def _fabric() -> _Fabric:
    return _Fabric()


def unavailable() -> str:
    """Why namespaces cannot be used, or nothing if they can."""
    if not _fabric().unavailable and _fabric().process.poll() is not None:
        _fabric.cache_clear()
    return _fabric().unavailable


@functools.cache
def lacking() -> dict[str, str]:
    """What the kernel cannot do for network faults, and why."""
    return dict(_fabric().ask("lacking")["lacking"])


class PrivateNetwork:
    """One run's private switch. It has no route to anywhere else."""

    def __init__(self) -> None:
        self._fabric = _fabric()
        self._id = self._fabric.ask("open")["network"]

    def add_host(self, address: str, prefix: int) -> list[str]:
        """A command that runs the words after it on a new host."""
        answer = self._fabric.ask(
            "add", network=self._id, address=address, prefix=prefix, interface=INTERFACE
        )
        return [sys.executable, "-IS", "-c", _ENTER, PACKAGE_ROOT, *answer["namespaces"]]

    def unplug(self, address: str) -> None:
        self._fabric.ask("unplug", network=self._id, address=address)

    def close(self) -> None:
        if self._fabric.process.poll() is None:
            self._fabric.ask("close", network=self._id)


def open_network() -> PrivateNetwork | None:
    return None if unavailable() else PrivateNetwork()
