"""The run's hosts: getting them, the channel to each one's agent, and giving them back."""

from __future__ import annotations

import dataclasses
import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainquake.backends import Host, HostSource, RunsLaunchers, Waiting
from trainquake.backends.channel import LEASE, Channel
from trainquake.backends.interposer import interposer, python_path_keeper
from trainquake.backends.ports import OPEN_BATCH_JOB, guarding_libraries, is_out_of_reach
from trainquake.backends.remote import has_network_faults
from trainquake.controller.hosts.gatekeeper import Gatekeeper
from trainquake.controller.hosts.network import watches_rdma
from trainquake.controller.journal import Journal
from trainquake.errors import BackendError
from trainquake.history import events as ev
from trainquake.history.folders import file_name
from trainquake.host.protocol import Component, Fields, is_service
from trainquake.host.protocol.connection import in_background
from trainquake.host.protocol.messages import (
    GuardFiles,
    Hello,
    HostsJoined,
    InstallInterposer,
    InstallPlugin,
    KeepPythonPath,
    Message,
)
from trainquake.host.protocol.standing import StandingMessages
from trainquake.scenario.plan import Plan
from trainquake.words import seconds

#: The longest that a host may take to be ready, once it has been granted.
READY_WITHIN = 3 * LEASE
_log = logging.getLogger(__name__)


@dataclass
class HostsQueued(Message):
    reason: str


@dataclass
class HostsAcquired(Message):
    hosts: list[Host]
    #: Whether they come on top of those that it has.
    are_more: bool = False


@dataclass
class HostsReleased(Message):
    pass


@dataclass
class BackendFailed(Message):
    reason: str


class Cluster:
    def __init__(self, journal: Journal) -> None:
        #: Each message, with its replica or service and, if an agent sent it, which of their hosts that is.
        self.inbox: queue.SimpleQueue[tuple[Component, int, Message | Fields]] = queue.SimpleQueue()
        self.channels: dict[Component, list[Channel]] = {}
        #: A free port of each replica's first host. A service keeps its first.
        self.ports: dict[Component, int] = {}
        #: What every host is told first, if the job is a user's command.
        self.guard: GuardFiles | None = None
        self._journal = journal
        self._plan = journal.records.plan
        self._greeted: dict[Component, set[int]] = {}
        self._open: dict[Component, set[int]] = {}
        #: The hosts that have yet to greet us, each with when it was granted.
        self._awaited: dict[Channel, float] = {}
        #: All that the run's hosts are called, and their addresses.
        self._names: list[str] = []
        self._stopping = threading.Event()
        self._tasks: list[threading.Thread] = []
        #: What a replacement host has to be told again.
        self._standing: dict[Component, StandingMessages] = defaultdict(StandingMessages)

    def open(self, backend: HostSource, guard: GuardFiles | None) -> None:
        self._backend, self.guard = backend, guard
        self._gatekeeper = Gatekeeper(guarding_libraries(self._plan))
        if is_out_of_reach(self._plan):
            self._journal.note(ev.Warned, text=OPEN_BATCH_JOB)
        if any(fault.needs == "rccl" for _, fault in self._plan.kinds()):
            self.send_to_replicas(InstallInterposer(interposer().hex()))
        job = self._plan.job
        if job.command and (library := python_path_keeper()):
            # A batch job takes its variables to other machines, so its backend sees to that.
            here = self._plan.services * (self._plan.profile.backend == "local")
            for component in here if job.is_launcher else range(job.replicas):
                self.send(component, KeepPythonPath(library.hex()))
        for plugin in _plugins_for_hosts(self._plan):
            for component in self._plan.components:
                self.send(component, plugin)
        for component in self.first_components:
            self.connect(component)

    @property
    def first_components(self) -> Sequence[Component]:
        """Those whose hosts the job needs to start. A launcher's replicas get theirs as they appear."""
        return self._plan.services if self._plan.job.is_launcher else self._plan.components

    @property
    def launching(self) -> RunsLaunchers:
        assert isinstance(self._backend, RunsLaunchers)
        return self._backend

    def connect(self, component: Component, since: float | None = None) -> None:
        """Ask for its hosts. `HostsAcquired` follows, or else `BackendFailed`."""
        self._ask(component, since, lambda waiting: HostsAcquired(self._backend.acquire(component, waiting)))

    def extend(self, component: Component, get: Callable[[Waiting], list[Host]]) -> None:
        self._ask(component, None, lambda waiting: HostsAcquired(get(waiting), are_more=True))

    def _ask(self, component: Component, since: float | None, get: Callable[[Waiting], Message]) -> None:
        def tell(reason: str) -> None:
            self.inbox.put((component, 0, HostsQueued(reason)))

        self._journal.note(
            ev.HostWanted, t=self._journal.now() if since is None else since, component=component
        )
        waiting = Waiting(self._plan.profile.backend_config.wait, self._stopping, tell)
        self._in_background(component, lambda: get(waiting))

    def granted(self, component: Component, hosts: list[Host], are_more: bool) -> None:
        def start(node: int, host: Host) -> Channel:
            # The local backend has no such key, and has asked its kernel already.
            network_faults = has_network_faults(self._plan) and getattr(
                self._plan.profile.backend_config, "network_faults", False
            )
            log = f"agent.{file_name(host.name)}.log" if _log.isEnabledFor(logging.DEBUG) else ""
            return self._gatekeeper.open(
                lambda deliver: Channel(host, deliver, network_faults, log),
                lambda message: self.inbox.put((component, node, message)),
            )

        if not self._stopping.is_set():
            self._journal.note(ev.HostGranted, component=component)
            if not are_more or component not in self.channels:
                self.channels[component], self._greeted[component], self._open[component] = [], set(), set()
            for node, host in enumerate(hosts, len(self.channels[component])):
                self.channels[component].append(start(node, host))
                self._open[component].add(node)
                self._awaited[self.channels[component][node]] = time.monotonic()

    def check_awaited(self) -> None:
        """Raise BackendError for a host whose agent is stuck in its start, as on a hung driver or mount."""
        for channel, since in self._awaited.items():
            if not channel.is_removed and time.monotonic() - since > READY_WITHIN:
                why = "its agent answers, but is stuck" if channel.attached else "no channel to it is open"
                raise BackendError(f"{channel.host.name} was not ready within {seconds(READY_WITHIN)}: {why}")

    def greeted(self, component: Component, node: int, hello: Hello) -> None:
        channel = self.channels[component][node]
        self._awaited.pop(channel, None)
        host = channel.host
        host.address, host.interface, host.hello = hello.address, hello.interface, hello
        self._journal.note(
            ev.HostReady,
            name=host.name,
            component=component,
            isolated=host.isolated,
            clock_offset=channel.offset,
            address=hello.address,
            machine=hello.machine,
            versions=hello.versions,
            gpus=hello.gpus,
            rdma=hello.rdma,
            rdma_watched=watches_rdma(self._plan, hello),
        )
        if node == 0 and not (is_service(component) and component in self.ports):
            self.ports[component] = hello.port
        self._introduce(channel, hello)
        self._greeted[component].add(node)
        if self.guard is not None:
            channel.send(dataclasses.replace(self.guard, began=self.guard.began + channel.offset))
        for message in self._standing[component]:
            channel.send(message)

    def _introduce(self, newcomer: Channel, hello: Hello) -> None:
        """Hosts have to know each other, so as to send each other nothing through a proxy."""
        new = sorted({hello.address, hello.machine, newcomer.host.alias} - {"", *self._names})
        self._names += new
        for component in self._greeted if new else ():
            self.send(component, HostsJoined(new))
        newcomer.send(HostsJoined(list(self._names)))

    def has_host(self, component: Component) -> bool:
        return component in self._greeted and len(self._greeted[component]) == len(self.channels[component])

    def hosts(self, component: Component) -> list[Host]:
        return [channel.host for channel in self.channels[component]]

    @property
    def all_are_heard(self) -> bool:
        """Hosts that are yet to greet us have no news, and nor have those that are gone."""
        return all(
            channel.is_heard or not (channel.is_removed or self.has_host(component))
            for component, nodes in self._open.items()
            for channel in (self.channels[component][node] for node in nodes)
        )

    def lose(self, component: Component) -> str:
        del self._greeted[component]
        for channel in self.channels[component]:
            channel.is_removed = True
        how = self._backend.lose(self.hosts(component))
        for channel in self.channels[component]:
            channel.close()
        return how

    def closed(self, component: Component, node: int) -> bool:
        """Whether that was the last of the replica's channels."""
        self._open[component].discard(node)
        self._awaited.pop(self.channels[component][node], None)
        return not self._open[component]

    def release(self, component: Component) -> None:
        """Give back lost hosts. `HostsReleased` follows."""
        hosts = self.hosts(component)

        def release() -> Message:
            self._backend.release(hosts)
            return HostsReleased()

        self._in_background(component, release)

    def send(self, component: Component, message: Message, node: int | None = None) -> None:
        self._standing[component].note(message)
        for each in self._greeted.get(component, ()):
            if node in (None, each):
                self.channels[component][each].send(message)

    def send_to_replicas(self, message: Message) -> None:
        for component in range(self._plan.job.replicas):
            self.send(component, message)

    def close(self) -> None:
        self._stopping.set()
        for channel in self._every():
            channel.close()
        deadline = time.monotonic() + 30
        for channel in self._every():
            channel.wait(max(0.0, deadline - time.monotonic()))
        # Whatever they are still making has to exist before it can be swept away.
        for task in self._tasks:
            task.join(150)

    def _every(self) -> Iterator[Channel]:
        return (channel for channels in self.channels.values() for channel in channels)

    def _in_background(self, component: Component, work: Callable[[], Message]) -> None:
        def run() -> None:
            try:
                self.inbox.put((component, 0, work()))
            except Exception as error:
                reason = str(error) if isinstance(error, BackendError) else repr(error)
                self.inbox.put((component, 0, BackendFailed(reason)))

        self._tasks = [*filter(threading.Thread.is_alive, self._tasks), in_background(run)]


def _plugins_for_hosts(plan: Plan) -> Iterator[InstallPlugin]:
    """Each file that declares a fault of the plan. Checks run on the controller alone."""
    used = {fault.kind for _, fault in plan.kinds()}
    faults = [each for each in plan.plugins.faults if each.name in used]
    for path in dict.fromkeys(each.file for each in faults):
        kinds: dict[str, str] = {each.name: each.where for each in faults if each.file == path}
        yield InstallPlugin(Path(path).name, Path(path).read_bytes().hex(), kinds)
