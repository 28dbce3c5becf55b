"""The agent's part in keeping strangers from the job's servers. `listeners/` has the libraries' part."""

from __future__ import annotations

import contextlib
import ctypes
import ipaddress
import os
import socket
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from trainquake.host.network import ADMISSION, ADMITTED, LOOPBACK
from trainquake.host.protocol import Fields, event
from trainquake.host.protocol.connection import in_background
from trainquake.host.protocol.messages import (
    Admit,
    Admitted,
    Expel,
    GuardPorts,
    HostUnusable,
    Message,
    PortsGuarded,
)
from trainquake.host.system import addresses, tcp
from trainquake.host.system.linux import Process

#: As in `admission.c`. A host can have this many connections to one server on another machine.
_OWN_PORTS = 256
_LOOPBACK = "::1"
_OR_OPEN = "or set open_ports = true in the backend's table of the profile, and use a private network"
#: Seconds between looks at what listens, and the share of a core that those may take.
_LOOK_EVERY, _MOST_LOAD = 1.0, 0.001


class PortGuard:
    def __init__(
        self,
        folder: str,
        address: str,
        isolated: bool,
        processes: Callable[[], Iterable[Process]],
        send: Callable[[Message | Fields], None],
    ) -> None:
        """`processes` gives those of the job."""
        self._folder = Path(folder, "admitted")
        self._address, self._isolated, self._processes, self._send = address, isolated, processes, send
        self._libraries: list[str] = []
        self._held: list[socket.socket] = []
        #: For each address, the run's hosts that have it.
        self._hosts: dict[str, dict[int, Admit]] = defaultdict(dict)
        self._own_addresses: set[str] = set()
        self._refused: set[str] = set()

    def handle(self, message: GuardPorts | Admit | Expel, preload: Callable[[str, str], None]) -> None:
        match message:
            case GuardPorts(libraries):
                for name, library in libraries.items():
                    preload(name, library)
                self._start(list(libraries))
            case Admit(host):
                for address in self._addresses_of(message):
                    self._hosts[address][host] = message
                    self._write(address)
                self._send(Admitted(host))
            case Expel(host):
                for address, hosts in self._hosts.items():
                    if hosts.pop(host, None):
                        self._write(address)

    def _start(self, libraries: list[str]) -> None:
        self._libraries = libraries
        try:
            for name in libraries:
                ctypes.CDLL(str(self._folder.with_name(name)))
        except OSError as error:
            fix = (
                "set CC to a compiler for that host's processor, and TMPDIR there to a folder without noexec"
            )
            reason = f"it cannot load the library that guards the job's ports ({error}); {fix}, {_OR_OPEN}"
            self._send(HostUnusable(reason))
            return
        if ADMISSION in libraries:
            self._prepare_admission()
        in_background(self._watch)
        self._send(PortsGuarded([sock.getsockname()[1] for sock in self._held]))

    def _prepare_admission(self) -> None:
        for name in ("hosts", "clients", "refused"):
            (self._folder / name).mkdir(parents=True)
        self._own_addresses = {_LOOPBACK, self._address, *addresses.everything()}
        if not self._isolated:
            self._held = [_hold_a_port() for _ in range(_OWN_PORTS)]
            (self._folder / "own").write_bytes(_packed(sock.getsockname()[1] for sock in self._held))
        # A fault's command is the run's own too.
        preloaded = (str(self._folder.with_name(ADMISSION)), os.environ.get("LD_PRELOAD"))
        os.environ.update({ADMITTED: str(self._folder), "LD_PRELOAD": ":".join(filter(None, preloaded))})

    def _addresses_of(self, host: Admit) -> set[str]:
        """Its aliases include RDMA's, which need not be IP addresses."""
        found = {_LOOPBACK} if host.address in self._own_addresses else set()
        for address in (host.address, *host.aliases):
            with contextlib.suppress(ValueError):
                found.add(_LOOPBACK if addresses.is_loopback(address) else address)
        return found

    def _write(self, address: str) -> None:
        hosts = list(self._hosts[address].values())
        # Many machines have the same address on a bridge of their own, as Docker's is. A port that is held on
        # one of them proves nothing on another.
        if address in self._own_addresses:
            hosts = [host for host in hosts if host.address in self._own_addresses]
        elif len({host.address for host in hosts}) > 1:
            hosts = [host for host in hosts if host.address == address]
        packed = ipaddress.ip_address(address if ":" in address else f"::ffff:{address}").packed
        path, draft = self._folder / "hosts" / packed.hex(), self._folder / "draft"
        if hosts:
            draft.write_bytes(_packed(port for host in hosts for port in host.ports))
            draft.replace(path)
        else:
            path.unlink(missing_ok=True)

    def _watch(self) -> None:
        known: set[int] = set()
        while True:
            self._report_refusals()
            began, exposed = time.thread_time(), _exposed()
            pause = max(_LOOK_EVERY, (time.thread_time() - began) / _MOST_LOAD)
            fresh = {inode: exposed[inode] for inode in exposed.keys() - known}
            if fresh and (reason := self._unguarded(fresh)):
                self._send(HostUnusable(reason))
                return
            known = set(exposed)
            time.sleep(pause)

    def _report_refusals(self) -> None:
        for path in self._folder.glob("refused/*"):
            if path.name not in self._refused:
                self._refused.add(path.name)
                address = addresses.from_bytes(bytes.fromhex(path.name))
                source = "another user of that machine" if address == _LOOPBACK else address
                text = f"a server of the job on {self._address} turned away a connection from {source}"
                self._send(event("warned", text=f"{text}, which was not the run's own"))

    def _unguarded(self, listeners: dict[int, tcp.Endpoint]) -> str:
        """A library cannot reach a statically linked program, so what it has missed is looked for."""
        for process in set(self._processes()):
            for inode in listeners.keys() & {inode for _, inode in tcp.open_in(process.pid)}:
                with contextlib.suppress(OSError):
                    maps = Path(f"/proc/{process.pid}/maps").read_bytes()
                    if maps and (LOOPBACK in self._libraries or f"/{ADMISSION}".encode() not in maps):
                        program = Path(f"/proc/{process.pid}/comm").read_text(errors="replace").strip()
                        address, port = listeners[inode]
                        return (
                            f"the job's program {program} listens on port {port} of {address}, open to"
                            " anybody, and no preloaded library reaches it: is it statically linked?"
                            f" Have it listen on 127.0.0.1, {_OR_OPEN}"
                        )
        return ""


def _exposed() -> dict[int, tcp.Endpoint]:
    """This machine's listeners beyond loopback, by their inodes."""
    try:
        listeners = tcp.sockets([tcp.LISTENING])
    except OSError:
        # A sandbox may have no netlink.
        return {}
    return {
        found.inode: found.local
        for found in listeners
        if not ipaddress.ip_address(found.local[0]).is_loopback
    }


def _hold_a_port() -> socket.socket:
    """While it is open, only this user can bind that port, and the kernel gives it to no connection."""
    try:
        sock = socket.socket(socket.AF_INET6)
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    except OSError:
        sock = socket.socket()
    sock.bind(("", 0))
    # Only now, or the kernel might give a port that is shared already.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    return sock


def _packed(ports: Iterable[int]) -> bytes:
    return b"".join(struct.pack("!H", port) for port in ports)
