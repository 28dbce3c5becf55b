"""Hosts on this machine: network namespaces where it allows them, or else plain processes on loopback."""

from __future__ import annotations

import dataclasses
import importlib.util
import ipaddress
import os
import shutil
import sys
from pathlib import Path

from trainquake.backends import Host, Waiting, abilities, fabric, warm
from trainquake.backends.interposer import network_interposer, why_not_built
from trainquake.backends.ledger import Ledger
from trainquake.backends.placement import THIS_MACHINE, Placement, pool_of, validate_capacity
from trainquake.backends.ports import guarding_libraries
from trainquake.backends.remote import Names
from trainquake.backends.streams import ProcessStream
from trainquake.errors import BadInput, Unsupported
from trainquake.host.network import LIBRARY
from trainquake.host.protocol import Component
from trainquake.host.system import machine
from trainquake.scenario.faults.network import NetworkFault
from trainquake.scenario.models import Profile
from trainquake.scenario.plan import Plan
from trainquake.scenario.workloads import workload_named
from trainquake.words import suggestion

MAX_RANKS = 256
#: Reserved for benchmarks by RFC 2544, so it hides no real machine's address.
_SUBNET = ipaddress.IPv4Network("198.18.0.0/16")


class LocalBackend:
    def __init__(self, plan: Plan, ledger: Ledger) -> None:
        self._plan = plan
        self._names = Names()
        self._placement = Placement(plan, [THIS_MACHINE], pool_of(plan, here=True))
        self._warm = warm_parent(plan)
        self._network = None if plan.profile.local.namespaces == "off" else fabric.open_network()

    @staticmethod
    def validate(plan: Plan) -> None:
        """Refuse, before anything starts, what cannot run here."""
        job = plan.job
        if (ranks := job.replicas * plan.most_ranks) > MAX_RANKS:
            raise BadInput(
                f"makes {ranks:,} ranks, and one machine takes at most {MAX_RANKS}", "job.replicas"
            )
        needs = ["monarch"] * (job.restart_policy.uses_monarch) + ["torchtitan"] * (job.workload == "titan")
        for package in needs:
            if importlib.util.find_spec(package) is None:
                extra, key = ("monarch", "orchestrator") if package == "monarch" else ("titan", "workload")
                raise BadInput(
                    f'needs {package}; in trainquake\'s checkout, run: pip install ".[{extra}]"', f"job.{key}"
                )
        if job.command and os.path.basename(job.command[0]) == "sbatch":
            raise BadInput('runs sbatch, so give a profile with backend = "slurm"', "job.command")
        if job.command is not None:
            _find_programs(job.command, plan.variables.get("PATH"), plan.folder)
        if not job.is_launcher:
            validate_capacity(plan, 1, pool_of(plan, here=True))
        if plan.profile.local.namespaces == "on" and (reason := abilities.no_namespaces(plan.profile)):
            raise Unsupported(f'is "on", but {reason}', "local.namespaces")
        for entry, fault in plan.kinds():
            if reason := abilities.obstacle(fault, plan.profile):
                raise Unsupported(f"{fault.kind} {reason}", f"faults[{entry}]")

    @staticmethod
    def preflight(plan: Plan) -> None:
        pass

    @staticmethod
    def sweep(profile: Profile, run: str, entries: list[list[str]]) -> int:
        # Its namespaces have no names, and go with the controller's helper.
        return 0

    def acquire(self, component: Component, waiting: Waiting) -> list[Host]:
        (slot,) = self._placement.take(component, waiting)
        # A launcher hands out the GPUs itself.
        env = {} if self._plan.job.is_launcher else slot.env(self._plan.profile.device)
        address, interface, prefix = "127.0.0.1", "lo", []
        if self._network is not None:
            # A replacement gets the lost host's address, so a new service is found where the old one was.
            address, interface = str(_SUBNET[self._plan.components.index(component) + 1]), fabric.INTERFACE
            prefix = self._network.add_host(address, _SUBNET.prefixlen)

        def dial(arguments: list[str]) -> ProcessStream:
            return ProcessStream([*prefix, sys.executable, *arguments])

        name, isolated = self._names.next(component), self._network is not None
        return [Host(name, dial, isolated, address=address, interface=interface, env=env, warm=self._warm)]

    def launch(self, argv: list[str], env: dict[str, str], folder: Path) -> tuple[list[str], dict[str, str]]:
        return argv, env

    def launchers_machines(self, waiting: Waiting) -> list[Host]:
        return []

    def beside(self, host: Host, component: Component, waiting: Waiting) -> Host:
        return dataclasses.replace(host, name=self._names.next(component), hello=None)

    def lose(self, hosts: list[Host]) -> str:
        (host,) = hosts
        if self._network is None:
            return f"{host.name} was shut down"
        # First, so that its peers hear nothing of its processes' end.
        self._network.unplug(host.address)
        return f"{host.name} was unplugged"

    def release(self, hosts: list[Host]) -> None:
        pass

    def close(self) -> None:
        self._placement.close()
        if self._network is not None:
            self._network.close()


def warm_parent(plan: Plan) -> str | None:
    job, profile = plan.job, plan.profile
    # A process that has touched a GPU cannot fork, and importing may touch it.
    wanted = profile.backend == "local" and profile.local.warm and profile.device == "cpu"
    # It would lack the storage interposer.
    wanted &= not plan.needs_file_operations
    if not (
        wanted and job.workload and workload_named(job.workload).forks and not job.restart_policy.uses_monarch
    ):
        return None
    kinds = [fault.kind for _, fault in plan.kinds() if isinstance(fault, NetworkFault)]
    interposes = any(machine.has_rdma() or abilities.no_kernel_mechanism(kind, profile) for kind in kinds)
    libraries = guarding_libraries(plan)
    if interposes and not why_not_built(network_interposer):
        libraries[LIBRARY] = network_interposer()
    return warm.parent_for(workload_named(job.workload).module, plan.variables, libraries)


def _find_programs(command: list[str], own_path: str | None, folder: str) -> None:
    program = command[0]
    path = own_path or os.pathsep.join((os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)))
    local = os.path.join(folder, program)
    if "{" not in program and not shutil.which(local if os.sep in program else program, path=path):
        if os.path.isfile(local) and not program.endswith(".py"):
            fix = "make it executable, and begin its path with ./"
        elif os.path.isfile(local):
            fix = f'write ["python", "{program}"], or make it executable and begin its path with ./'
        elif " " in program:
            fix = 'there is no shell, so give each word by itself: ["python", "train.py"]'
        else:
            fix = "install it, or give its path from the scenario's folder"
        raise BadInput(
            f"cannot {'run' if os.path.isfile(local) else 'find'} the program {program!r}; {fix}",
            "job.command",
        )
    launches_python = os.path.basename(program).startswith(("python", "torchrun"))
    script = next((word for word in command[1:] if word.endswith(".py") or word in ("-c", "-m")), "")
    is_plain_path = script.endswith(".py") and not script.startswith("-") and "{" not in script
    if launches_python and is_plain_path and not os.path.exists(os.path.join(folder, script)):
        scripts = sorted(name for name in os.listdir(folder) if name.endswith(".py"))[:20]
        fix = (
            suggestion(script, scripts)
            if scripts
            else "commands run in job.folder, by default the scenario's"
        )
        raise BadInput(f"cannot find {script!r} in {os.path.realpath(folder)}; {fix}", "job.command")
