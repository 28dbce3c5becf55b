"""What is started on each host, and with which variables."""

from __future__ import annotations

import json
import math
import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

from trainquake.backends import Host
from trainquake.backends.warm import IMPORT_ENV
from trainquake.controller.hosts.bucket import bucket_name
from trainquake.controller.hosts.cluster import Cluster
from trainquake.controller.hosts.guard import batch_variables
from trainquake.controller.hosts.storage import checkpoint_folder
from trainquake.controller.orchestrators import trackers
from trainquake.controller.probes.digests import digest_interval
from trainquake.history.checkpoints import has_a_checkpoint
from trainquake.history.records import Records
from trainquake.host.protocol import LAUNCHER_LOG, Component, Fields, is_service
from trainquake.host.protocol.messages import Spawn, StopAttempt
from trainquake.host.protocol.settings import ProbeSettings
from trainquake.judge.loss.exact_replay import why_not_replayed
from trainquake.scenario.workloads import workload_named
from trainquake.stacks import stack_of

_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_PYTHONS = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}


class Spawner:
    def __init__(
        self,
        records: Records,
        folder: Path,
        run_dir: Path,
        cluster: Cluster,
        env: dict[str, str],
        is_confined: bool,
    ) -> None:
        """`folder` is the run's, and `run_dir` the job's."""
        self._records, self._plan = records, records.plan
        self._env, self._is_confined = env, is_confined
        self._folder, self._run_dir = folder, run_dir
        self._cluster = cluster

    def _world(self, component: Component) -> Sequence[Component]:
        """The components that share its rendezvous. The first hosts it."""
        if isinstance(component, str):
            return [component]
        return stack_of(self._plan).world(self._plan.job, component)

    def has_host(self, component: Component) -> bool:
        return self._cluster.has_host(component)

    def stop(self, component: Component, attempt: int) -> None:
        self._cluster.send(component, StopAttempt(attempt))

    def spawn(self, component: Component, attempt: int) -> int:
        """Returns how many processes that is."""
        requests, world = self.requests(component, attempt), self._world(component)
        spans_hosts = len(world) > 1 or len(self._cluster.hosts(component)) > 1
        for index, (node, request) in enumerate(requests):
            if spans_hosts:
                # They all start in one turn of the loop, before the first has named its next port.
                request.port = self._cluster.ports[world[0]]
            elif index == 0 and not is_service(component):
                request.new_port = True
            self._cluster.send(component, request, node)
        return len(requests)

    def requests(self, component: Component, attempt: int) -> list[tuple[int, Spawn]]:
        """Each process of an attempt, with the number of the host that it runs on."""
        job, hosts = self._plan.job, len(self._cluster.hosts(component))
        if isinstance(component, str):
            return [(0, self._service(component, attempt))]
        if job.command is not None:
            return [(node, self._command(job.command, component, attempt, node)) for node in range(hosts)]
        each = (job.ranks_per_replica or 1) // hosts
        return [(rank // each, self._rank(component, attempt, rank, each)) for rank in range(each * hosts)]

    def _service(self, name: str, attempt: int) -> Spawn:
        plan, port = self._plan, self._cluster.ports[name]
        # It has to run the job's own packages.
        path = {key: value for key, value in plan.variables.items() if key == "PYTHONPATH"}
        return Spawn(
            component=name,
            attempt=attempt,
            argv=stack_of(plan).service(plan, name, self._cluster.hosts(name)[0].address, port),
            env=plan.profile.backend_config.env | path,
            cwd=plan.folder if plan.profile.backend == "local" else None,
            log=f"{name}.{attempt}.log",
            listens=port,
        )

    def _rank(self, replica: int, attempt: int, rank: int, per_host: int) -> Spawn:
        plan, job = self._plan, self._plan.job
        assert job.workload is not None
        settings = plan.workload_settings
        if job.restart_policy.restarts_whole_job:
            settings |= {
                "checkpoint_every": job.checkpoint_every,
                "checkpoints": str(checkpoint_folder(plan, self._run_dir)),
            }
        host = self._cluster.hosts(replica)[rank // per_host]
        place = {
            "RANK": rank,
            "LOCAL_RANK": rank % per_host,
            "WORLD_SIZE": job.ranks_per_replica,
            "LOCAL_WORLD_SIZE": per_host,
        }
        # The scenario's folder need not exist on a host that runs no command.
        has_folder = plan.profile.backend == "local" or getattr(plan.profile.backend_config, "workdir", None)
        return Spawn(
            component=replica,
            attempt=attempt,
            rank=rank,
            argv=[workload_named(job.workload).module, json.dumps(settings)],
            env=IMPORT_ENV | self._environment(replica, attempt, host, place),
            cwd=plan.command_folder if has_folder else None,
            log=f"replica-{replica}.{attempt}.rank-{rank}.log",
            warm=host.warm,
        )

    def _command(self, command: list[str], replica: int, attempt: int, node: int) -> Spawn:
        plan, hosts = self._plan, self._cluster.hosts(replica)
        world = self._world(replica)
        env = stack_of(plan).command_variables(
            node=world.index(replica) * len(hosts) + node, nodes=len(world) * len(hosts)
        )
        job = plan.job
        added = job.restart_args if job.restart_args and has_a_checkpoint(self._records) else []
        ranks = {"ranks": job.ranks[: attempt + 1][-1]} if job.ranks else {}
        return Spawn(
            component=replica,
            attempt=attempt,
            argv=self._filled_in([*command, *added], replica=replica, **ranks),
            is_module=False,
            env=self._environment(replica, attempt, hosts[node], env),
            cwd=plan.command_folder,
            log=f"replica-{replica}.{attempt}{f'.node-{node}' * (len(hosts) > 1)}.log",
            is_guarded=True,
            results=str(self._run_dir) if plan.job.restart_policy.restarts_whole_job else "",
        )

    def launcher(self, env: dict[str, str]) -> Spawn:
        """The command of a job that starts all its processes itself, and gives them their own variables."""
        plan = self._plan
        (service,) = plan.services
        host = self._cluster.hosts(service)[0]
        interface = host.interface if plan.profile.backend == "local" else plan.profile.slurm.interface
        env = {
            **(dict.fromkeys(_INTERFACE_VARIABLES, interface) if interface else {}),
            **host.env,
            **_PYTHONS,
            # Each rank learns its own when it reports.
            **self._for_the_probe("0/0", {}),
            **env,
        }
        argv, env = self._cluster.launching.launch(self._filled_in(plan.job.command or []), env, self._folder)
        guard = self._cluster.guard
        assert guard is not None
        if guard.batch_address:
            env |= batch_variables(guard, self._folder, env)
        return Spawn(
            component=service,
            argv=argv,
            is_module=False,
            env=env,
            cwd=plan.folder,
            log=LAUNCHER_LOG,
            daemon="launcher",
            gets_a_port=False,
            is_guarded=not guard.batch_address,
        )

    def _filled_in(self, command: list[str], **more: object) -> list[str]:
        plan = self._plan
        values = {
            "replicas": plan.job.replicas,
            "seed": plan.seed,
            "run_dir": self._run_dir,
            "bucket": bucket_name(self._run_dir),
            "collective_timeout": f"{plan.job.timeouts.collective or 0:g}",
            **{f"{name}_timeout_ms": math.ceil(plan.timeout(name) * 1000) for name in ("heartbeat", "join")},
            **more,
        }
        # Not str.format: arguments may hold other braces, as JSON does.
        pattern = re.compile(r"\{(" + "|".join(values) + r")\}")
        return [pattern.sub(lambda match: str(values[match[1]]), word) for word in command]

    def _environment(self, replica: int, attempt: int, host: Host, own: Fields) -> dict[str, str]:
        first, services = self._cluster.hosts(self._world(replica)[0])[0], {}
        for name in self._plan.services:
            (its_host,) = self._cluster.hosts(name)
            services[name] = f"{its_host.alias or its_host.address}:{self._cluster.ports[name]}"
        return {
            **dict.fromkeys(_INTERFACE_VARIABLES, host.interface),
            **({"TRAINQUAKE_ADDRESS": host.address} if host.socket else {}),
            **host.env,
            # torchrun reads PET_* as its defaults. Its own, loopback, cannot be reached from another host.
            **dict.fromkeys(("MASTER_ADDR", "PET_MASTER_ADDR"), first.address),
            "PET_LOCAL_ADDR": host.address,
            **_PYTHONS,
            **{name: str(value) for name, value in own.items()},
            **self._for_the_probe(f"{replica}/{attempt}", services),
            "REPLICA_GROUP_ID": str(replica),
            "NUM_REPLICA_GROUPS": str(self._plan.job.replicas),
        }

    def _for_the_probe(self, attempt: str, services: dict[str, str]) -> dict[str, str]:
        """With the user's variables and the stack's."""
        return {
            **(trackers.switched_off(self._run_dir) if self._plan.job.command else {}),
            **self._hash_seed(attempt),
            **self._plan.variables,
            **self._env,
            **stack_of(self._plan).environment(self._plan, services),
            **self._settings().as_variable(),
            "TRAINQUAKE_ATTEMPT": attempt,
            # The agent fills it in.
            **({"TRAINQUAKE_GIVEN": ""} if self._plan.job.command else {}),
            "TRAINQUAKE_SEED": str(self._plan.seed),
        }

    def _settings(self) -> ProbeSettings:
        plan = self._plan
        return ProbeSettings(
            adapter=plan.job.terms.adapter,
            run_dir=str(self._run_dir),
            seed=plan.seed,
            restarts_itself=plan.job.restart_policy.is_the_jobs_own,
            digest_every=digest_interval(plan.job),
            last_step=plan.job.steps,
            reads_variables=plan.reads_variables,
            is_replayed=not why_not_replayed(plan),
            changes_ranks=len(set(plan.job.ranks)) > 1,
            loses_hosts=plan.loses_hosts,
            is_confined=self._is_confined,
            experiment=plan.experiment,
        )

    def _hash_seed(self, attempt: str) -> dict[str, str]:
        """The order of a set is the same in two runs, and differs between two starts, as it really does."""
        policy = self._plan.job.restart_policy
        # These would give every restart the first start's variables.
        if not self._plan.job.command or policy.uses_monarch or policy.is_the_jobs_own:
            return {}
        own = str(zlib.crc32(f"{self._plan.seed} {attempt}".encode()))
        return {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", own)}
