"""Hears of each connection and queue pair of the job on this host, and holds them to the faults in force."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from trainquake.host.network import LIBRARY, SOCKETS, VERBS, processes
from trainquake.host.network.processes import InterposedProcess, Kind, NoAnswer, Packet
from trainquake.host.network.queue_pairs import Breaker, QueuePairs
from trainquake.host.network.sides import Ends, Neighbourhood
from trainquake.host.network.sockets import ProcessSockets, RuleInForce, why_cuts_fail
from trainquake.host.protocol import Fields, event
from trainquake.host.protocol.connection import in_background
from trainquake.host.protocol.messages import FarSide, Message, RuleStatus, SocketRule, WatchNetwork
from trainquake.host.system import tcp
from trainquake.host.system.linux import Process, peer_of

#: Seconds between counts, until each rule has hit something and from then on.
_POLL, _SLOW_POLL = 0.02, 0.25


class NetworkWatcher:
    def __init__(
        self,
        folder: str,
        settings: WatchNetwork,
        isolated: bool,
        ranks: Callable[[], list[Process]],
        send: Callable[[Message | Fields], None],
    ) -> None:
        self.settings = settings
        #: What the far side's hosts have last said, of each injection whose victim is here.
        self.far_sides: dict[int, RuleStatus] = {}
        self._path = os.path.join(folder, "network")
        self._isolated, self._ranks, self._send = isolated, ranks, send
        self._ends = Ends(folder)
        self.queue_pairs = QueuePairs(self._ends)
        self._processes: dict[Process, tuple[InterposedProcess, ProcessSockets]] = {}
        self._rules: dict[int, RuleInForce] = {}
        #: What was last said of each rule that this host follows for a victim elsewhere.
        self._reported: dict[int, RuleStatus] = {}
        self._lock = threading.Condition()
        self._server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._server.bind(self._path)
        self._server.listen(512)
        in_background(self._accept)
        in_background(self._poll)

    @property
    def variables(self) -> dict[str, str]:
        wanted = {SOCKETS: bool(self.settings.kinds), VERBS: self.settings.rdma}
        return {name: self._path for name in wanted if wanted[name]}

    def obstacle(self) -> str:
        """Why this host's sockets cannot be cut or delayed faithfully, or nothing."""
        if not all(map(os.path.isdir, self.settings.neighbours)):
            return (
                "cannot tell apart the hosts on one machine, since they have different temporary folders;"
                " mount one TMPDIR in all, or give each host a machine"
            )
        reason = why_cuts_fail() if "partition" in self.settings.kinds else ""
        return reason and f"cannot be applied on {socket.gethostname()}: {reason}"

    def unseen_rank(self) -> str:
        """Why a fault would pass one of this host's ranks by, or nothing."""
        for rank in self._ranks():
            with contextlib.suppress(OSError):
                maps = Path(f"/proc/{rank.pid}/maps").read_bytes()
                if f"/{LIBRARY}".encode() not in maps and maps and rank.state():
                    return "the interposer is not loaded in a rank: does a static program start it?"
        return ""

    def set_rule(self, rule: SocketRule) -> RuleInForce:
        """Returns when it is in force. It replaces that injection's last rule, and keeps its counts."""
        with self._lock:
            in_force = self._rules.setdefault(rule.injection, RuleInForce(rule))
            in_force.rule = rule
            try:
                self._update()
            finally:
                if rule.is_last:
                    del self._rules[rule.injection]
                self._lock.notify()
            return in_force

    def redirect(self, injection: int, far_side: FarSide) -> None:
        with self._lock:
            if in_force := self._rules.get(injection):
                in_force.rule = dataclasses.replace(in_force.rule, far_side=far_side)

    def follow(self, rule: SocketRule) -> None:
        """This host is on the far side of a fault, whose victim waits to hear that the rule is in force."""
        with self._lock:
            in_force, problem = self.set_rule(rule), self.unseen_rank()
            self._send(status := _status(in_force, problem))
            self._reported[rule.injection] = status
            if rule.is_last:
                del self._reported[rule.injection]

    def reset(self, far_side: FarSide, owners: list[Process]) -> list[bool]:
        """For each connection that was aborted, whether it was seen closed."""
        closed: list[bool] = []
        with self._lock:
            near = Neighbourhood(self._isolated)
            for owner in self._processes.keys() & set(owners):
                with contextlib.suppress(NoAnswer):
                    closed.extend(self._processes[owner][1].reset(far_side, near))
        return closed

    @contextlib.contextmanager
    def breaking(self, breaker: Breaker) -> Iterator[None]:
        try:
            with self._lock:
                self.queue_pairs.breakers.append(breaker)
                self._update()
                self._lock.notify()
            yield
        finally:
            with self._lock:
                self.queue_pairs.breakers.remove(breaker)

    def _update(self) -> None:
        near = Neighbourhood(self._isolated)
        for process, (link, sockets) in list(self._processes.items()):
            if not process.state():
                self._forget(process)
            elif link.is_running:
                with contextlib.suppress(NoAnswer):
                    sockets.update(self._rules.values(), near)
        self.queue_pairs.update()

    def _forget(self, process: Process) -> None:
        link, _ = self._processes.pop(process)
        self.queue_pairs.forget(link)
        link.close()

    def _is_busy(self) -> bool:
        # A process that was stopped when a fault ended still has to be put right.
        affected = any(sockets.is_affected for _, sockets in self._processes.values())
        return bool(self._rules or self.queue_pairs.breakers or affected)

    def _poll(self) -> None:
        with self._lock, self._reporting_errors():
            while self._lock.wait_for(self._is_busy):
                unproven = any(each.rule.acts and not each.hits for each in self._rules.values())
                self._lock.wait(_POLL if unproven else _SLOW_POLL)
                self._update()
                for injection, last in self._reported.items():
                    if (status := _status(self._rules[injection], last.problem)) != last:
                        self._send(status)
                        self._reported[injection] = status

    def _accept(self) -> None:
        while True:
            in_background(self._serve, self._server.accept()[0])

    def _serve(self, link: socket.socket) -> None:
        with link, self._reporting_errors(), contextlib.suppress(ConnectionError):
            packet, process = processes.receive(link), peer_of(link)
            with self._lock, packet.sock or contextlib.nullcontext(), contextlib.suppress(NoAnswer):
                if packet.kind == Kind.REGISTER:
                    self._register(process, link)
                    return
                if process in self._processes:
                    self._take(packet, *self._processes[process])
            processes.send(link, packet.kind)

    def _register(self, process: Process, link: socket.socket) -> None:
        # The same process registers again after an exec.
        for gone in [each for each in self._processes if each == process or not each.state()]:
            self._forget(gone)
        processes.send(link, Kind.REGISTER)
        interposed = InterposedProcess(process, link.dup())
        self._processes[process] = interposed, ProcessSockets(interposed)

    def _take(self, packet: Packet, process: InterposedProcess, sockets: ProcessSockets) -> None:
        if packet.kind == Kind.QUEUE_PAIR:
            self.queue_pairs.note(process, packet)
        elif sock := packet.sock:
            if not self._isolated:
                self._ends.add(processes.inode_of(sock))
            remote = tcp.from_sockaddr(packet.address) if packet.kind == Kind.CONNECTING else tcp.peer(sock)
            if remote:
                sockets.add(sock, remote, self._rules.values(), Neighbourhood(self._isolated))

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._send(event("gap", reason=f"an agent lost track of the job's connections: {error!r}"))


def _status(in_force: RuleInForce, problem: str) -> RuleStatus:
    return RuleStatus(in_force.rule.injection, in_force.rule.serial, in_force.hits, in_force.waited, problem)
