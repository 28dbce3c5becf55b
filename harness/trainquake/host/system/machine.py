"""What the agent finds out about its host."""

from __future__ import annotations

import contextlib
import os
import random
import re
import socket
import sys
from collections.abc import Iterable
from pathlib import Path

_PACKAGES = ("torch", "torchft", "torchmonarch", "torchtitan")
#: Below the range that the kernel gives to outgoing connections, which could take a port from under us.
_PORTS = range(15_000, 29_000)


def versions(search_path: Iterable[str], root: Path = Path("/")) -> dict[str, str]:
    """Read from files: importing torch would take seconds. Each rank reports the RCCL that it has loaded."""
    found = {"python": "{}.{}.{}".format(*sys.version_info)}
    for folder in filter(os.path.isdir, search_path):
        # A nightly build has a name of its own, and overwrites the release's files, or the reverse.
        for entry in sorted(Path(folder).glob("torch*.dist-info"), key=os.path.getmtime, reverse=True):
            name, _, version = entry.stem.partition("-")
            if (name := name.removesuffix("_nightly")) in _PACKAGES:
                found.setdefault(name, version)
    rocm = root / os.environ.get("ROCM_PATH", "/opt/rocm").lstrip("/")
    if version := _text(rocm / ".info" / "version"):
        found["rocm"] = version
    return found


def gpus(root: Path = Path("/")) -> list[str]:
    """The name of each GPU of this machine, as its driver has it."""
    found = []
    nodes = (root / "sys/class/kfd/kfd/topology/nodes").glob("[0-9]*")
    for node in sorted(nodes, key=lambda node: int(node.name)):
        facts = dict(re.findall(r"(\w+) (\d+)", _text(node / "properties")))
        # The other nodes are CPUs.
        if int(facts.get("simd_count", 0)):
            target = int(facts.get("gfx_target_version", 0))
            gfx = f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}"
            name = _text(root / f"sys/class/drm/renderD{facts.get('drm_render_minor')}/device/product_name")
            found.append(f"{name or 'AMD GPU'} ({gfx})")
    for information in sorted((root / "proc/driver/nvidia/gpus").glob("*/information")):
        found += re.findall(r"Model:\s*(.+)", _text(information))
    return found


def has_rdma(root: Path = Path("/")) -> bool:
    return any((root / "dev/infiniband").glob("uverbs*"))


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def free_port() -> int:
    for port in random.sample(_PORTS, 500):
        with socket.socket() as sock:
            try:
                sock.bind(("", port))
            except OSError:
                continue
            return port
    raise OSError(f"no free port from {_PORTS.start} to {_PORTS.stop - 1}")
