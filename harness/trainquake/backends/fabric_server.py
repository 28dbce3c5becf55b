"""Makes network namespaces inside one unprivileged user namespace.

They have no names. Only this process's descriptors and the hosts' processes keep them, so none is left.
"""

from __future__ import annotations

import itertools
import json
import os
import socket
import sys
from pathlib import Path

from trainquake.host.protocol import Fields
from trainquake.host.protocol.connection import encode
from trainquake.host.system import linux
from trainquake.host.system.kernel_support import lacking

_BRIDGE = "switch"


class NamespaceServer:
    def __init__(self) -> None:
        _leave_the_machine()
        self._home = linux.open_namespace("net")
        #: By the descriptor of each network's switch and then by address, a host's namespaces and its port.
        self._networks: dict[int, dict[str, tuple[int, int, str]]] = {}
        self._ports = (f"port{number}" for number in itertools.count())

    def open(self) -> int:
        from pyroute2 import IPRoute

        linux.unshare("net")
        switch = linux.open_namespace("net")
        self._networks[switch] = {}
        with IPRoute() as links:
            links.link("add", ifname=_BRIDGE, kind="bridge", state="up")
        return switch

    def add(self, network: int, address: str, prefix: int, interface: str) -> list[str]:
        from pyroute2 import IPRoute

        linux.unshare("net", "uts")
        # torchft advertises the host's name, and there is no DNS here.
        socket.sethostname(address)
        net, uts = linux.open_namespace("net"), linux.open_namespace("uts")
        port = next(self._ports)
        self._networks[network][address] = net, uts, port
        # It follows from the address, so that peers' ARP caches are right about a replacement.
        mac = "02:00:" + socket.inet_aton(address).hex(":")
        linux.enter("net", network)
        with IPRoute() as links:
            links.link(
                "add", ifname=port, kind="veth", peer={"ifname": interface, "address": mac, "net_ns_fd": net}
            )
            bridge = socket.if_nametoindex(_BRIDGE)
            links.link("set", index=socket.if_nametoindex(port), master=bridge, state="up")
        linux.enter("net", net)
        with IPRoute() as links:
            index = socket.if_nametoindex(interface)
            links.addr("add", index=index, address=address, prefixlen=prefix)
            for each in (index, socket.if_nametoindex("lo")):
                links.link("set", index=each, state="up")
        ours = f"/proc/{os.getpid()}"
        return [f"{ours}/ns/user", f"{ours}/fd/{net}", f"{ours}/fd/{uts}"]

    def unplug(self, network: int, address: str) -> None:
        from pyroute2 import IPRoute

        net, uts, port = self._networks[network].pop(address)
        linux.enter("net", network)
        with IPRoute() as links:
            links.link("set", index=socket.if_nametoindex(port), master=0)
        os.close(net)
        os.close(uts)

    def close(self, network: int) -> None:
        for net, uts, _ in self._networks.pop(network).values():
            os.close(net)
            os.close(uts)
        os.close(network)

    def answer(self, op: str, request: Fields) -> Fields:
        try:
            if op == "open":
                return {"network": self.open()}
            if op == "add":
                return {"namespaces": self.add(**request)}
            if op == "unplug":
                self.unplug(**request)
                return {}
            if op == "lacking":
                linux.unshare("net")
                return {"lacking": lacking()}
            if op == "try":
                request["network"] = self.open()
                self.add(request["network"], "198.18.0.1", 24, "eth0")
            self.close(request["network"])
            return {}
        finally:
            linux.enter("net", self._home)


def _leave_the_machine() -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        # Root needs no user namespace, and inside one would lose its access to other users' files.
        linux.unshare("net", "uts")
    except PermissionError:
        linux.unshare("user", "net", "uts")
        for name, text in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")):
            Path("/proc/self", name).write_text(text)


def main() -> None:
    server = None
    for line in sys.stdin.buffer:
        request = json.loads(line)
        answer = {"number": request.pop("number")}
        try:
            server = server or NamespaceServer()
            answer |= server.answer(request.pop("op"), request)
        except Exception as error:
            answer["error"] = getattr(error, "strerror", None) or repr(error)
        try:
            os.write(1, encode(answer))
        except BrokenPipeError:
            return
