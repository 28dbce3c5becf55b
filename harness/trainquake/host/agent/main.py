"""The agent: does what the controller says over its standard streams, for as long as the lease holds."""

from __future__ import annotations

import base64
import contextlib
import ctypes
import logging
import os
import queue
import shutil
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING

from trainquake.host.agent import owner
from trainquake.host.agent.faults import HostFaults
from trainquake.host.agent.network import HostNetwork, UnusableHost
from trainquake.host.agent.probes import Probes
from trainquake.host.agent.reception import Reception
from trainquake.host.agent.registrar import Registrar
from trainquake.host.agent.spawning import Child, JobProcess
from trainquake.host.agent.stacks import report_stacks
from trainquake.host.agent.uplink import Uplink, UplinkLog
from trainquake.host.guard.server import GuardServer
from trainquake.host.network import LIBRARY
from trainquake.host.network.ports import PortGuard
from trainquake.host.protocol import PATH_LIBRARY, PORT_VARIABLES, Fields, variable_marks
from trainquake.host.protocol.connection import in_background, typed
from trainquake.host.protocol.messages import (
    Admit,
    AgentSettings,
    AwaitLauncher,
    BucketReply,
    DiscardNewFiles,
    Dump,
    Expel,
    FolderListed,
    GuardFiles,
    GuardPorts,
    Hello,
    HostsJoined,
    HostUnusable,
    Identity,
    Inject,
    InstallInterposer,
    InstallPlugin,
    KeepPythonPath,
    ListFolder,
    Message,
    NextPort,
    Redirect,
    RuleStatus,
    Signalled,
    SocketRule,
    Spawn,
    StopAttempt,
    TakeStacks,
    ToManager,
    ToProbes,
    WatchNetwork,
    WatchStorage,
)
from trainquake.host.storage.watcher import StorageWatcher
from trainquake.host.system import PACKAGE_ROOT, addresses, linux, machine, proxies, scratch

if TYPE_CHECKING:
    from trainquake.host.storage.bucket_gateway import BucketGateway

_log = logging.getLogger(__name__)


class Agent:
    def __init__(self, uplink: Uplink, settings: AgentSettings) -> None:
        self.uplink = uplink
        self.ledger = scratch.hold(PACKAGE_ROOT)
        self.probes = Probes(os.path.join(PACKAGE_ROOT, "probes"), uplink)
        self.network = network = HostNetwork(settings.address, settings.interface, settings.isolated)
        self.faults = HostFaults(uplink, self.probes, network)
        self.children: list[JobProcess] = []
        self.registrar = Registrar(os.path.join(PACKAGE_ROOT, "registrar"), uplink, self.children.append)
        self.reception = Reception(uplink)
        self.guard: GuardServer | None = None
        self.gateway: BucketGateway | None = None
        self.port_guard = PortGuard(PACKAGE_ROOT, network.address, network.isolated, self.job, uplink.send)
        self.port = machine.free_port()
        self.prefixes = {"PYTHONPATH": PACKAGE_ROOT, "PATH": os.path.dirname(sys.executable)}
        # The agent itself ignores PYTHONPATH, and what it starts does not.
        search_path = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), *sys.path]
        hello = Hello(
            machine=socket.gethostname(),
            address=network.address,
            interface=network.interface,
            port=self.port,
            versions=machine.versions(search_path),
            gpus=machine.gpus(),
            rdma=machine.has_rdma(),
            lacks=network.prepare() if settings.network_faults else {},
            aliases=addresses.everything(),
            folder=PACKAGE_ROOT,
        )
        _log.info("started as pid %d in %s: %s", os.getpid(), PACKAGE_ROOT, hello)
        uplink.send(hello)

    def handle(self, message: Message) -> None:
        _log.debug("received %s", message)
        match message:
            case Spawn():
                self.spawn(message)
            case StopAttempt(attempt):
                for child in self.children_of(attempt):
                    child.stop()
            case ListFolder(path):
                self.uplink.send(FolderListed(os.listdir(path) if os.access(path, os.R_OK) else None))
            case InstallInterposer(library):
                self.preload("interposer.so", library)
            case KeepPythonPath(library):
                # It was built on the controller, which may have another kind of processor.
                with contextlib.suppress(OSError):
                    self.preload(PATH_LIBRARY, library, check=ctypes.CDLL)
            case GuardFiles():
                self.guard = GuardServer(PACKAGE_ROOT, message, self.uplink.send)
            case DiscardNewFiles():
                assert self.guard is not None
                self.guard.discard = message
            case Dump(name, data):
                with open(os.path.join(PACKAGE_ROOT, os.path.basename(name)), "wb") as file:
                    file.write(base64.b64decode(data))
            case TakeStacks(number):
                for probe in self.probes.everyone():
                    in_background(report_stacks, probe, number, self.uplink)
            case WatchStorage():
                self.preload("storage.so", message.library)
                watcher = self.probes.watch_storage(message)
                if self.guard is not None:
                    watcher.on_replaced = self.guard.adopt
                if message.has_a_bucket:
                    self.open_the_gateway(watcher)
            case BucketReply():
                assert self.gateway is not None
                self.gateway.replied(message)
            case WatchNetwork():
                self.preload(LIBRARY, message.library)
                self.faults.watch_network(message)
            case GuardPorts() | Admit() | Expel():
                self.port_guard.handle(message, self.preload)
            case HostsJoined(names):
                proxies.add_hosts(PACKAGE_ROOT, names)
                # For the faults that run in this process, or start from it.
                os.environ.update(proxies.exemptions(os.environ, PACKAGE_ROOT))
            case SocketRule() | RuleStatus():
                self.faults.from_another_host(message)
            case InstallPlugin():
                self.faults.install(message)
            case Inject():
                self.faults.inject(message, self.children_of(message.attempt))
            case Redirect():
                self.faults.redirect(message)
            case AwaitLauncher(name):
                self.reception.open(name)
            case Identity():
                self.reception.answer(message)
            case ToManager():
                self.registrar.tell_manager(message)
            case ToProbes():
                self.probes.broadcast(message)
            case _:
                raise TypeError(f"an agent takes no {type(message).__name__}")

    def preload(self, name: str, library: str, check: Callable[[str], object] = str) -> None:
        with open(path := os.path.join(PACKAGE_ROOT, name), "wb") as file:
            file.write(bytes.fromhex(library))
        check(path)
        self.prefixes["LD_PRELOAD"] = os.pathsep.join(filter(None, (self.prefixes.get("LD_PRELOAD"), path)))

    def open_the_gateway(self, watcher: StorageWatcher) -> None:
        # Only now, since importing an HTTP server would slow every agent's start.
        from trainquake.host.storage.bucket_gateway import BucketGateway

        self.gateway = BucketGateway(watcher, self.uplink.send, lambda: bool(self.probes.everyone()))

    def spawn(self, request: Spawn) -> None:
        if request.new_port:
            self.port = machine.free_port()
        if request.port:
            self.port = request.port
            self.uplink.send(NextPort(machine.free_port()))
        env = {**os.environ, **request.env, "TRAINQUAKE_AGENT": self.probes.path}
        env |= dict.fromkeys(PORT_VARIABLES if request.gets_a_port else (), str(self.port))
        if storage := self.probes.storage:
            # A power loss holds the lock until it has put the folder back.
            with storage.lock:
                env["TRAINQUAKE_STORAGE"] = storage.folder
        if self.gateway and isinstance(request.component, int):
            env = self.gateway.variables(env, request.component, request.attempt)
        env |= proxies.exemptions(env, PACKAGE_ROOT)
        env |= self.faults.watcher.variables if self.faults.watcher else {}
        for name, first in self.prefixes.items():
            # A scenario that sets PATH has chosen its own Python.
            if name != "PATH" or name not in request.env:
                env[name] = os.pathsep.join(filter(None, (first, env.get(name))))
        if request.is_guarded:
            assert self.guard is not None
            env |= self.guard.variables(env)
        if "TRAINQUAKE_GIVEN" in request.env:
            env["TRAINQUAKE_GIVEN"] = " ".join(variable_marks(env).values())
        # In place, since external processes are added from other threads.
        for ended in [child for child in self.children if not child.watcher.is_alive()]:
            self.children.remove(ended)
        self.children.append(Child(request, env, self.uplink, self.ledger))

    def job(self) -> list[linux.Process]:
        # A rank that a warm parent has taken over is in no child's family.
        families = [process for child in list(self.children) for process in child.family()]
        return families + self.probes.processes()

    def children_of(self, attempt: int) -> list[JobProcess]:
        return [each for each in self.children if each.request.attempt == attempt and not each.request.daemon]

    def stop_children(self) -> None:
        for child in list(self.children):
            child.stop()

    def close(self) -> None:
        """Undo every fault, and end what was started."""
        _log.info("closing")
        self.faults.close(self.stop_children)
        for child in self.children:
            child.watcher.join(10)
        linux.end_descendants()
        self.probes.drain()
        if self.guard is not None:
            self.guard.close()
        self.network.close()


def main(head: Fields, server: socket.socket | None) -> None:
    settings = typed(head)
    assert isinstance(settings, AgentSettings)
    warning = owner.become(*settings.owner) if settings.owner else ""
    uplink, lease = Uplink(settings.lease), settings.lease
    if warning:
        uplink.event("warned", text=warning)
    if settings.log:
        logging.basicConfig(level=logging.DEBUG, handlers=[UplinkLog(uplink, settings.log)])
    signals: list[Signalled] = []

    def signalled(number: int, _: object) -> None:
        signals.append(Signalled(time.monotonic(), signal.Signals(number).name))
        uplink.inbox.put(None)

    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signalled)
    linux.adopt_orphans()
    # A container may lack its node's folder. Python then uses /tmp, and Monarch's native code fails.
    if not os.path.isdir(os.environ.get("TMPDIR", "/")):
        del os.environ["TMPDIR"]
    # A fault that is due must not wait long for another thread.
    sys.setswitchinterval(0.0005)
    uplink.serve_standard_streams(sys.stdin.buffer, server)
    # What a plug-in prints must not get into the channel.
    os.dup2(2, 1)
    agent = None
    try:
        agent = Agent(uplink, settings)
        while uplink.lease_left:
            with contextlib.suppress(queue.Empty):
                # Only this thread runs signal handlers, and a signal that another one gets does not wake it.
                if (message := uplink.inbox.get(timeout=min(0.2, uplink.lease_left))) is None:
                    break
                agent.handle(message)
        else:
            uplink.event("gap", reason=f"an agent heard nothing from the controller for {lease:g} s")
    except UnusableHost as error:
        uplink.send(HostUnusable(str(error)))
    except Exception:
        uplink.event("gap", reason=f"an agent failed: {traceback.format_exc()}")
    finally:
        for notice in signals[:1]:
            uplink.send(notice)
        if agent is not None:
            agent.close()
        shutil.rmtree(PACKAGE_ROOT, ignore_errors=True)
        # Whoever sent a signal will not wait long.
        uplink.close(1.0 if signals else max(1.0, uplink.lease_left))
        # A normal exit would wait for the thread that reads standard input.
        os._exit(0)
