"""Real hosts and agents with no training job, so that a test can watch a fault from outside."""

import itertools
import json
import subprocess
import sys

from support import eventually
from trainquake.backends import Host, fabric
from trainquake.backends.channel import Channel
from trainquake.backends.streams import ProcessStream
from trainquake.host.protocol.messages import Applied, FarSide, Inject, LogText, Spawn

#: Echoes UDP on port 7, and keeps TCP connections on port 7 open.
SERVER = """
import socket, threading
def drain(connection):
    while connection.recv(1 << 16): pass
def accept():
    server = socket.create_server(("", 7))
    while True: threading.Thread(target=drain, args=[server.accept()[0]]).start()
udp = socket.socket(type=socket.SOCK_DGRAM); udp.bind(("", 7))
threading.Thread(target=accept).start()
while True:
    data, sender = udp.recvfrom(100)
    print(data.decode(), flush=True)
    try: udp.sendto(data, sender)
    except OSError: pass
"""
PING = """
import json, socket, sys, time
address, count, wait, tag = sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), sys.argv[4]
sock, sent, trips = socket.socket(type=socket.SOCK_DGRAM), {}, []
def listen(seconds):
    end = time.monotonic() + seconds
    while len(trips) < count and (left := end - time.monotonic()) > 0:
        sock.settimeout(left)
        try: data = sock.recv(100); trips.append(time.monotonic() - sent[data])
        except OSError: pass
for number in range(count):
    sent[data := f"{tag} {number}".encode()] = time.monotonic()
    try: sock.sendto(data, (address, 7))
    except OSError: pass
    listen(0.002)
listen(wait)
print(json.dumps(trips))
"""
UPLOAD = """
import socket, sys, time
sock, began = socket.create_connection((sys.argv[1], 7)), time.monotonic()
sock.sendall(bytes(int(sys.argv[2]))); sock.shutdown(socket.SHUT_WR); sock.recv(1)
print(time.monotonic() - began)
"""


def dialler(python):
    return lambda arguments: ProcessStream([*python, *arguments])


class Lab:
    """Host 0 is the victim. Hosts 1 and 2 stand for a peer and the lighthouse."""

    def __init__(self):
        self.network = fabric.open_network()
        self.addresses = [f"198.18.0.{number}" for number in (1, 2, 3)]
        self.python = [[*self.network.add_host(address, 16), sys.executable] for address in self.addresses]
        self.heard = []
        host = Host("victim", dialler(self.python[0]), True, address=self.addresses[0], interface="eth0")
        self.agent = Channel(host, self.heard.append)
        eventually(lambda: self.heard)
        self._injections = itertools.count()
        self.spawn(SERVER)
        eventually(lambda: self.ping(1, count=1, wait=0.1))

    def spawn(self, script, *arguments):
        argv = [sys.executable, "-uS", "-c", script, *arguments]
        self.agent.send(Spawn(component=0, argv=argv, is_module=False, env={}, cwd="/", log="log"))

    def inject(self, fault, peers=(1,)):
        injection, far_side = next(self._injections), FarSide([self.addresses[peer] for peer in peers], [])
        settings = fault.settings()
        self.agent.send(
            Inject(
                injection=injection,
                kind=fault.kind,
                settings=settings,
                component=0,
                attempt=0,
                far_side=far_side,
            )
        )
        eventually(lambda: Applied(injection) in self.heard)
        return injection

    @property
    def events(self):
        return [each for each in self.heard if isinstance(each, dict)]

    def event(self, kind, injection):
        found = eventually(
            lambda: [
                each for each in self.events if (each.get("type"), each.get("injection")) == (kind, injection)
            ],
            30,
        )
        return found[0]

    def output(self):
        return "".join(message.text for message in self.heard if isinstance(message, LogText))

    def run(self, host, script, *arguments):
        return subprocess.check_output(
            [*self.python[host], "-S", "-c", script, *map(str, arguments)], timeout=60
        )

    def ping(self, host, count=5, wait=10, tag="ping"):
        """The round trips from that host to the victim, of those packets that came back."""
        return json.loads(self.run(host, PING, self.addresses[0], count, wait, tag))

    def upload(self, size):
        return float(self.run(1, UPLOAD, self.addresses[0], size))

    def close(self):
        self.agent.close()
        self.agent.wait(30)
        self.network.close()
