"""Hosts on a list of machines, reached with the user's own ssh."""

from __future__ import annotations

import functools
import os
import re
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from trainquake.backends import Host, Waiting, boot
from trainquake.backends.ledger import Ledger
from trainquake.backends.placement import Placement, pool_of, validate_capacity
from trainquake.backends.remote import Names, await_listening, dismiss, full_name, validate_remote
from trainquake.backends.ssh_commands import ssh_command
from trainquake.backends.streams import ProcessStream, Stream
from trainquake.errors import BackendError, BadInput, Unsupported
from trainquake.host.protocol import INTERPOSED_KINDS, PACKET_NEEDS, Component
from trainquake.scenario.backend_configs import SshConfig
from trainquake.scenario.models import Profile
from trainquake.scenario.plan import Plan
from trainquake.words import counted

#: A busy sshd hangs up before it greets. To repeat a login that got further might lock an account.
_BUSY = re.compile(r"exchange_identification")
_BUSY_WAIT = 30.0
_SECOND_FACTOR = (
    " If it asks for a password or a second factor, log in first with a ControlMaster and a ControlPath"
)
_IN_PYTHONS_PLACE = "check ssh.python, your shell's start-up files, and whether sshd forces a command"


class SshBackend:
    def __init__(self, plan: Plan, ledger: Ledger) -> None:
        self._plan = plan
        self._config = plan.profile.ssh
        self._ledger = ledger
        self._names = Names()
        self._placement = Placement(plan, _machines(self._config), pool_of(plan, here=False))
        # With ten logins under way, sshd drops further ones at random.
        self._logins = {each: threading.Semaphore(3) for each in _machines(self._config)}
        ledger.open()

    @staticmethod
    def validate(plan: Plan) -> None:
        machines, hosts = len(_machines(plan.profile.ssh)), plan.job.replicas * plan.hosts_per_replica
        validate_remote(plan, isolated=False, services_keep_their_addresses=True)
        validate_capacity(plan, machines, pool_of(plan, here=False))
        for entry, fault in plan.kinds():
            # The interposer can, if all are on one.
            is_interposed = machines == 1 and fault.kind in INTERPOSED_KINDS
            if fault.needs in PACKET_NEEDS and machines < hosts and not is_interposed:
                few = f"ssh.machines has {machines} for {counted(hosts, 'host')}"
                raise Unsupported(
                    f"{fault.kind} cannot tell replicas on one machine apart, and {few}", f"faults[{entry}]"
                )

    @staticmethod
    def preflight(plan: Plan) -> None:
        config = plan.profile.ssh

        def problem(machine: str) -> str:
            try:
                Waiting.for_an_answer(_BUSY_WAIT).outlast(_BUSY, lambda: _try_out(config, machine))
            except BackendError as error:
                return str(error)
            return ""

        with ThreadPoolExecutor(16) as pool:
            problems = list(filter(None, pool.map(problem, _machines(config))))
        if problems:
            more = f" (and {len(problems) - 1} more)" * (len(problems) > 1)
            raise BadInput(problems[0] + more, "ssh.machines")

    @staticmethod
    def sweep(profile: Profile, run: str, entries: list[list[str]]) -> int:
        def sweep_one(entry: list[str]) -> bool:
            return _dismiss(functools.partial(_dial, profile.ssh, entry[0]), entry[1])

        gone = {socket for machine, socket in entries if not machine}
        with ThreadPoolExecutor(8) as pool:
            return sum(pool.map(sweep_one, [entry for entry in entries if entry[1] not in gone]))

    def acquire(self, component: Component, waiting: Waiting) -> list[Host]:
        name, hosts = self._names.next(component), []
        for slot in self._placement.take(component, waiting):
            socket = full_name(self._ledger.run, name)
            dial = functools.partial(_dial, self._config, slot.machine)
            self._ledger.enter(slot.machine, socket)
            waiting.outlast(_BUSY, functools.partial(self._start, slot.machine, socket, waiting))
            env = slot.env(self._plan.profile.device)
            hosts.append(
                Host(
                    f"{name}@{slot.machine}",
                    dial,
                    False,
                    socket,
                    interface=self._config.interface or "",
                    env=env,
                )
            )
        return hosts

    def lose(self, hosts: list[Host]) -> str:
        # The machine is not ours to switch off.
        return f"everything of the run's was ended on {', '.join(host.name for host in hosts)}"

    def release(self, hosts: list[Host]) -> None:
        for host in hosts:
            _dismiss(host.dial, host.socket)
        self._ledger.enter("", hosts[0].socket)

    def close(self) -> None:
        self._placement.close()

    def _start(self, machine: str, socket: str, waiting: Waiting) -> None:
        with self._logins[machine]:
            await_listening(
                _dial(self._config, machine, boot.waiting_at(socket, detach=True)), waiting, machine
            )


def _machines(config: SshConfig) -> list[str]:
    if config.machines_from is not None and not config.machines:
        if not (listed := os.environ.get(config.machines_from, "").replace(",", " ").split()):
            raise BadInput(f"names {config.machines_from}, which is not set here", "ssh.machines_from")
        return SshConfig(machines=listed).machines
    if not config.machines:
        raise BadInput(
            'is missing; give a profile with machines = ["node1", "node2"] under [ssh]', "ssh.machines"
        )
    return config.machines


def _dial(config: SshConfig, machine: str, arguments: list[str]) -> ProcessStream:
    return ProcessStream(ssh_command(config, machine, arguments))


def _dismiss(dial: Callable[[list[str]], Stream], socket: str) -> bool:
    def attempt() -> bool:
        stream = dial(boot.relay_to(socket))
        assert isinstance(stream, ProcessStream)
        return dismiss(stream)

    return Waiting.for_an_answer(_BUSY_WAIT).outlast(_BUSY, attempt)


def _try_out(config: SshConfig, machine: str) -> None:
    try:
        # An agent's own start, which is told at once that there is no controller.
        argv = ssh_command(config, machine, boot.trial())
        done = subprocess.run(argv, input=b"null\n", capture_output=True, timeout=60)
    except FileNotFoundError:
        raise BadInput("there is no ssh here; install OpenSSH's client") from None
    except subprocess.TimeoutExpired:
        raise BackendError(f"{machine} did not answer in a minute") from None
    lines = done.stderr.decode(errors="replace").strip().splitlines() or [f"status {done.returncode}"]
    said = next(filter(_BUSY.search, lines), lines[-1])
    if done.returncode == 255:
        asks = "keyboard-interactive" in said or "password" in said
        raise BackendError(f"cannot log in to {machine}: {said}{_SECOND_FACTOR if asks else ''}")
    if done.returncode:
        raise BackendError(f"cannot run Python on {machine} ({said}); set ssh.python")
    if boot.TRIED not in done.stdout:
        raise BackendError(f"{machine} ran something other than Python; {_IN_PYTHONS_PLACE}")
