"""This machine's addresses, on IP and on RDMA, each in one spelling."""

from __future__ import annotations

import contextlib
import ipaddress
from pathlib import Path

from trainquake.host.system import netlink

_GET_ADDRESS, _ADDRESS, _LOCAL = 22, 1, 2


def from_bytes(raw: bytes) -> str:
    """An IP address or a GID. One that stands for an IPv4 address is written as that."""
    address = ipaddress.ip_address(raw)
    return str(getattr(address, "ipv4_mapped", None) or address)


def lid(number: int) -> str:
    return f"LID {number}"


def is_loopback(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return parsed.is_loopback or parsed.is_unspecified


def everything() -> list[str]:
    found = list(rdma_addresses())
    # A sandbox may have no netlink.
    with contextlib.suppress(OSError):
        found += ip_addresses()
    return found


def ip_addresses() -> list[str]:
    """Of every interface, loopback aside."""
    with contextlib.closing(netlink.Netlink(netlink.ROUTE)) as link:
        answers = [
            dict(netlink.attributes(each[8:])) for each in link.ask((_GET_ADDRESS, netlink.DUMP, bytes(8)))
        ]
    raw = (each.get(_LOCAL) or each.get(_ADDRESS, b"") for each in answers)
    return [address for each in raw if len(each) in (4, 16) and not is_loopback(address := from_bytes(each))]


def rdma_addresses(root: Path = Path("/")) -> dict[str, str]:
    """Each GID and LID, with the name of its device."""
    found = {}
    for port in root.glob("sys/class/infiniband/*/ports/*"):
        device = port.parent.parent.name
        for path in port.glob("gids/*"):
            # An unused entry cannot be read, or has no interface id.
            with contextlib.suppress(OSError, ValueError):
                if any((gid := bytes.fromhex(path.read_text().replace(":", "")))[8:]):
                    found[from_bytes(gid)] = device
        with contextlib.suppress(OSError, ValueError):
            if number := int((port / "lid").read_text(), 16):
                found[lid(number)] = device
    return found
