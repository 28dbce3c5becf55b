"""The run's hosts: getting them, the channel to each one's agent, and giving them back."""

from __future__ import annotations

import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

from trainquake.backends import Backend, Host, Waiting
from trainquake.backends.channel import Channel
from trainquake.backends.interposer import interposer
from trainquake.backends.remote import has_network_faults
from trainquake.errors import BackendError
from trainquake.history import events as ev
from trainquake.runner.journal import Journal
from trainquake.wire import LIGHTHOUSE, Message, in_background


class Cluster:
    def __init__(self, journal: Journal) -> None:
        #: Each message, with its replica and, if an agent sent it, which of the replica's hosts that is.
        self.inbox: queue.SimpleQueue[tuple[int, int, Message]] = queue.SimpleQueue()
        self.channels: dict[int, list[Channel]] = {}
        #: A free port of each replica's first host. The lighthouse keeps its first.
        self.ports: dict[int, int] = {}
        self._journal = journal
        self._plan = journal.records.plan
        self._greeted: dict[int, set[int]] = {}
        self._open: dict[int, set[int]] = {}
        self._stopping = threading.Event()
        self._errands: list[threading.Thread] = []
        #: What a replacement host has to be told again.
        self._standing: dict[int, dict[tuple[str, int | None], Message]] = defaultdict(dict)

    def open(self, backend: Backend) -> None:
        self._backend = backend
        if any(fault.needs == "rccl" for _, fault in self._plan.kinds()):
            self.send_to_replicas({"op": "preload", "library": interposer().hex()})
        for replica in range(LIGHTHOUSE, self._plan.job.replicas):
            self.connect(replica)

    def connect(self, replica: int, since: float | None = None) -> None:
        """Ask for the replica's hosts. `granted` follows, or else `refused`."""

        def tell(reason: str) -> None:
            self.inbox.put((replica, 0, {"op": "pending", "reason": reason}))

        self._journal.note(ev.HostWanted, t=self._journal.now() if since is None else since, replica=replica)
        waiting = Waiting(self._plan.profile.place.wait, self._stopping, tell)
        self._errand(replica, lambda: {"op": "granted", "hosts": self._backend.acquire(replica, waiting)})

    def granted(self, replica: int, hosts: list[Host]) -> None:
        def start(node: int, host: Host) -> Channel:
            # The local backend has asked its kernel already.
            network_faults = bool(host.socket) and has_network_faults(self._plan)
            return Channel(host, lambda message: self.inbox.put((replica, node, message)), network_faults)

        if not self._stopping.is_set():
            self._journal.note(ev.HostGranted, replica=replica)
            self.channels[replica] = [start(node, host) for node, host in enumerate(hosts)]
            self._greeted[replica], self._open[replica] = set(), set(range(len(hosts)))

    def greeted(self, replica: int, node: int, hello: Message) -> None:
        channel = self.channels[replica][node]
        host = channel.host
        host.address, host.interface = hello["address"], hello["interface"]
        facts = {key: hello[key] for key in ("address", "machine", "versions", "gpus", "rdma")}
        self._journal.note(
            ev.HostReady,
            name=host.name,
            replica=replica,
            isolated=host.isolated,
            clock_offset=channel.offset,
            **facts,
        )
        if node == 0 and (replica != LIGHTHOUSE or replica not in self.ports):
            self.ports[replica] = hello["port"]
        self._greeted[replica].add(node)
        for message in self._standing[replica].values():
            channel.send(message)
        if not self._stopping.is_set():
            self._require_fit(replica, host, hello["lacks"])

    def has_host(self, replica: int) -> bool:
        return replica in self._greeted and len(self._greeted[replica]) == len(self.channels[replica])

    def hosts(self, replica: int) -> list[Host]:
        return [channel.host for channel in self.channels[replica]]

    @property
    def all_are_heard(self) -> bool:
        """Hosts that are yet to greet us have no news, and nor have those that are gone."""
        return all(
            channel.is_heard or not (channel.doomed or self.has_host(replica))
            for replica, nodes in self._open.items()
            for channel in (self.channels[replica][node] for node in nodes)
        )

    def lose(self, replica: int) -> str:
        del self._greeted[replica]
        for channel in self.channels[replica]:
            channel.doomed = True
        how = self._backend.lose(self.hosts(replica))
        for channel in self.channels[replica]:
            channel.close()
        return how

    def closed(self, replica: int, node: int) -> bool:
        """Whether that was the last of the replica's channels."""
        self._open[replica].discard(node)
        return not self._open[replica]

    def release(self, replica: int) -> None:
        """Give back lost hosts. `released` follows."""
        hosts = self.hosts(replica)

        def release() -> Message:
            self._backend.release(hosts)
            return {"op": "released"}

        self._errand(replica, release)

    def send(self, replica: int, message: Message, node: int | None = None) -> None:
        if message["op"] in ("arm", "release", "preload"):
            self._standing[replica][message["op"], message.get("id")] = message
        elif message["op"] == "disarm":
            self._standing[replica].pop(("arm", message["id"]), None)
        for each in self._greeted.get(replica, ()):
            if node in (None, each):
                self.channels[replica][each].send(message)

    def send_to_replicas(self, message: Message) -> None:
        for replica in range(self._plan.job.replicas):
            self.send(replica, message)

    def close(self) -> None:
        self._stopping.set()
        for _, channel in self._every():
            channel.close()
        deadline = time.monotonic() + 30
        for _, channel in self._every():
            channel.wait(max(0.0, deadline - time.monotonic()))
        # Whatever they are still making has to exist before it can be swept away.
        for errand in self._errands:
            errand.join(150)

    def _every(self) -> Iterator[tuple[int, Channel]]:
        return ((replica, channel) for replica, channels in self.channels.items() for channel in channels)

    def _errand(self, replica: int, work: Callable[[], Message]) -> None:
        def run() -> None:
            try:
                self.inbox.put((replica, 0, work()))
            except Exception as error:
                reason = str(error) if isinstance(error, BackendError) else repr(error)
                self.inbox.put((replica, 0, {"op": "refused", "reason": reason}))

        self._errands = [*filter(threading.Thread.is_alive, self._errands), in_background(run)]

    def _require_fit(self, replica: int, host: Host, lacks: dict[str, str]) -> None:
        for _, fault in self._plan.kinds():
            if fault.needs in lacks:
                raise BackendError(f"{host.name} cannot apply {fault.kind}: {lacks[fault.needs]}")
            if fault.needs not in ("filter", "queue") or replica == LIGHTHOUSE:
                continue
            for other, channel in self._every():
                if (
                    other not in (replica, LIGHTHOUSE)
                    and not channel.doomed
                    and channel.host.address == host.address
                ):
                    raise BackendError(
                        f"{host.name} and {channel.host.name} share an address,"
                        f" so {fault.kind} cannot tell them"
                        " apart; give each replica a machine of its own, as SLURM's --exclusive does"
                    )
