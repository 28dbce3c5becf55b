"""What the agent finds out about its host."""

from __future__ import annotations

import os
import random
import socket
import sys
from collections.abc import Iterable

_PACKAGES = ("torch", "torchft")
#: Below the range that the kernel gives to outgoing connections, which could take a port from under us.
_PORTS = range(15_000, 29_000)


def versions(search_path: Iterable[str]) -> dict[str, str]:
    found = {"python": "{}.{}.{}".format(*sys.version_info)}
    for folder in filter(os.path.isdir, search_path):
        for entry in os.listdir(folder):
            name, _, version = entry.removesuffix(".dist-info").partition("-")
            if entry.endswith(".dist-info") and name in _PACKAGES:
                found.setdefault(name, version)
    return found


def free_port() -> int:
    for port in random.sample(_PORTS, 500):
        with socket.socket() as sock:
            try:
                sock.bind(("", port))
            except OSError:
                continue
            return port
    raise OSError(f"no free port from {_PORTS.start} to {_PORTS.stop - 1}")
