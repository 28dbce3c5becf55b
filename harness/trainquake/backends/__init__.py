"""Backends supply hosts, and nothing else: every fault is written once, against the agent."""

from __future__ import annotations

import importlib
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar, runtime_checkable

from trainquake.backends.ledger import Ledger
from trainquake.backends.streams import Stream
from trainquake.errors import BackendError
from trainquake.host.protocol import Component
from trainquake.host.protocol.messages import Hello
from trainquake.scenario.models import Profile
from trainquake.scenario.plan import Plan
from trainquake.words import seconds

T = TypeVar("T")


@dataclass(eq=False)
class Host:
    name: str
    #: Runs Python on the host with these arguments, and gives its standard streams.
    dial: Callable[[list[str]], Stream]
    #: Whether it has a network of its own.
    isolated: bool
    #: Where its agent waits for streams. Without this, one stream starts the agent, and is its only one.
    socket: str = ""
    #: Where the other hosts reach it, and by which interface. Its agent finds out what is left empty.
    address: str = ""
    interface: str = ""
    #: A name that its replacement will answer to as well.
    alias: str = ""
    #: Variables that its processes need.
    env: dict[str, str] = field(default_factory=dict)
    #: The user whom its agent becomes: see `mounts.owner_of`.
    owner: tuple[str, int, list[int]] | None = None
    #: The socket of a pre-imported parent of the built-in workload.
    warm: str | None = None
    #: What has become of it, or nothing while the backend thinks it fine.
    end_reason: Callable[[], str] = lambda: ""
    #: Like `dial`, where that does not lead into the host's container.
    start_another: Callable[[list[str]], Stream] | None = None
    #: What its agent has said of it.
    hello: Hello | None = None


class Waiting:
    """A wait for hosts: bounded, shown to the user, and given up when the run ends."""

    def __init__(
        self, limit: float, stopping: threading.Event, tell: Callable[[str], None], too_late: str = ""
    ) -> None:
        self._limit = limit
        self._too_late = too_late or f"no host within the profile's wait of {seconds(limit)}"
        self._began = time.monotonic()
        self._stopping = stopping
        self._tell = tell
        self._told = ""

    @classmethod
    def for_an_answer(cls, limit: float) -> Waiting:
        """For a request that gets no host, and is made again while its errors may pass."""
        return cls(limit, threading.Event(), lambda reason: None, f"gave up after {seconds(limit)}")

    @property
    def left(self) -> float:
        return self._began + self._limit - time.monotonic()

    def pause(self, reason: str, at_least: float = 0) -> None:
        waited = time.monotonic() - self._began
        if waited > self._limit:
            raise BackendError(f"{self._too_late}: {reason}")
        if waited > 1 and reason != self._told:
            self._told = reason
            self._tell(reason)
        # A scheduler is not to be asked ten times a second for an hour.
        if self._stopping.wait(max(min(5.0, 0.05 + waited / 10), min(at_least, self.left))):
            raise BackendError("the run has ended")

    def outlast(self, passing: re.Pattern[str], attempt: Callable[[], T]) -> T:
        """The attempt's result. It is made again after each BackendError that the pattern finds."""
        while True:
            try:
                return attempt()
            except BackendError as error:
                if not passing.search(reason := str(error)):
                    raise
            self.pause(reason, at_least=1)


class HostSource(Protocol):
    """`acquire` and `release` may block, and are called from several threads."""

    def acquire(self, component: Component, waiting: Waiting) -> list[Host]:
        """The hosts of a replica or of a service. Raises BackendError if there are none."""

    def lose(self, hosts: list[Host]) -> str:
        """Take hosts away without warning to the others, and say how. Their agents are then told to end."""

    def release(self, hosts: list[Host]) -> None:
        """Give back hosts whose agents have ended, and see that they are gone."""


class Backend(HostSource, Protocol):
    def __init__(self, plan: Plan, ledger: Ledger) -> None: ...

    @staticmethod
    def validate(plan: Plan) -> None:
        """Raise BadInput for what cannot run here. This contacts nothing."""

    @staticmethod
    def preflight(plan: Plan) -> None:
        """Raise BadInput if the engine or cluster would refuse the run. This starts no host."""

    @staticmethod
    def sweep(profile: Profile, run: str, entries: list[list[str]]) -> int:
        """Remove whatever that run still holds, and say how many things that was."""

    def close(self) -> None:
        """Let go of what `sweep` does not reach."""


@runtime_checkable
class RunsLaunchers(Protocol):
    """A backend on which a job's own launcher can run. That runs on the first service's host."""

    def launch(self, argv: list[str], env: dict[str, str], folder: Path) -> tuple[list[str], dict[str, str]]:
        """The launcher's words and variables, with what the backend needs in them."""

    def launchers_machines(self, waiting: Waiting) -> list[Host]:
        """A host on each other machine that the launcher has been given."""

    def beside(self, host: Host, component: Component, waiting: Waiting) -> Host:
        """Another host on the same machine, and the same network."""


def backend_named(name: str) -> type[Backend]:
    # Some take a second to import.
    backend: type[Backend] = getattr(importlib.import_module(f"{__name__}.{name}"), f"{name.title()}Backend")
    return backend
