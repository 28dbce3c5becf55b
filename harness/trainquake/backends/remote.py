"""What the backends with hosts of their own have in common."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import Counter

from trainquake.backends import Waiting, abilities, boot
from trainquake.backends.streams import ProcessStream
from trainquake.errors import BackendError, BadInput, Unsupported
from trainquake.scenario.faults import Fault
from trainquake.scenario.faults.network import ConnectionReset, NetworkFault
from trainquake.scenario.places import Remote
from trainquake.scenario.plan import Plan
from trainquake.wire import LIGHTHOUSE, in_background

RUN_LABEL = "trainquake.run"
HOST_LABEL = "trainquake.host"


class Names:
    """`host-2`, then `host-2.1` for its replacement."""

    def __init__(self) -> None:
        self._given: Counter[int] = Counter()

    def next(self, replica: int) -> str:
        self._given[replica] += 1
        name = "lighthouse" if replica == LIGHTHOUSE else f"host-{replica}"
        return name + (f".{self._given[replica] - 1}" if self._given[replica] > 1 else "")


def full_name(run: str, host: str) -> str:
    """Fit for a container, a pod and DNS."""
    return f"{run}-{host.replace('.', '-')}"


def deadline_of(plan: Plan) -> float:
    """By when any host of the run is of no more use, even if nobody is left to release it."""
    queues = 1 + plan.loses_hosts
    return plan.timeout("run") + queues * plan.profile.place.wait + 300


def has_network_faults(plan: Plan) -> bool:
    return any(isinstance(fault, NetworkFault) for _, fault in plan.kinds())


def vet_remote(plan: Plan, isolated: bool, lighthouse_keeps_its_address: bool) -> None:
    table, place = plan.profile.backend, plan.profile.place
    assert isinstance(place, Remote)
    ranks, hosts = plan.job.ranks_per_replica, plan.hosts_per_replica
    if plan.job.command is None and ranks and ranks % hosts:
        raise BadInput(
            f"is {ranks}, which does not divide among {table}.nodes_per_replica = {hosts}",
            "job.ranks_per_replica",
        )
    on_its_own = plan.job.command is None and table in ("ssh", "kubernetes")
    if plan.job.orchestrator == "checkpoint-restart" and on_its_own and plan.job.checkpoint_folder is None:
        raise BadInput("is missing; name a folder that all hosts share", "job.checkpoint_folder")
    for name in place.pass_env:
        if name not in os.environ:
            raise BadInput(f"names {name}, which is not set here", f"{table}.pass_env")
    for entry, fault in plan.kinds():
        if reason := _obstacle(plan, place, fault, isolated, lighthouse_keeps_its_address):
            raise Unsupported(f"{fault.kind} {reason}", f"faults[{entry}]")


def _obstacle(plan: Plan, place: Remote, fault: Fault, isolated: bool, keeps_address: bool) -> str:
    table = plan.profile.backend
    from_outside = isinstance(fault, ConnectionReset) and fault.target == "lighthouse"
    if (fault.needs == "link" or from_outside) and not isolated:
        return (
            f"{'of the lighthouse ' * from_outside}needs a network of its own for each host,"
            f" and {table} hosts share their machine's"
        )
    if (fault.needs in ("filter", "queue", "link") or from_outside) and not place.network_faults:
        return f"needs CAP_NET_ADMIN on the hosts; where they may have it, set {table}.network_faults = true"
    if fault.kind == "host-loss" and fault.target == "lighthouse" and not keeps_address:
        return f"of the lighthouse cannot run on {table}: its replacement would have another address"
    if fault.needs == "gpu" and plan.profile.device == "cpu":
        return 'needs a GPU: give a profile with device = "rocm" or "cuda"'
    return abilities.lacks("rccl", plan.profile) if fault.needs == "rccl" else ""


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
        raise BackendError("; ".join(list(stream.errors)[-1:]) or "a machine did not answer")
    return not stream.process.returncode
