"""The agent: does what the controller says over its standard streams, for as long as the lease holds."""

from __future__ import annotations

import contextlib
import os
import queue
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable

from trainquake import scratch
from trainquake.agent import host, linux
from trainquake.agent.guests import Door
from trainquake.agent.network import Network, Unfit
from trainquake.agent.probes import Probes
from trainquake.agent.spawning import PACKAGE_ROOT, Child, Watched
from trainquake.agent.uplink import Uplink
from trainquake.injectors import ON_HOST
from trainquake.injectors.hit import Hit, Missed
from trainquake.wire import Message, in_background, variable_marks


class Agent:
    def __init__(self, uplink: Uplink, head: Message) -> None:
        self.uplink = uplink
        self.ledger = scratch.hold(PACKAGE_ROOT)
        self.probes = Probes(os.path.join(PACKAGE_ROOT, "probes"), uplink)
        self.network = Network(head["address"], head["interface"])
        self.children: list[Watched] = []
        self.door = Door(os.path.join(PACKAGE_ROOT, "door"), uplink, self.children.append)
        self.injections: dict[threading.Thread, Hit] = {}
        self.closing = threading.Event()
        self.port = host.free_port()
        self.prefixes = {"PYTHONPATH": PACKAGE_ROOT, "PATH": os.path.dirname(sys.executable)}
        self.handlers: dict[str, Callable[[Message], object]] = {
            "spawn": self.spawn,
            "stop": self.stop,
            "preload": self.preload,
            "inject": self.inject,
            "redirect": self.redirect,
            "tell": self.door.tell,
            **dict.fromkeys(("arm", "disarm", "release", "resume"), self.probes.broadcast),
            **dict.fromkeys(("itemize", "stop-sampling", "report-waiting"), self.probes.broadcast),
        }
        # The agent itself ignores PYTHONPATH, and what it starts does not.
        search_path = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), *sys.path]
        facts = {"versions": host.versions(search_path), "gpus": host.gpus(), "rdma": host.has_rdma()}
        lacks = self.network.prepare(head["isolated"]) if head["network_faults"] else {}
        place = {"address": self.network.address, "interface": self.network.interface, "port": self.port}
        uplink.send({"op": "hello", "machine": socket.gethostname(), "lacks": lacks, **place, **facts})

    def spawn(self, request: Message) -> None:
        if request["new_port"]:
            self.port = host.free_port()
        if request.get("port"):
            # The hosts of one replica must agree on a port, so the controller is told the next one ahead.
            self.port = request["port"]
            self.uplink.send({"op": "port", "port": host.free_port()})
        env = {**os.environ, **request["env"], "TRAINQUAKE_AGENT": self.probes.path}
        env |= dict.fromkeys(request["port_variables"], str(self.port))
        for name, first in self.prefixes.items():
            # A scenario that sets PATH has chosen its own Python.
            if name != "PATH" or name not in request["env"]:
                env[name] = os.pathsep.join(filter(None, (first, env.get(name))))
        if "TRAINQUAKE_GIVEN" in request["env"]:
            env["TRAINQUAKE_GIVEN"] = " ".join(variable_marks(env).values())
        # In place, since guests are added from other threads.
        for ended in [child for child in self.children if not child.watcher.is_alive()]:
            self.children.remove(ended)
        self.children.append(Child(request, env, self.uplink, self.ledger))

    def preload(self, request: Message) -> None:
        path = self.prefixes["LD_PRELOAD"] = os.path.join(PACKAGE_ROOT, "interposer.so")
        with open(path, "wb") as file:
            file.write(bytes.fromhex(request["library"]))

    def stop(self, request: Message) -> None:
        for child in self.children_of(request["incarnation"]):
            child.stop()

    def children_of(self, incarnation: int) -> list[Watched]:
        return [child for child in self.children if child.identity["incarnation"] == incarnation]

    def inject(self, request: Message) -> None:
        incarnation, rank, injector = request["incarnation"], request["rank"], ON_HOST.get(request["kind"])
        probes = self.probes.of(incarnation, rank if injector else rank or 0)
        hit = Hit(
            request, probes, self.children_of(incarnation), self.uplink.send, self.closing, self.network
        )

        def hand_over(hit: Hit) -> None:
            hit.on_time()
            if not (probes and self.probes.hand_over(probes[0], request)):
                raise Missed("the rank was gone", gone=True)

        self.injections = {thread: each for thread, each in self.injections.items() if thread.is_alive()}
        self.injections[in_background(self._apply, injector or hand_over, hit)] = hit

    def redirect(self, request: Message) -> None:
        for hit in self.injections.values():
            if hit.number == request["hit"]:
                hit.redirect(request)

    def _apply(self, injector: Callable[[Hit], None], hit: Hit) -> None:
        try:
            injector(hit)
        except Missed as missed:
            self.uplink.event("fault-missed", hit=hit.number, reason=str(missed), gone=missed.gone)
        except Exception as error:
            self.uplink.event("gap", reason=f"a fault's injector failed: {error!r}")
            self.uplink.event("fault-missed", hit=hit.number, reason=repr(error), gone=False)
        finally:
            hit.applied()

    def close(self) -> None:
        """End what was started, and undo every fault."""
        self.closing.set()
        for child in self.children:
            child.stop()
        for thread in (*(child.watcher for child in self.children), *self.injections):
            thread.join(10)
        linux.end_descendants()
        self.probes.drain()
        self.network.close()


def main(head: Message, server: socket.socket | None) -> None:
    uplink, lease = Uplink(head["lease"]), head["lease"]
    signals: list[Message] = []

    def signalled(number: int, _: object) -> None:
        signals.append({"op": "signalled", "t": time.monotonic(), "signal": signal.Signals(number).name})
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
    agent = None
    try:
        agent = Agent(uplink, head)
        while uplink.lease_left:
            with contextlib.suppress(queue.Empty):
                if (message := uplink.inbox.get(timeout=uplink.lease_left)) is None:
                    break
                agent.handlers[message["op"]](message)
        else:
            uplink.event("gap", reason=f"an agent heard nothing from the controller for {lease:g} s")
    except Unfit as error:
        uplink.send({"op": "unfit", "reason": str(error)})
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
