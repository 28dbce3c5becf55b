"""Hosts on this machine: network namespaces where it allows them, or else plain processes on loopback."""

from __future__ import annotations

import ipaddress
import os
import shutil
import sys
from collections import Counter

from trainquake.backends import Host, abilities, fabric, warm
from trainquake.errors import BadInput, Unsupported
from trainquake.scenario.plan import Plan
from trainquake.wire import LIGHTHOUSE
from trainquake.words import suggestion
from trainquake.workloads import workload_named

MAX_RANKS = 256
#: Reserved for benchmarks by RFC 2544, so it hides no real machine's address.
_SUBNET = ipaddress.IPv4Network("198.18.0.0/16")


class LocalBackend:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._acquired: Counter[int] = Counter()
        job, profile = plan.job, plan.profile
        self._warm = None
        # A process that has touched a GPU cannot fork, and importing may touch it.
        if job.workload and profile.local.warm and profile.device == "cpu":
            self._warm = warm.parent_for(workload_named(job.workload).module, job.env)
        self._network = None if profile.local.namespaces == "off" else fabric.open_network()

    @staticmethod
    def vet(plan: Plan) -> None:
        """Refuse, before anything starts, what cannot run here."""
        job = plan.job
        if (ranks := job.replicas * (job.ranks_per_replica or 1)) > MAX_RANKS:
            raise BadInput(
                f"makes {ranks:,} ranks, and one machine takes at most {MAX_RANKS}", "job.replicas"
            )
        if job.command is not None:
            _find_programs(job.command, job.env.get("PATH"), plan.folder)
        if plan.profile.local.namespaces == "on" and (reason := abilities.no_namespaces(plan.profile)):
            raise Unsupported(f'is "on", but {reason}', "local.namespaces")
        for entry, fault in plan.kinds():
            if reason := abilities.obstacle(fault, plan.profile):
                raise Unsupported(f"{fault.kind} {reason}", f"faults[{entry}]")

    def acquire(self, replica: int) -> Host:
        name = "lighthouse" if replica == LIGHTHOUSE else f"host-{replica}"
        self._acquired[replica] += 1
        name += f".{self._acquired[replica] - 1}" if self._acquired[replica] > 1 else ""
        address, interface, prefix = "127.0.0.1", "lo", []
        if self._network is not None:
            # A replacement gets the lost host's address, so faults in force on other hosts apply to it too.
            address, interface = str(_SUBNET[replica + 2]), fabric.INTERFACE
            prefix = self._network.add_host(address, _SUBNET.prefixlen)
        env = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), interface)
        if self._network is not None:
            # No proxy can be reached from here, and torchft would send its heals through one.
            env |= dict.fromkeys(("no_proxy", "NO_PROXY"), "*")
        if self._plan.profile.device != "cpu" and replica != LIGHTHOUSE:
            env["CUDA_VISIBLE_DEVICES"] = self._gpus(replica)
            if self._plan.profile.device == "rocm":
                env["HIP_VISIBLE_DEVICES"] = env["CUDA_VISIBLE_DEVICES"]
        return Host(
            name, address, [*prefix, sys.executable], self._network is not None, interface, env, self._warm
        )

    def lose(self, host: Host) -> str:
        if self._network is None:
            return f"{host.name} was shut down"
        # First, so that its peers hear nothing of its processes' end.
        self._network.unplug(host.address)
        return f"{host.name} was unplugged"

    def _gpus(self, replica: int) -> str:
        ranks = self._plan.job.ranks_per_replica or 1
        visible = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else [str(index) for index in range(MAX_RANKS)]
        return ",".join(gpus[replica * ranks : (replica + 1) * ranks])

    def close(self) -> None:
        if self._network is not None:
            self._network.close()


def _find_programs(command: list[str], own_path: str | None, folder: str) -> None:
    program = command[0]
    path = own_path or os.pathsep.join((os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)))
    local = os.path.join(folder, program)
    if "{" not in program and not shutil.which(local if os.sep in program else program, path=path):
        if os.path.isfile(local):
            fix = f'write ["python", "{program}"], or make it executable and begin its path with ./'
        elif " " in program:
            fix = 'there is no shell, so give each word by itself: ["python", "train.py"]'
        else:
            fix = "install it, or give its path from the scenario's folder"
        raise BadInput(f"cannot find the program {program!r}; {fix}", "job.command")
    launches_python = os.path.basename(program).startswith(("python", "torchrun"))
    script = next((word for word in command[1:] if word.endswith(".py") or word in ("-c", "-m")), "")
    is_plain_path = script.endswith(".py") and not script.startswith("-") and "{" not in script
    if launches_python and is_plain_path and not os.path.exists(os.path.join(folder, script)):
        scripts = sorted(name for name in os.listdir(folder) if name.endswith(".py"))[:20]
        fix = suggestion(script, scripts) if scripts else "commands run in the scenario's folder"
        raise BadInput(f"cannot find {script!r} in {folder}; {fix}", "job.command")
