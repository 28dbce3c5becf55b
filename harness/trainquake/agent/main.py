"""The agent: does what the controller says over its standard streams, for as long as the lease holds."""

from __future__ import annotations

import json
import os
import queue
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable

from trainquake import scratch
from trainquake.agent import host, linux
from trainquake.agent.probes import Probes
from trainquake.agent.spawning import PACKAGE_ROOT, Child
from trainquake.agent.uplink import Uplink
from trainquake.injectors import ON_HOST
from trainquake.injectors.hit import Hit, Missed
from trainquake.wire import Message, in_background


class Agent:
    def __init__(self, uplink: Uplink) -> None:
        self.uplink = uplink
        self.probes = Probes(os.path.join(PACKAGE_ROOT, "probes"), uplink)
        self.children: list[Child] = []
        self.injections: list[threading.Thread] = []
        self.closing = threading.Event()
        self.port = host.free_port()
        self.ledger = scratch.hold(PACKAGE_ROOT)
        self.prefixes = {"PYTHONPATH": PACKAGE_ROOT, "PATH": os.path.dirname(sys.executable)}
        self.handlers: dict[str, Callable[[Message], object]] = {
            "ping": lambda message: uplink.send({**message, "op": "pong", "clock": time.monotonic()}),
            "spawn": self.spawn,
            "stop": self.stop,
            "preload": self.preload,
            "inject": self.inject,
            **dict.fromkeys(("arm", "disarm", "release", "resume"), self.probes.broadcast),
        }
        uplink.send({"op": "hello", "port": self.port, "versions": host.versions(sys.path)})

    def spawn(self, request: Message) -> None:
        if request["new_port"]:
            self.port = host.free_port()
        env = {**os.environ, **request["env"], "TRAINQUAKE_AGENT": self.probes.path}
        env |= dict.fromkeys(request["port_variables"], str(self.port))
        for name, first in self.prefixes.items():
            # A scenario that sets PATH has chosen its own Python.
            if name != "PATH" or name not in request["env"]:
                env[name] = os.pathsep.join(filter(None, (first, env.get(name))))
        self.children = [child for child in self.children if child.watcher.is_alive()]
        self.children.append(Child(request, env, self.uplink, self.ledger))

    def preload(self, request: Message) -> None:
        path = self.prefixes["LD_PRELOAD"] = os.path.join(PACKAGE_ROOT, "interposer.so")
        with open(path, "wb") as file:
            file.write(bytes.fromhex(request["library"]))

    def stop(self, request: Message) -> None:
        for child in self.children_of(request["incarnation"]):
            child.stop()

    def children_of(self, incarnation: int) -> list[Child]:
        return [child for child in self.children if child.identity["incarnation"] == incarnation]

    def inject(self, request: Message) -> None:
        incarnation, rank, injector = request["incarnation"], request["rank"], ON_HOST.get(request["kind"])
        shepherds = [child.shepherd for child in self.children_of(incarnation) if child.shepherd]
        probes = self.probes.of(incarnation, rank if injector else rank or 0)
        hit = Hit(request, probes, shepherds, self.uplink.send, self.closing)

        def hand_over(hit: Hit) -> None:
            hit.on_time()
            if not (probes and self.probes.hand_over(probes[0], request)):
                raise Missed("the rank was gone", gone=True)

        self.injections = [thread for thread in self.injections if thread.is_alive()]
        self.injections.append(in_background(self._apply, injector or hand_over, hit))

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


def _listen(inbox: queue.SimpleQueue[Message | None]) -> None:
    for line in sys.stdin.buffer:
        if line.endswith(b"\n"):
            inbox.put(json.loads(line))
    inbox.put(None)


def main(lease: float) -> None:
    inbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: inbox.put(None))
    linux.adopt_orphans()
    # A fault that is due must not wait long for another thread.
    sys.setswitchinterval(0.0005)
    uplink = Uplink(open(1, "wb", closefd=False))  # noqa: SIM115
    agent = Agent(uplink)
    in_background(_listen, inbox)
    try:
        while (message := inbox.get(timeout=lease)) is not None:
            agent.handlers[message["op"]](message)
    except queue.Empty:
        uplink.event("gap", reason=f"an agent heard nothing from the controller for {lease:g} s")
    except Exception:
        uplink.event("gap", reason=f"an agent failed: {traceback.format_exc()}")
    finally:
        agent.close()
        shutil.rmtree(PACKAGE_ROOT, ignore_errors=True)
        uplink.send({"op": "goodbye"})
        uplink.close()
        # A normal exit would wait for the thread that reads standard input.
        os._exit(0)
