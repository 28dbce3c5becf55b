"""Real agents with the network interposer, and the controller's relay between them, but no trainer."""

import itertools
import json
import os
import queue
import socket
import subprocess
import sys
import threading

from hosts import dialler
from support import JOBS, eventually
from trainquake.backends import Host
from trainquake.backends.channel import Channel
from trainquake.backends.interposer import network_interposer
from trainquake.controller.faults.far_sides import FarSides
from trainquake.controller.hosts.gatekeeper import Gatekeeper
from trainquake.host.protocol import INTERPOSED_KINDS
from trainquake.host.protocol import messages as msg

AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
#: The flag spares the wait for duplicate detection.
ADD_ADDRESS = """
import pyroute2, socket, sys
index = socket.if_nametoindex("eth0")
pyroute2.IPRoute().addr("add", index=index, address=sys.argv[1], prefixlen=64, flags=2)
"""
#: Says whether an echo server answers. A third argument is the port to call from.
KNOCK = """
import socket, sys
sock = socket.socket(socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET)
sock.settimeout(30)
try:
    for port in sys.argv[3:]:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        sock.bind(("", int(port)))
    sock.connect((sys.argv[1], int(sys.argv[2])))
    sock.sendall(b"knock")
    print("answered" if sock.recv(5) else "refused")
except ConnectionError:
    print("refused")
except OSError as error:
    print(error.strerror)
"""


def knock(prefix, *arguments):
    python = "/usr/bin/python3" if "setpriv" in prefix else sys.executable
    command = [*prefix, python, "-ISc", KNOCK, *map(str, arguments)]
    return subprocess.check_output(command, text=True, cwd="/").strip()


class Hosts:
    """Replica 0 is the victim, 1 is on the far side, and 2 is a bystander."""

    def __init__(self, hosts, kinds=INTERPOSED_KINDS, library=None, guards=None):
        self.events, self.refusals, self.applied = [], [], set()
        self._inbox, self._names, self._cut = queue.SimpleQueue(), itertools.count(), {}
        self._settings = {"kinds": list(kinds), "library": (library or network_interposer()).hex()}
        self._gatekeeper = Gatekeeper(guards or {})
        self.channels, self.links = {}, []
        self._sides = FarSides(self.channels, {})
        self._pump = threading.Thread(target=self._relay, daemon=True)
        self._pump.start()
        for number, host in enumerate(hosts):
            self.add(number, host)

    @classmethod
    def on_one_machine(cls, python=(sys.executable,), **keys):
        return cls([plain_host(number, python) for number in range(3)], **keys)

    def add(self, number, host, wait=True):
        channel = self._gatekeeper.open(
            lambda deliver: Channel(host, deliver), lambda message: self._inbox.put((number, message))
        )
        self.channels[number] = [channel]
        eventually(lambda: host.hello or not wait)

    def lose(self, number):
        (channel,) = self.channels[number]
        channel.is_removed = True
        channel.close()
        channel.wait(30)

    def spawn(self, number, argv, attempt=0, env=None):
        """Returns the name of its log."""
        name = f"process-{next(self._names)}"
        keys = {"argv": argv, "is_module": False, "env": env or {}, "cwd": "/", "log": name}
        self.channels[number][0].send(msg.Spawn(component=number, attempt=attempt, **keys))
        return name

    def output(self, name):
        return "".join(
            each.text for each in self.events if isinstance(each, msg.LogText) and each.name == name
        )

    def inject(self, fault, others=(1,), wait=True):
        injection, (victim,) = next(self._names), self.channels[0]
        self._cut[injection] = others
        keys = {"kind": fault.kind, "settings": fault.settings(), "component": 0, "attempt": 0}
        victim.send(msg.Inject(injection=injection, far_side=self._sides.seen_from(victim, others), **keys))
        eventually(lambda: not wait or injection in self.applied)
        return injection

    def event(self, kind, injection):
        def found():
            events = [
                each for each in self.events if isinstance(each, dict) and each.get("injection") == injection
            ]
            missed = [each for each in events if each["type"] == "fault-missed"]
            assert kind == "fault-missed" or not missed, missed
            return next((each for each in events if each["type"] == kind), None)

        return eventually(found)

    def close(self):
        for (channel,) in self.channels.values():
            channel.close()
        for (channel,) in self.channels.values():
            channel.wait(30)
        self._inbox.put((0, None))
        self._pump.join()
        for link in self.links:
            link.close()
        assert not [each for each in self.events if isinstance(each, dict) and each["type"] == "gap"]

    def _relay(self):
        while (item := self._inbox.get())[1] is not None:
            number, message = item
            (channel,) = self.channels[number]
            match message:
                case msg.Hello():
                    channel.send(msg.WatchNetwork(**self._settings, rdma=message.rdma, neighbours=[]))
                    channel.host.hello = message
                    self._hosts_changed()
                case msg.SocketRule():
                    self._sides.pass_on(message, number, self._cut[message.injection])
                case msg.RuleStatus():
                    self._sides.heard(channel, message)
                case msg.Applied(injection):
                    self.applied.add(injection)
                case msg.FaultRefused():
                    self.refusals.append(message)
                case _ if channel.is_removed:
                    self._sides.hosts_changed()
                case _:
                    self.events.append(message)

    def _hosts_changed(self):
        (victim,) = self.channels[0]
        for injection, others in self._cut.items():
            victim.send(msg.Redirect(injection, self._sides.seen_from(victim, others)))
        self._sides.hosts_changed()


def plain_host(number, python=(sys.executable,)):
    return Host(f"host-{number}", dialler(python), False, address="127.0.0.1", interface="lo")


class Puppet:
    """A Python process of the job. It evaluates what it is sent, and knows nothing of the interposer."""

    def __init__(self, hosts, number, attempt=0, launcher=()):
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(path := os.path.join(hosts.channels[number][0].host.hello.folder, "puppet"))
            os.chmod(path, 0o777)
            server.listen()
            server.settimeout(60)
            hosts.spawn(number, [*launcher, sys.executable, "-S", str(JOBS / "puppet.py"), path], attempt)
            self._link = server.accept()[0]
            os.unlink(path)
        self._link.settimeout(90)
        self._lines = self._link.makefile()
        hosts.links += self._lines, self._link

    def __call__(self, code):
        """The value of an expression, or the name of the error that it raised."""
        self.tell(code)
        return json.loads(self._lines.readline())

    def tell(self, code):
        self._link.sendall(f"{json.dumps(code)}\n".encode())

    def end(self):
        self._link.shutdown(socket.SHUT_WR)
        self._lines.read()
