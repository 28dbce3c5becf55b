"""The agent's end of each probe's connection."""

from __future__ import annotations

import logging
import queue
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import get_args

from trainquake.host.agent.batched_reads import gather
from trainquake.host.agent.uplink import Uplink
from trainquake.host.protocol import StepEventType
from trainquake.host.protocol.connection import Connection, decode, encode, in_background
from trainquake.host.protocol.messages import (
    Goodbye,
    Inject,
    Message,
    ProofIfRankDies,
    RankIsTaken,
    RegisterRank,
    StacksDumped,
    StacksGoTo,
    ToProbes,
    WatchStorage,
    Welcome,
)
from trainquake.host.protocol.standing import StandingMessages
from trainquake.host.storage.watcher import StorageWatcher
from trainquake.host.system.linux import Process, peer_of

_log = logging.getLogger(__name__)
#: These are passed on unparsed: the agent may be using a trainer's core.
_ROUTINE = tuple(b'{"type":"%s",' % kind.encode() for kind in get_args(StepEventType))


@dataclass
class Probe:
    connection: Connection
    process: Process
    identity: RegisterRank
    #: Injections handed to this probe that have not ended, and whether each has landed.
    injections: dict[int, bool] = field(default_factory=dict)
    proofs_if_it_dies: dict[int, str] = field(default_factory=dict)
    stacks: StacksGoTo | None = None
    dumps: queue.SimpleQueue[StacksDumped] = field(default_factory=queue.SimpleQueue)


class Probes:
    """Relays their events, and keeps what a probe that registers later must be told."""

    def __init__(self, path: str, uplink: Uplink) -> None:
        self.path = path
        #: It stops ranks at breakpoints too, in their saves and loads.
        self.storage: StorageWatcher | None = None
        self._uplink = uplink
        self._lock = threading.Lock()
        self._probes: dict[int, Probe] = {}
        self._standing = StandingMessages()
        self._readers: list[threading.Thread] = []
        self._server = socket.socket(socket.AF_UNIX)
        self._server.bind(path)
        self._server.listen(128)
        in_background(self._accept)

    def of(self, attempt: int, rank: int | None) -> list[Probe]:
        probes = (probe for probe in self.everyone() if probe.identity.attempt == attempt)
        wanted = (probe for probe in probes if rank in (None, probe.identity.rank))
        return sorted(wanted, key=lambda probe: probe.identity.rank)

    def everyone(self) -> list[Probe]:
        with self._lock:
            return list(self._probes.values())

    def processes(self) -> list[Process]:
        return [probe.process for probe in self.everyone()]

    def watch_storage(self, settings: WatchStorage) -> StorageWatcher:
        self.storage = StorageWatcher(f"{self.path}.storage", settings, self._uplink.send)
        for message in self._standing:
            self.storage.handle(message)
        return self.storage

    def broadcast(self, message: ToProbes) -> None:
        if self.storage:
            self.storage.handle(message)
        with self._lock:
            self._standing.note(message)
            for probe in self._probes.values():
                probe.connection.send(message)

    def hand_over(self, probe: Probe, message: Inject) -> bool:
        with self._lock:
            if self._probes.get(probe.process.pid) is not probe:
                return False
            probe.injections[message.injection] = False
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
        pid = peer_of(sock).pid
        connection, lines = Connection(sock), gather(sock)
        if not isinstance(identity := next(map(decode, lines), None), RegisterRank):
            connection.close()
            return
        _log.info("pid %d is rank %d of attempt %d", pid, identity.rank, identity.attempt)
        probe = Probe(connection, Process.of(pid), identity)
        with self._lock:
            twins = (each for each in self._probes.values() if each.identity == identity)
            if any(each.process.pid != pid and each.process.state() for each in twins):
                self._uplink.send(RankIsTaken())
            self._probes[pid] = probe
            connection.send(Welcome([each for each in self._standing if isinstance(each, ToProbes)]))
        clean = self._relay(probe, lines)
        with self._lock:
            if self._probes.get(pid) is probe:
                del self._probes[pid]
        connection.close()
        self._uplink.event("rank-ended", **vars(identity), clean=clean)
        self._close_injections(probe)

    def _relay(self, probe: Probe, lines: Iterator[bytes]) -> bool:
        """Pass on all that the probe says, until it ends. Returns whether it said goodbye."""
        clean, who = False, vars(probe.identity)
        head = encode(who).removesuffix(b"}\n") + b","
        for line in lines:
            if line.startswith(_ROUTINE):
                self._uplink.send_line(head + line[1:])
                continue
            match item := decode(line):
                case Goodbye():
                    clean = True
                case ProofIfRankDies(injection, proof):
                    probe.proofs_if_it_dies[injection] = proof
                case StacksGoTo():
                    probe.stacks = item
                case StacksDumped():
                    probe.dumps.put(item)
                case Message():
                    self._uplink.send(item)
                case _:
                    if item["type"] == "fault-landed":
                        probe.injections[item["injection"]] = True
                    elif item["type"] in ("fault-ended", "fault-missed"):
                        probe.injections.pop(item["injection"], None)
                    elif item["type"] == "saved" and self.storage:
                        self.storage.numbering.saved(who["attempt"], who["rank"], probe.process, item["step"])
                    self._uplink.send(who | item)
        return clean

    def _close_injections(self, probe: Probe) -> None:
        """Report the end of those that the rank took with it."""
        for injection, landed in probe.injections.items():
            proof = probe.proofs_if_it_dies.get(injection)
            if proof and not landed:
                self._uplink.event("fault-landed", injection=injection, proof=proof)
            if proof or landed:
                self._uplink.event("fault-ended", injection=injection, proof="the rank is gone")
            else:
                self._uplink.event(
                    "fault-missed", injection=injection, reason="the rank ended first", code="gone"
                )
