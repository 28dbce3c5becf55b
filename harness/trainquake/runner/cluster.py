"""The run's hosts: a channel to each one's agent, and what to start on it."""

from __future__ import annotations

import json
import math
import queue
import re
import time
from collections import defaultdict
from pathlib import Path

from trainquake.backends import Backend
from trainquake.backends.channel import Channel
from trainquake.backends.interposer import interposer
from trainquake.backends.warm import IMPORT_ENV
from trainquake.history.records import Hit
from trainquake.scenario.faults.network import NetworkFault
from trainquake.scenario.plan import Plan
from trainquake.wire import LIGHTHOUSE, Message
from trainquake.workloads import workload_named

_PORT_VARIABLES = ("MASTER_PORT", "PET_MASTER_PORT", "TRAINQUAKE_PORT")
_TORCHFT_TIMEOUTS = {"collective": "TORCHFT_TIMEOUT_SEC", "quorum": "TORCHFT_QUORUM_TIMEOUT_SEC"}


class Cluster:
    def __init__(self, plan: Plan, folder: Path) -> None:
        #: Each message from an agent, with the replica whose host it is on.
        self.inbox: queue.SimpleQueue[tuple[int, Message]] = queue.SimpleQueue()
        self.channels: dict[int, Channel] = {}
        self.lighthouse_port = 0
        self._plan = plan
        self._folder = folder
        self._ready: set[int] = set()
        #: What a replacement host has to be told again.
        self._standing: dict[int, dict[tuple[str, int | None], Message]] = defaultdict(dict)

    def open(self, backend: Backend) -> None:
        self._backend = backend
        if any(fault.needs == "rccl" for _, fault in self._plan.kinds()):
            self.send_to_replicas({"op": "preload", "library": interposer().hex()})
        for replica in range(LIGHTHOUSE, self._plan.job.replicas):
            self.connect(replica)

    def connect(self, replica: int) -> None:
        """Get a host for the replica, and start its agent."""
        host = self._backend.acquire(replica)
        self.channels[replica] = Channel(host, lambda message: self.inbox.put((replica, message)))

    def greeted(self, replica: int, port: int) -> None:
        self._ready.add(replica)
        if replica == LIGHTHOUSE:
            self.lighthouse_port = self.lighthouse_port or port
        for message in self._standing[replica].values():
            self.channels[replica].send(message)

    def has_host(self, replica: int) -> bool:
        return replica in self._ready

    def lose(self, replica: int) -> str:
        self._ready.remove(replica)
        how = self._backend.lose(self.channels[replica].host)
        self.channels[replica].close()
        return how

    def send(self, replica: int, message: Message) -> None:
        if message["op"] in ("arm", "release", "preload"):
            self._standing[replica][message["op"], message.get("id")] = message
        elif message["op"] == "disarm":
            self._standing[replica].pop(("arm", message["id"]), None)
        if replica in self._ready:
            self.channels[replica].send(message)

    def inject(self, hit: Hit, wait: float) -> None:
        fault, fired, channel = hit.fault, hit.fired, self.channels[hit.replica]
        due, host = time.monotonic() + wait + channel.offset, channel.host
        others = fault.others(hit.replica, self._plan.job.replicas) if isinstance(fault, NetworkFault) else []
        request = {
            "op": "inject",
            "hit": fired.hit,
            "incarnation": fired.incarnation,
            "rank": fired.rank,
            "due": due,
            "kind": fault.kind,
            "settings": fault.settings(),
            "seed": self._plan.occurrences[fired.occurrence].draw,
            "peers": [self.channels[other].host.address for other in others],
            "lighthouse": [self.channels[LIGHTHOUSE].host.address, self.lighthouse_port],
            "interface": host.interface,
            "isolated": host.isolated,
        }
        self.send(hit.replica, request)

    def send_to_replicas(self, message: Message) -> None:
        for replica in range(self._plan.job.replicas):
            self.send(replica, message)

    def close(self) -> None:
        for channel in self.channels.values():
            channel.close()
        deadline = time.monotonic() + 30
        for channel in self.channels.values():
            channel.wait(max(0.0, deadline - time.monotonic()))

    def stop(self, replica: int, incarnation: int) -> None:
        self.send(replica, {"op": "stop", "incarnation": incarnation})

    def spawn(self, replica: int, incarnation: int) -> int:
        job = self._plan.job
        if replica == LIGHTHOUSE:
            requests = [self._lighthouse()]
        elif job.command is not None:
            requests = [self._command(job.command, replica, incarnation)]
        else:
            requests = [self._rank(replica, incarnation, rank) for rank in range(job.ranks_per_replica or 1)]
        for index, request in enumerate(requests):
            rank = request.get("rank")
            name = "lighthouse" if replica == LIGHTHOUSE else f"replica-{replica}"
            defaults = {
                "op": "spawn",
                "replica": replica,
                "incarnation": incarnation,
                "rank": None,
                "cwd": self._plan.folder,
                "log": f"{name}.{incarnation}{'' if rank is None else f'.rank-{rank}'}.log",
                "module": True,
                "warm": None,
                "listens": None,
                "new_port": index == 0,
                "port_variables": _PORT_VARIABLES,
            }
            self.send(replica, defaults | request)
        return len(requests)

    def _lighthouse(self) -> Message:
        plan, address = self._plan, self.channels[LIGHTHOUSE].host.address
        settings = {
            "bind": f"{'127.0.0.1' if address == '127.0.0.1' else '0.0.0.0'}:{self.lighthouse_port}",
            "min_replicas": plan.min_replicas,
            "join_timeout_ms": math.ceil(plan.timeout("join") * 1000),
            "heartbeat_timeout_ms": math.ceil(plan.timeout("heartbeat") * 1000),
            "quorum_tick_ms": 20,
        }
        argv = ["trainquake.workloads.lighthouse", json.dumps(settings)]
        return {"argv": argv, "env": {}, "listens": self.lighthouse_port, "new_port": False}

    def _rank(self, replica: int, incarnation: int, rank: int) -> Message:
        plan, job = self._plan, self._plan.job
        assert job.workload is not None
        settings = {
            **job.options,
            **job.model_dump(include={"replicas", "min_replicas", "sync", "sync_every"}),
            **job.timeouts.model_dump(include={"collective", "quorum"}),
            "seed": plan.seed,
            "device": plan.profile.device,
        }
        place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(job.ranks_per_replica)}
        return {
            "rank": rank,
            "argv": [workload_named(job.workload).module, json.dumps(settings)],
            "env": IMPORT_ENV | self._environment(replica, incarnation, place),
            "warm": self.channels[replica].host.warm,
        }

    def _command(self, command: list[str], replica: int, incarnation: int) -> Message:
        plan = self._plan
        env = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
        for name, variable in _TORCHFT_TIMEOUTS.items():
            if (timeout := getattr(plan.job.timeouts, name)) is not None:
                env[variable] = str(math.ceil(timeout))
        # Not str.format: arguments may hold other braces, as JSON does.
        values = {
            "replica": replica,
            "replicas": plan.job.replicas,
            "seed": plan.seed,
            "run_dir": self._folder,
        }
        pattern = re.compile(r"\{(" + "|".join(values) + r")\}")
        argv = [pattern.sub(lambda match: str(values[match[1]]), word) for word in command]
        return {"argv": argv, "module": False, "env": self._environment(replica, incarnation, env)}

    def _environment(self, replica: int, incarnation: int, own: dict[str, str]) -> dict[str, str]:
        host, lighthouse = self.channels[replica].host, self.channels[LIGHTHOUSE].host
        return {
            **host.env,
            # torchrun reads PET_* as its defaults. Its own, loopback, cannot be reached from another host.
            **dict.fromkeys(("MASTER_ADDR", "PET_MASTER_ADDR", "PET_LOCAL_ADDR"), host.address),
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
            **own,
            **self._plan.job.env,
            "TORCHFT_LIGHTHOUSE": f"http://{lighthouse.address}:{self.lighthouse_port}",
            "REPLICA_GROUP_ID": str(replica),
            "NUM_REPLICA_GROUPS": str(self._plan.job.replicas),
            "TRAINQUAKE_INCARNATION": f"{replica}/{incarnation}",
            "TRAINQUAKE_RUN": str(self._folder),
            "TRAINQUAKE_SEED": str(self._plan.seed),
        }
