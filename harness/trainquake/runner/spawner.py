"""What is started on each host, and with which variables."""

from __future__ import annotations

import hashlib
import json
import math
import os
import re
from pathlib import Path

from trainquake.backends import Host
from trainquake.backends.warm import IMPORT_ENV
from trainquake.checks.exact_replay import why_not_replayed
from trainquake.runner.cluster import Cluster
from trainquake.runner.digests import sample_until
from trainquake.scenario.plan import Plan
from trainquake.wire import LIGHTHOUSE, Message
from trainquake.workloads import workload_named

_PORT_VARIABLES = ("MASTER_PORT", "PET_MASTER_PORT", "TRAINQUAKE_PORT")
_TORCHFT_TIMEOUTS = {"collective": "TORCHFT_TIMEOUT_SEC", "quorum": "TORCHFT_QUORUM_TIMEOUT_SEC"}


class Spawner:
    def __init__(self, plan: Plan, folder: Path, cluster: Cluster) -> None:
        self._plan = plan
        self._folder = folder
        self._cluster = cluster

    def has_host(self, replica: int) -> bool:
        return self._cluster.has_host(replica)

    def stop(self, replica: int, incarnation: int) -> None:
        self._cluster.send(replica, {"op": "stop", "incarnation": incarnation})

    def spawn(self, replica: int, incarnation: int) -> int:
        requests, several = self.requests(replica, incarnation), len(self._cluster.hosts(replica)) > 1
        for index, (node, request) in enumerate(requests):
            port = {"port": self._cluster.ports[replica]} if several else {"new_port": index == 0}
            self.start(replica, node, port | request)
        return len(requests)

    def start(self, replica: int, node: int, request: Message) -> None:
        defaults = {
            "op": "spawn",
            "replica": replica,
            "rank": None,
            "module": True,
            "warm": None,
            "listens": None,
            "new_port": False,
            "port_variables": _PORT_VARIABLES,
        }
        self._cluster.send(replica, defaults | request, node)

    def requests(self, replica: int, incarnation: int) -> list[tuple[int, Message]]:
        """Each process of an incarnation, with the number of the replica's host that it runs on."""
        job, hosts = self._plan.job, len(self._cluster.hosts(replica))
        name = f"{'lighthouse' if replica == LIGHTHOUSE else f'replica-{replica}'}.{incarnation}"
        if replica == LIGHTHOUSE:
            found = [(0, self._lighthouse() | {"log": f"{name}.log"})]
        elif job.command is not None:
            found = [
                (
                    node,
                    self._command(job.command, replica, incarnation, node)
                    | {"log": f"{name}{f'.node-{node}' * (hosts > 1)}.log"},
                )
                for node in range(hosts)
            ]
        else:
            each = (job.ranks_per_replica or 1) // hosts
            found = [
                (
                    rank // each,
                    self._rank(replica, incarnation, rank, each) | {"log": f"{name}.rank-{rank}.log"},
                )
                for rank in range(each * hosts)
            ]
        return [
            (node, {"incarnation": incarnation, "cwd": self._workdir(replica), **request})
            for node, request in found
        ]

    def _workdir(self, replica: int) -> str | None:
        """None is the agent's own folder: the scenario's need not exist on a host that runs no command."""
        plan = self._plan
        if plan.profile.backend == "local":
            return plan.folder
        given: str | None = getattr(plan.profile.place, "workdir", None)
        return None if replica == LIGHTHOUSE else given or (plan.folder if plan.job.command else None)

    def _lighthouse(self) -> Message:
        plan, port = self._plan, self._cluster.ports[LIGHTHOUSE]
        address = self._cluster.hosts(LIGHTHOUSE)[0].address
        settings = {
            "bind": f"{'127.0.0.1' if address == '127.0.0.1' else '0.0.0.0'}:{port}",
            "min_replicas": plan.min_replicas,
            "join_timeout_ms": math.ceil(plan.timeout("join") * 1000),
            "heartbeat_timeout_ms": math.ceil(plan.timeout("heartbeat") * 1000),
            "quorum_tick_ms": 20,
        }
        argv = ["trainquake.workloads.lighthouse", json.dumps(settings)]
        # It has to run the job's own torchft.
        path = {name: value for name, value in plan.variables.items() if name == "PYTHONPATH"}
        return {"argv": argv, "env": plan.profile.place.env | path, "listens": port, "new_port": False}

    def _rank(self, replica: int, incarnation: int, rank: int, per_host: int) -> Message:
        plan, job = self._plan, self._plan.job
        assert job.workload is not None
        settings = plan.workload_settings
        if job.orchestrator == "checkpoint-restart":
            settings |= {
                "checkpoint_every": job.checkpoint_every,
                "checkpoints": str(checkpoint_folder(plan, self._folder)),
            }
        host = self._cluster.hosts(replica)[rank // per_host]
        place = {
            "RANK": rank,
            "LOCAL_RANK": rank % per_host,
            "WORLD_SIZE": job.ranks_per_replica,
            "LOCAL_WORLD_SIZE": per_host,
        }
        return {
            "rank": rank,
            "argv": [workload_named(job.workload).module, json.dumps(settings)],
            "env": IMPORT_ENV | self._environment(replica, incarnation, host, place),
            "warm": host.warm,
        }

    def _command(self, command: list[str], replica: int, incarnation: int, node: int) -> Message:
        plan, hosts = self._plan, self._cluster.hosts(replica)
        env = {"RANK": node, "LOCAL_RANK": 0, "WORLD_SIZE": len(hosts)}
        env |= {"PET_NNODES": len(hosts), "PET_NODE_RANK": node} if len(hosts) > 1 else {}
        for name, variable in _TORCHFT_TIMEOUTS.items():
            if (timeout := getattr(plan.job.timeouts, name)) is not None:
                env[variable] = math.ceil(timeout)
        # Not str.format: arguments may hold other braces, as JSON does.
        values = {
            "replica": replica,
            "replicas": plan.job.replicas,
            "seed": plan.seed,
            "run_dir": self._folder,
        }
        pattern = re.compile(r"\{(" + "|".join(values) + r")\}")
        argv = [pattern.sub(lambda match: str(values[match[1]]), word) for word in command]
        return {
            "argv": argv,
            "module": False,
            "env": self._environment(replica, incarnation, hosts[node], env),
        }

    def _environment(self, replica: int, incarnation: int, host: Host, own: Message) -> dict[str, str]:
        first, lighthouse = self._cluster.hosts(replica)[0], self._cluster.hosts(LIGHTHOUSE)[0]
        where = f"{lighthouse.alias or lighthouse.address}:{self._cluster.ports[LIGHTHOUSE]}"
        return {
            **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), host.interface),
            **({"TRAINQUAKE_ADDRESS": host.address} if host.socket else {}),
            **host.env,
            # torchrun reads PET_* as its defaults. Its own, loopback, cannot be reached from another host.
            **dict.fromkeys(("MASTER_ADDR", "PET_MASTER_ADDR"), first.address),
            "PET_LOCAL_ADDR": host.address,
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
            **{name: str(value) for name, value in own.items()},
            **self._plan.variables,
            "TORCHFT_LIGHTHOUSE": f"http://{where}",
            "REPLICA_GROUP_ID": str(replica),
            "NUM_REPLICA_GROUPS": str(self._plan.job.replicas),
            "TRAINQUAKE_INCARNATION": f"{replica}/{incarnation}",
            **({} if why_not_replayed(self._plan) else {"TRAINQUAKE_REPLAY": "1"}),
            **({"TRAINQUAKE_LOSES_HOSTS": "1"} if self._plan.loses_hosts else {}),
            "TRAINQUAKE_DIGEST_EVERY": str(self._plan.job.digest_every),
            # The agent fills it in.
            **({"TRAINQUAKE_GIVEN": ""} if self._plan.job.command else {}),
            "TRAINQUAKE_SAMPLE_UNTIL": str(sample_until(self._plan.job)),
            "TRAINQUAKE_RUN": str(self._folder),
            "TRAINQUAKE_SEED": str(self._plan.seed),
        }


def checkpoint_folder(plan: Plan, run_folder: Path) -> Path:
    if plan.job.checkpoint_folder is None:
        return run_folder / "checkpoints"
    # A folder of this run's own, so that it never resumes from another's.
    own = hashlib.sha256(f"{run_folder} {run_folder.stat().st_ino} {os.getpid()}".encode()).hexdigest()[:10]
    return Path(plan.job.checkpoint_folder, f"trainquake-{own}")
