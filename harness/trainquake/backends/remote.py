"""What the backends with hosts of their own have in common."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import Counter

from trainquake.backends import Waiting, abilities, boot
from trainquake.backends.streams import ProcessStream
from trainquake.errors import BackendError, BadInput, Unsupported
from trainquake.host.protocol import NETWORK_NEEDS, Component
from trainquake.host.protocol.connection import in_background
from trainquake.scenario.backend_configs import RemoteConfig
from trainquake.scenario.faults import Fault
from trainquake.scenario.faults.network import NetworkFault
from trainquake.scenario.plan import Plan

RUN_LABEL = "trainquake.run"
HOST_LABEL = "trainquake.host"


class Names:
    """`host-2`, then `host-2.1` for its replacement."""

    def __init__(self) -> None:
        self._given: Counter[Component] = Counter()

    def next(self, component: Component) -> str:
        self._given[component] += 1
        name = component if isinstance(component, str) else f"host-{component}"
        return name + (f".{self._given[component] - 1}" if self._given[component] > 1 else "")


def full_name(run: str, host: str) -> str:
    """Fit for a container, a pod and DNS."""
    return f"{run}-{host.replace('.', '-')}"


def deadline_of(plan: Plan) -> float:
    """By when any host of the run is of no more use, even if nobody is left to release it."""
    queues = 1 + plan.loses_hosts
    return plan.timeout("run") + queues * plan.profile.backend_config.wait + 300


def has_network_faults(plan: Plan) -> bool:
    """Whether it has any that the kernel might apply."""
    return any(isinstance(fault, NetworkFault) and fault.needs != "rdma" for _, fault in plan.kinds())


def validate_remote(plan: Plan, isolated: bool, services_keep_their_addresses: bool) -> None:
    table, config = plan.profile.backend, plan.profile.backend_config
    assert isinstance(config, RemoteConfig)
    if plan.job.is_launcher:
        raise Unsupported(
            f'"own" runs on the local and slurm backends, and not on {table}', "job.orchestrator"
        )
    ranks, hosts = plan.job.ranks_per_replica, plan.hosts_per_replica
    if plan.job.command is None and ranks and ranks % hosts:
        raise BadInput(
            f"is {ranks}, which does not divide among {table}.nodes_per_replica = {hosts}",
            "job.ranks_per_replica",
        )
    on_its_own = plan.job.command is None and table in ("ssh", "kubernetes")
    if plan.job.restart_policy.restarts_whole_job and on_its_own and plan.job.checkpoint_folder is None:
        raise BadInput("is missing; name a folder that all hosts share", "job.checkpoint_folder")
    for name in config.pass_env:
        if name not in os.environ:
            raise BadInput(f"names {name}, which is not set here", f"{table}.pass_env")
    for entry, fault in plan.kinds():
        if reason := _obstacle(plan, config, fault, isolated, services_keep_their_addresses):
            raise Unsupported(f"{fault.kind} {reason}", f"faults[{entry}]")


def _obstacle(plan: Plan, config: RemoteConfig, fault: Fault, isolated: bool, keeps_address: bool) -> str:
    table = plan.profile.backend
    from_outside = fault.kind == "connection-reset" and bool(fault.aim.service)
    if (fault.needs == "link" or from_outside) and not isolated:
        needs = f"needs a network of its own for each host, and {table} hosts share their machine's"
        return abilities.unless_interposed(fault.kind, f"of the {fault.target} " * from_outside + needs)
    if (fault.needs in NETWORK_NEEDS or from_outside) and not config.network_faults:
        needs = f"needs CAP_NET_ADMIN on the hosts; where they may have it, set {table}.network_faults = true"
        return abilities.unless_interposed(fault.kind, needs)
    if fault.kind == "host-loss" and fault.aim.service and not keeps_address:
        return f"of the {fault.target} cannot run on {table}: its replacement would have another address"
    if fault.needs == "gpu" and plan.profile.device == "cpu":
        return 'needs a GPU: give a profile with device = "rocm" or "cuda"'
    return abilities.lacks_on_any_backend(fault.needs, plan.profile)


def await_listening(stream: ProcessStream, waiting: Waiting, where: str) -> None:
    """Until the agent that this stream starts can take a relay. An image may have to be unpacked first."""
    heard, settled = bytearray(), threading.Event()

    def listen() -> None:
        # To its end, so that the process is reaped.
        while data := stream.read():
            heard.extend(data[: max(0, 100_000 - len(heard))])
            if boot.LISTENING in heard:
                settled.set()
        settled.set()

    in_background(listen)
    try:
        while not settled.wait(0.5):
            waiting.pause(f"its agent is starting on {where}")
    except BackendError:
        stream.close()
        raise
    if boot.LISTENING not in heard:
        raise BackendError(f"no agent could be started on {where}: {'; '.join(list(stream.errors)[-3:])}")


def dismiss(stream: ProcessStream) -> bool:
    """Tell the agent behind a relay that its controller is gone. False if there was none."""
    timer = threading.Timer(30, stream.close)
    timer.start()
    with contextlib.suppress(OSError):
        stream.write(b"null\n")
    while stream.read():
        pass
    timer.cancel()
    if stream.process.returncode and not any(boot.NO_AGENT in line for line in stream.errors):
        raise BackendError("; ".join(list(stream.errors)[-2:]) or "a machine did not answer")
    return not stream.process.returncode
