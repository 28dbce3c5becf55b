"""Chooses how the run's network faults are applied: by the kernel where it may, or else by the interposer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from trainquake.backends import Host, abilities
from trainquake.backends.channel import Channel
from trainquake.backends.interposer import network_interposer, why_not_built
from trainquake.errors import BackendError
from trainquake.host.protocol import INTERPOSED_KINDS, PACKET_NEEDS, Component, is_service
from trainquake.host.protocol.messages import Hello, WatchNetwork
from trainquake.scenario.faults.network import NetworkFault
from trainquake.scenario.plan import Plan


class HostLacks(BackendError):
    """A host cannot apply that kind of fault, though the profile says that it can."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


class Refused(Exception):
    """That kind of fault cannot be applied faithfully to this job on these hosts."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(f"{kind} {reason}")
        self.kind = kind


def watches_rdma(plan: Plan, hello: Hello) -> bool:
    return hello.rdma and bool(_network_faults(plan)) and not why_not_built(network_interposer)


def _network_faults(plan: Plan) -> dict[str, str]:
    """Each kind, with what it needs."""
    return {fault.kind: fault.needs for _, fault in plan.kinds() if isinstance(fault, NetworkFault)}


class Mechanisms:
    """One choice holds for the whole run, since the interposer has to be at both ends of a connection."""

    def __init__(self, plan: Plan, channels: Mapping[Component, list[Channel]]) -> None:
        self._plan, self._channels = plan, channels
        self._kinds = _network_faults(plan)
        #: None until the first hosts have all answered.
        self._interposed: list[str] | None = None

    def choose(self) -> None:
        """Call it before the job is started."""
        wanted = [kind for kind in self._kinds if kind in INTERPOSED_KINDS and self._no_kernel(kind)]
        self._interposed = [] if not wanted or why_not_built(network_interposer) else wanted
        self.prepare([channel for channels in self._channels.values() for channel in channels])

    def prepare(self, channels: list[Channel]) -> None:
        """For hosts that have just answered."""
        if self._interposed is None:
            return
        for kind in self._kinds:
            self._require(kind, kind in self._interposed)
        for channel in channels:
            host = channel.host
            assert host.hello is not None
            if (rdma := watches_rdma(self._plan, host.hello)) or self._interposed:
                neighbours = [
                    hello.folder
                    for _, other, hello in self._hosts()
                    if other.address == host.address and not other.isolated
                ]
                library = network_interposer().hex()
                channel.send(
                    WatchNetwork(library=library, kinds=self._interposed, rdma=rdma, neighbours=neighbours)
                )

    def _hosts(self) -> Iterator[tuple[Component, Host, Hello]]:
        for component, channels in self._channels.items():
            for channel in channels:
                if channel.host.hello and not channel.is_removed:
                    yield component, channel.host, channel.host.hello

    def _require(self, kind: str, is_interposed: bool) -> None:
        need = self._kinds[kind]
        if need == "rdma":
            for component, host, hello in self._hosts():
                if not (hello.rdma or is_service(component)):
                    raise Refused(kind, f"needs an RDMA device, and {host.name} has none")
        elif need and is_interposed:
            # A host on another machine would see only their address.
            if (shared := self._shared_address()) and len({host.address for _, host, _ in self._hosts()}) > 1:
                raise HostLacks(kind, f"{kind} {shared}") if self._is_claimed else Refused(kind, shared)
        elif need and (reason := self._no_kernel(kind)):
            raise HostLacks(kind, reason)

    @property
    def _is_claimed(self) -> bool:
        return bool(getattr(self._plan.profile.backend_config, "network_faults", False))

    def _no_kernel(self, kind: str) -> str:
        """Why the kernel cannot apply it on these hosts, or nothing."""
        profile, need = self._plan.profile, self._kinds[kind]
        if profile.backend == "local":
            return abilities.no_kernel_mechanism(kind, profile)
        if not self._is_claimed:
            return "the profile has no network_faults"
        for _, host, hello in self._hosts():
            # A reset takes the same right as a link does.
            if reason := hello.lacks.get(need or "link"):
                return f"{host.name} cannot apply {kind}: {reason}"
            if need not in PACKET_NEEDS and not host.isolated:
                return f"{host.name} has no network of its own"
        shared = self._shared_address()
        return shared and f"{kind} {shared}"

    def _shared_address(self) -> str:
        replicas: dict[str, dict[Component, str]] = defaultdict(dict)
        for component, host, _ in self._hosts():
            if not is_service(component):
                replicas[host.address][component] = host.name
        for first, second, *_ in (names.values() for names in replicas.values() if len(names) > 1):
            return (
                f"cannot tell {first} and {second} apart, since they share an address;"
                " give each replica a machine of its own, as SLURM's --exclusive does"
            )
        return ""
