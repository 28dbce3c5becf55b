"""This host's place on the network, and which of its packets are the run's."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import struct
from pathlib import Path

from trainquake.host.protocol import NETWORK_NEEDS, PACKET_NEEDS
from trainquake.host.system import nftables
from trainquake.host.system.kernel_support import lacking

_SIOCGIFADDR = 0x8915
#: How far above the top of a cgroup namespace the real top is looked for.
_HIDDEN_LEVELS = 16


class UnusableHost(Exception):
    """The host cannot be used as the profile describes it."""


class HostNetwork:
    def __init__(self, address: str, interface: str, isolated: bool) -> None:
        """Whichever of the two is not given is found out."""
        self.address, self.interface = (
            (address, interface) if address and interface else _find(address, interface)
        )
        self.isolated = isolated
        #: On a host that others use too, the start of every rule: it picks the sockets of the run.
        self.scope: list[bytes] = []
        self._made: Path | None = None

    def prepare(self) -> dict[str, str]:
        """Get ready for network faults. Returns the needs that this host cannot meet, each with why."""
        try:
            with nftables.RuleTable([], []):
                pass
        except PermissionError:
            reason = "its agent lacks CAP_NET_ADMIN; run it as root, or grant that capability"
            return dict.fromkeys(NETWORK_NEEDS, reason)
        except OSError:
            return lacking()
        try:
            self.scope = [] if self.isolated else self._own_sockets()
        except OSError as error:
            reason = (
                f"the run's sockets cannot be told from others' ({error});"
                " that takes cgroup v2, Linux 5.13 and the module nft_socket"
            )
            return dict.fromkeys(PACKET_NEEDS, reason)
        return lacking(self.scope)

    def close(self) -> None:
        if self._made is not None:
            with contextlib.suppress(OSError):
                (self._made.parent / "cgroup.procs").write_text("0")
                self._made.rmdir()

    def _own_sockets(self) -> list[bytes]:
        top, group = _own_cgroup()
        # SLURM and systemd often give a task a cgroup to itself.
        if group == top or (group / "cgroup.procs").read_text().split() != [str(os.getpid())]:
            group = group / f"trainquake-{os.urandom(4).hex()}"
            group.mkdir()
            self._made = group
            (group / "cgroup.procs").write_text("0")
        depth = len(group.relative_to(top).parts)
        for level in range(depth, depth + _HIDDEN_LEVELS):
            if _matches_us(scope := nftables.in_cgroup(group.stat().st_ino, level)):
                return scope
        raise OSError("no rule matched this cgroup")


def _own_cgroup() -> tuple[Path, Path]:
    mounts = (line.split() for line in Path("/proc/self/mounts").read_text().splitlines())
    tops = [Path(fields[1]) for fields in mounts if fields[2] == "cgroup2"]
    own = [line[4:] for line in Path("/proc/self/cgroup").read_text().splitlines() if line.startswith("0::")]
    if not (tops and own):
        raise OSError("cgroup v2 is not mounted")
    return tops[-1], tops[-1] / own[0]


def _matches_us(scope: list[bytes]) -> bool:
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.1", 0))
        with nftables.RuleTable(["outbound"], [nftables.Peer("127.0.0.1")], scope) as table:
            table.apply(nftables.drop())
            with contextlib.suppress(PermissionError):
                sock.sendto(b"", sock.getsockname())
            return bool(table.dropped())


def _find(address: str, interface: str) -> tuple[str, str]:
    known = {}
    with socket.socket() as sock:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(sock, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                known[name] = socket.inet_ntoa(answer[20:24])
    if interface:
        if interface not in known:
            raise UnusableHost(
                f"it has no interface {interface!r} with an IPv4 address, only {', '.join(known)}"
            )
        return known[interface], interface
    outward = {name: own for name, own in known.items() if not own.startswith("127.")} or known
    with contextlib.suppress(OSError):
        address = address or socket.gethostbyname(socket.gethostname())
    routes = (line.split() for line in Path("/proc/net/route").read_text().splitlines())
    by_default = [fields[0] for fields in routes if fields[1] == "00000000" and fields[0] in outward]
    for name in (*(name for name, own in outward.items() if own == address), *by_default, *outward):
        return outward[name], name
    raise UnusableHost("it has no interface with an IPv4 address")
