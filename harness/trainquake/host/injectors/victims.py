"""What the built-in faults know of a victim beyond a plug-in's `Injection`: on its host, or inside it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainquake.host.injectors.collective_hook import CollectiveHook
from trainquake.host.network.watcher import NetworkWatcher
from trainquake.host.plugins.injection import Injection, Missed
from trainquake.host.protocol import Fields, Mechanism, event
from trainquake.host.protocol.messages import FarSide, FaultRefused, Inject, Message, ProofIfRankDies
from trainquake.host.storage.watcher import StorageWatcher
from trainquake.host.system.linux import Process


@dataclass
class HostVictim:
    #: The ranks that the fault is aimed at, and all of their replica's processes on this host.
    ranks: list[Process]
    all_processes: Callable[[], list[Process]]
    tell_ranks: Callable[[Message], None]
    #: Whether the host has a network of its own. If not, `scope` picks the run's sockets in a rule.
    isolated: bool
    interface: str
    scope: list[bytes]
    #: Each is None unless the plan needs it.
    storage: StorageWatcher | None = None
    watcher: NetworkWatcher | None = None


class HostInjection(Injection):
    """One that the agent applies."""

    def __init__(
        self,
        request: Inject,
        send: Callable[[Message | Fields], None],
        closing: threading.Event,
        victim: HostVictim,
    ) -> None:
        super().__init__(request, send, closing)
        self.victim = victim
        self.far_side = request.far_side
        self.when_redirected: Callable[[], None] = lambda: None
        self.is_refused = False

    @property
    def interposer(self) -> NetworkWatcher | None:
        """What applies this network fault, unless the kernel does."""
        watcher = self.victim.watcher
        return watcher if watcher and self.request.kind in watcher.settings.kinds else None

    def landed_by(self, mechanism: Mechanism, proof: str, at: float) -> None:
        self._more = {"mechanism": mechanism}
        self.landed(proof, at)

    @property
    def holds_a_request(self) -> bool:
        """Whether one to the bucket waits at a breakpoint. Unlike a system call, it outlives its process."""
        storage = self.victim.storage
        return storage is not None and any(operation.request for operation, _ in list(storage.held.values()))

    def signal_sent(self, at: float, is_handled: bool) -> None:
        self._send(event("signal-sent", t=at, injection=self.request.injection, is_handled=is_handled))

    def refuse(self, reason: str) -> None:
        """End the run. `reason` follows the fault's kind."""
        if not self.is_refused:
            self.is_refused = True
            self._send(FaultRefused(self.request.kind, reason))

    def tell_far_side(self, message: Message) -> None:
        if self.request.tells_far_side:
            self._send(message)

    def redirect(self, far_side: FarSide) -> None:
        self.far_side = far_side
        self.when_redirected()

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self.processes()]

    def processes(self) -> list[Process]:
        """The ranks aimed at; and for a whole replica or a service, all else that it started."""
        is_whole = self.request.rank is None and not self.request.spares_launcher
        others = self.victim.all_processes() if is_whole else []
        found = [process for process in dict.fromkeys(self.victim.ranks + others) if process.state()]
        if not found:
            raise Missed("the victim was gone", "gone")
        return found


@dataclass
class RankVictim:
    optimizers: Callable[[], list[Any]]
    parameters: Callable[[], list[Any]]
    #: Before the collectives between replicas.
    replicas_hook: CollectiveHook
    #: Has the trainer's own thread call a function at its next backward pass or phase. It may raise.
    in_the_trainer: Callable[[Callable[[], None]], None]


class RankInjection(Injection):
    """One that the probe applies."""

    def __init__(
        self,
        request: Inject,
        send: Callable[[Message | Fields], None],
        closing: threading.Event,
        victim: RankVictim,
    ) -> None:
        super().__init__(request, send, closing)
        self.victim = victim
        # The agent said so when it handed the fault over.
        self._applied = True

    @property
    def optimizers(self) -> list[Any]:
        return self.victim.optimizers()

    @property
    def parameters(self) -> list[Any]:
        return self.victim.parameters()

    def lands_if_the_rank_dies(self, proof: str) -> None:
        self._send(ProofIfRankDies(self.request.injection, proof))
