"""The agent's end of each probe's connection."""

from __future__ import annotations

import json
import socket
import struct
import threading
from dataclasses import dataclass, field

from trainquake.agent.gathering import gather
from trainquake.agent.linux import Process
from trainquake.agent.uplink import Uplink
from trainquake.wire import ROUTINE, Connection, Message, encode, in_background

#: These are passed on unparsed: the agent may be using a trainer's core.
_ROUTINE = tuple(b'{"type":"%s",' % kind.encode() for kind in ROUTINE)


@dataclass
class Probe:
    connection: Connection
    process: Process
    identity: Message
    #: Hits handed to this probe that have not ended, and whether each has landed.
    hits: dict[int, bool] = field(default_factory=dict)


class Probes:
    """Relays their events, and keeps what a probe that registers later must be told."""

    def __init__(self, path: str, uplink: Uplink) -> None:
        self.path = path
        self._uplink = uplink
        self._lock = threading.Lock()
        self._probes: dict[int, Probe] = {}
        self._tripwires: dict[int, Message] = {}
        self._released = False
        self._readers: list[threading.Thread] = []
        self._server = socket.socket(socket.AF_UNIX)
        self._server.bind(path)
        self._server.listen(128)
        in_background(self._accept)

    def of(self, incarnation: int, rank: int | None) -> list[Probe]:
        with self._lock:
            probes = [
                probe for probe in self._probes.values() if probe.identity["incarnation"] == incarnation
            ]
        return [probe for probe in probes if rank in (None, probe.identity["rank"])]

    def broadcast(self, message: Message) -> None:
        with self._lock:
            if message["op"] == "arm":
                self._tripwires[message["id"]] = message
            elif message["op"] == "disarm":
                self._tripwires.pop(message["id"], None)
            elif message["op"] == "release":
                self._released = True
            for probe in self._probes.values():
                probe.connection.send(message)

    def hand_over(self, probe: Probe, message: Message) -> bool:
        with self._lock:
            if self._probes.get(probe.process.pid) is not probe:
                return False
            probe.hits[message["hit"]] = False
        probe.connection.send(message)
        return True

    def drain(self) -> None:
        for reader in self._readers:
            reader.join(5)

    def _accept(self) -> None:
        while True:
            sock = self._server.accept()[0]
            self._readers = [
                *filter(threading.Thread.is_alive, self._readers),
                in_background(self._serve, sock),
            ]

    def _serve(self, sock: socket.socket) -> None:
        pid = struct.unpack("3i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        connection, lines = Connection(sock), gather(sock)
        if (identity := next(map(json.loads, lines), None)) is None:
            connection.close()
            return
        probe = Probe(connection, Process.of(pid), identity)
        with self._lock:
            self._probes[pid] = probe
            connection.send({"tripwires": list(self._tripwires.values()), "released": self._released})
        clean = False
        proofs_by_death = {}
        head = encode(identity).removesuffix(b"}\n") + b","
        for line in lines:
            if line.startswith(_ROUTINE):
                self._uplink.send_line(head + line[1:])
                continue
            message = json.loads(line)
            kind = message.get("type")
            if kind == "fault-landed":
                probe.hits[message["hit"]] = True
            elif kind in ("fault-ended", "fault-missed"):
                probe.hits.pop(message["hit"], None)
            if message.get("op") == "goodbye":
                clean = True
            elif message.get("op") == "if-it-dies":
                proofs_by_death[message["hit"]] = message["proof"]
            else:
                self._uplink.send({**identity, **message})
        with self._lock:
            if self._probes.get(pid) is probe:
                del self._probes[pid]
        connection.close()
        self._uplink.event("rank-ended", **identity, clean=clean)
        for hit, landed in probe.hits.items():
            if not landed and hit in proofs_by_death:
                self._uplink.event("fault-landed", hit=hit, proof=proofs_by_death[hit])
            if landed or hit in proofs_by_death:
                self._uplink.event("fault-ended", hit=hit, proof="the rank is gone")
            else:
                self._uplink.event("fault-missed", hit=hit, reason="the rank ended first", gone=True)
