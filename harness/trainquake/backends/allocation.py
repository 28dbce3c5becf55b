"""Hosts that are asked for once, and serve many runs of a job that has one host for each node.

An idle agent keeps each host, and gives it up if the controller dies. Each run starts another beside it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import queue
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from trainquake.backends import Host, Waiting, backend_named, reaper, slurm
from trainquake.backends.channel import LEASE, Channel, ChannelClosed
from trainquake.backends.ledger import Ledger
from trainquake.errors import BackendError
from trainquake.host.protocol import Component, Fields
from trainquake.host.protocol.messages import FolderListed, HostUnusable, ListFolder, Message
from trainquake.scenario.plan import Plan


class _HeldHost:
    def __init__(self, host: Host) -> None:
        self.host = host
        self._heard: queue.SimpleQueue[Message | Fields] = queue.SimpleQueue()
        self.channel = Channel(host, self._heard.put)

    def names_in(self, folder: Path) -> list[str] | None:
        """None if it has no such folder. Raises BackendError if the host is lost."""
        self.channel.send(ListFolder(str(folder)))
        try:
            while not isinstance(said := self._heard.get(timeout=3 * LEASE), FolderListed):
                if isinstance(said, HostUnusable):
                    raise BackendError(f"{self.host.name} cannot be used: {said.reason}")
                if isinstance(said, ChannelClosed):
                    why = self.host.end_reason() or "; ".join(said.errors[-3:])
                    raise BackendError(f"{self.host.name} was lost{': ' if why else ''}{why}")
        except queue.Empty:
            raise BackendError(f"{self.host.name} does not answer") from None
        return said.names


class Allocation:
    """To a run, it is the backend."""

    def __init__(self, hosts: list[_HeldHost]) -> None:
        self._hosts = hosts

    def views_of(self, folder: Path) -> dict[str, list[str] | None]:
        """What each host finds in that folder. Looking also renews what a network file system has cached."""
        return {held.host.name: held.names_in(folder) for held in self._hosts}

    def acquire(self, component: Component, waiting: Waiting) -> list[Host]:
        host = self._hosts[int(component)].host
        return [dataclasses.replace(host, dial=host.start_another or host.dial, socket="", hello=None)]

    def lose(self, hosts: list[Host]) -> str:
        raise BackendError("a host that serves many runs cannot be taken away")

    def release(self, hosts: list[Host]) -> None:
        pass


@contextlib.contextmanager
def allocate(plan: Plan, folder: Path, tell: Callable[[str], None]) -> Iterator[Allocation]:
    """The hosts last as long as a run of that plan may. `folder` has `{run_dir}`, as a run's folder does."""
    plan, hosts = slurm.as_one_job(plan), list[_HeldHost]()

    def dismiss() -> None:
        for held in hosts:
            held.channel.close()
        for held in hosts:
            held.channel.wait(30)

    with contextlib.ExitStack() as cleanup:
        ledger = Ledger(plan.profile, folder)
        cleanup.callback(ledger.close, reaper.sweep)
        backend = backend_named(plan.profile.backend)(plan, ledger)
        cleanup.callback(backend.close)
        cleanup.callback(dismiss)
        waiting = Waiting(plan.profile.backend_config.wait, threading.Event(), tell)
        for component in plan.components:
            hosts += map(_HeldHost, backend.acquire(component, waiting))
        yield Allocation(hosts)
