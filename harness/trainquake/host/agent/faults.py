"""Applies the faults that the controller sends to this host, each on a thread of its own."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from trainquake.host.agent.network import HostNetwork, UnusableHost
from trainquake.host.agent.probes import Probe, Probes
from trainquake.host.agent.spawning import JobProcess
from trainquake.host.agent.uplink import Uplink
from trainquake.host.injectors.command import UNDO_AT_THE_END
from trainquake.host.injectors.victims import HostInjection, HostVictim
from trainquake.host.network.watcher import NetworkWatcher
from trainquake.host.plugins import installed
from trainquake.host.plugins.injection import Missed, apply, describe_error
from trainquake.host.plugins.registry import IMPORTED
from trainquake.host.protocol.connection import in_background
from trainquake.host.protocol.messages import (
    Close,
    FaultRefused,
    Inject,
    InstallPlugin,
    Message,
    Redirect,
    RuleStatus,
    SocketRule,
    WatchNetwork,
)
from trainquake.host.system import PACKAGE_ROOT

_log = logging.getLogger(__name__)


class HostFaults:
    def __init__(self, uplink: Uplink, probes: Probes, network: HostNetwork) -> None:
        self.closing = threading.Event()
        #: None unless the job has the network interposer.
        self.watcher: NetworkWatcher | None = None
        self._uplink, self._probes, self._network = uplink, probes, network
        self._kinds = installed.available(PACKAGE_ROOT, "host")
        #: Plug-ins' faults inside ranks. The built-in ones leave nothing behind when their rank ends.
        self._handed_over: list[tuple[Probe, Inject]] = []
        self._under_way: dict[threading.Thread, HostInjection] = {}

    def install(self, plugin: InstallPlugin) -> None:
        installed.install(PACKAGE_ROOT, plugin)
        try:
            self._kinds = installed.available(PACKAGE_ROOT, "host")
        except BaseException as error:
            raise UnusableHost(
                f"the plug-in {plugin.name} cannot be imported there: {describe_error(error)}. A host gets"
                " that one file, and may have only the standard library; import the rest inside functions"
            ) from None

    def watch_network(self, settings: WatchNetwork) -> None:
        isolated, ranks = self._network.isolated, self._probes.processes
        self.watcher = NetworkWatcher(PACKAGE_ROOT, settings, isolated, ranks, self._uplink.send)
        if settings.kinds and (reason := self.watcher.obstacle()):
            self._uplink.send(FaultRefused(settings.kinds[0], reason))

    def from_another_host(self, message: SocketRule | RuleStatus) -> None:
        assert self.watcher is not None
        if isinstance(message, SocketRule):
            self.watcher.follow(message)
        else:
            self.watcher.far_sides[message.injection] = message

    def inject(self, request: Inject, processes: list[JobProcess]) -> None:
        """`processes` are those of the attempt that the fault is aimed at."""
        probes = self._probes.of(request.attempt, (request.rank or 0) if request.in_rank else request.rank)

        def tell_ranks(message: Message) -> None:
            for probe in probes:
                probe.connection.send(message)

        storage = self._probes.storage
        # One that is loading its checkpoint may not have joined yet.
        held = [each for each, _ in list(storage.held.values())] if storage else []
        ranks = [each.owner for each in held if request.rank in (None, each.rank)]
        victim = HostVictim(
            ranks=list(dict.fromkeys([*(probe.process for probe in probes), *ranks])),
            all_processes=lambda: [process for each in processes for process in each.family()],
            tell_ranks=tell_ranks,
            isolated=self._network.isolated,
            interface=self._network.interface,
            scope=self._network.scope,
            storage=storage,
            watcher=self.watcher,
        )
        injection = HostInjection(request, self._uplink.send, self.closing, victim)
        self._under_way = {thread: each for thread, each in self._under_way.items() if thread.is_alive()}
        self._under_way[in_background(self._apply, injection, probes)] = injection

    def redirect(self, request: Redirect) -> None:
        for injection in self._under_way.values():
            if injection.request.injection == request.injection:
                injection.redirect(request.far_side)

    def close(self, stop_the_job: Callable[[], None]) -> None:
        """Undo every fault. A user's own may need its victim for that, so the job is stopped after those."""
        self.closing.set()
        deadline = time.monotonic() + UNDO_AT_THE_END + 2
        for thread, injection in self._under_way.items():
            if not ((kind := self._kinds.get(injection.request.kind)) and kind.manual):
                thread.join(max(0.0, deadline - time.monotonic()))
        self._undo_in_ranks(deadline)
        stop_the_job()
        for thread, injection in self._under_way.items():
            thread.join(max(0.0, deadline - time.monotonic()))
            if thread.is_alive():
                self._not_undone(injection.request)

    def _undo_in_ranks(self, deadline: float) -> None:
        in_force = [
            (probe, each) for probe, each in self._handed_over if probe.injections.get(each.injection)
        ]
        for probe, _ in in_force:
            probe.connection.send(Close())
        for probe, request in in_force:
            while request.injection in probe.injections and probe.process.state():
                if time.monotonic() > deadline:
                    self._not_undone(request)
                    break
                time.sleep(0.005)

    def _not_undone(self, request: Inject) -> None:
        self._uplink.event(
            "gap", reason=f"{request.kind} may not have been undone: its code was still running"
        )

    def _apply(self, injection: HostInjection, probes: list[Probe]) -> None:
        request = injection.request
        with injection.guarded():
            if request.in_rank:
                injection.on_time()
                if not (probes and self._probes.hand_over(probes[0], request)):
                    raise Missed("the rank was gone", "gone")
                if request.kind not in IMPORTED.faults:
                    self._handed_over.append((probes[0], request))
            elif finish := apply(self._kinds[request.kind], injection):
                finish()
        injection.applied()
        _log.info("done with injection %d, of %s", request.injection, request.kind)
