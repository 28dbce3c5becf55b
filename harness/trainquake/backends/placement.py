"""Deals out machines and their GPUs. Claims are file locks, so two runs of one user never share a GPU."""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO
from urllib.parse import quote

from trainquake.backends import Waiting
from trainquake.errors import BadInput
from trainquake.host.protocol import Component
from trainquake.host.system import scratch
from trainquake.host.system.machine import gpus as gpus_here
from trainquake.scenario.backend_configs import GpuPoolConfig
from trainquake.scenario.plan import Plan
from trainquake.words import counted

THIS_MACHINE = "localhost"


@dataclass
class Slot:
    machine: str
    gpus: list[str] = field(default_factory=list)
    #: Set where hosts share GPUs. RCCL and NCCL refuse two ranks on one GPU of what they take for one host.
    host_id: str = ""

    def env(self, device: str) -> dict[str, str]:
        names = ["CUDA_VISIBLE_DEVICES", *["HIP_VISIBLE_DEVICES"] * (device == "rocm")]
        visible = dict.fromkeys(names, ",".join(self.gpus)) if self.gpus else {}
        return visible | ({"NCCL_HOSTID": self.host_id} if self.host_id else {})


def _hosts_per_gpu(plan: Plan) -> int:
    return getattr(plan.profile.backend_config, "hosts_per_gpu", 1)


def pool_of(plan: Plan, here: bool) -> list[str]:
    """The GPUs of each machine. Where that is not known, as many as the job needs of it."""
    config = plan.profile.backend_config
    assert isinstance(config, GpuPoolConfig)
    if config.gpus is not None:
        return list(map(str, config.gpus))
    if not here:
        return list(map(str, range(plan.gpus_per_host)))
    if visible := os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES"):
        return visible.split(",")
    needed = plan.gpus_per_host * math.ceil(plan.job.replicas / _hosts_per_gpu(plan))
    return list(map(str, range(len(gpus_here()) or needed)))


def validate_capacity(plan: Plan, machines: int, pool: list[str]) -> None:
    table, hosts = plan.profile.backend, plan.job.replicas * plan.hosts_per_replica
    if machines < plan.hosts_per_replica:
        raise BadInput(
            f"is {plan.hosts_per_replica}, with only {counted(machines, 'machine')}",
            f"{table}.nodes_per_replica",
        )
    if plan.gpus_per_host and hosts > machines * (len(pool) // plan.gpus_per_host) * _hosts_per_gpu(plan):
        need = f"{counted(hosts, 'host')} with {counted(plan.gpus_per_host, 'GPU')} each"
        have = f"{counted(machines, 'machine')} with {len(pool)}"
        raise BadInput(
            f"the job needs {need}, and there is room for only {have}; set it, or shrink the job",
            f"{table}.gpus",
        )


class Placement:
    def __init__(self, plan: Plan, machines: list[str], pool: list[str]) -> None:
        self._plan = plan
        self._machines = machines
        self._pool = pool
        self._slots: dict[int, list[Slot]] = {}
        #: The lock that claims each GPU in use, by machine and GPU.
        self._claims: dict[tuple[str, str], IO[bytes]] = {}
        self._given: set[int] = set()
        self._losses: Counter[str] = Counter()
        self._lock = threading.Lock()

    def take(self, component: Component, waiting: Waiting) -> list[Slot]:
        """Asked again, it gives a spare machine if there is one, and otherwise the same."""
        if isinstance(component, str):
            # Always the same, since replicas cannot be told a new address.
            return [Slot(self._machines[0])]
        while True:
            with self._lock, self._alone():
                if self._slots or self._reserve():
                    if component in self._given:
                        self._move(component)
                    self._given.add(component)
                    return self._slots[component]
            waiting.pause("other runs hold the GPUs")

    def close(self) -> None:
        self._slots.clear()
        self._free_unused()

    def _users(self) -> Counter[tuple[str, str]]:
        return Counter(
            (slot.machine, gpu) for slots in self._slots.values() for slot in slots for gpu in slot.gpus
        )

    def _free_unused(self) -> None:
        for key in self._claims.keys() - self._users().keys():
            self._claims.pop(key).close()

    def _reserve(self) -> bool:
        """All or nothing: two runs with half each would wait for each other."""
        for replica in range(self._plan.job.replicas):
            if not self._config(replica):
                self.close()
                return False
        return True

    def _move(self, replica: int) -> None:
        for slot in self._slots.pop(replica):
            self._losses[slot.machine] += 1
        placed = self._config(replica)
        assert placed, "what was just freed is still free"

    def _config(self, replica: int) -> bool:
        load = Counter(slot.machine for slots in self._slots.values() for slot in slots)
        slots = self._slots[replica] = []
        for machine in sorted(self._machines, key=lambda machine: (load[machine], self._losses[machine])):
            if len(slots) < self._plan.hosts_per_replica and (slot := self._claim(machine)):
                if slot.gpus and _hosts_per_gpu(self._plan) > 1:
                    slot.host_id = f"replica-{replica}.{len(slots)}"
                slots.append(slot)
        self._free_unused()
        return len(slots) == self._plan.hosts_per_replica

    def _claim(self, machine: str) -> Slot | None:
        slot, users = Slot(machine), self._users()
        for gpu in sorted(self._pool, key=lambda gpu: users[machine, gpu]):
            has_room = users[machine, gpu] < _hosts_per_gpu(self._plan)
            if len(slot.gpus) < self._plan.gpus_per_host and has_room and self._hold(machine, gpu):
                slot.gpus.append(gpu)
        return slot if len(slot.gpus) == self._plan.gpus_per_host else None

    def _hold(self, machine: str, gpu: str) -> bool:
        if (machine, gpu) not in self._claims:
            lock = _lock_file(f"{machine.rpartition('@')[2]} {gpu}")
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.close()
                return False
            self._claims[machine, gpu] = lock
        return True

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        with _lock_file("dealing") if self._plan.gpus_per_host else contextlib.nullcontext() as lock:
            if lock is not None:
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _lock_file(name: str) -> IO[bytes]:
    folder = Path(scratch.parent(), f"trainquake.gpus.{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    return (folder / quote(name, safe="")).open("ab")
