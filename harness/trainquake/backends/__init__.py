"""Backends supply hosts, and nothing else: every fault is written once, against the agent."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Host:
    name: str
    #: Where the other hosts reach it.
    address: str
    #: A command that runs Python on the host, with its standard streams connected. Python's arguments follow.
    python: list[str]
    #: Whether it has a network of its own.
    isolated: bool
    #: Its interface to the other hosts.
    interface: str = "lo"
    #: Variables that its processes need.
    env: dict[str, str] = field(default_factory=dict)
    #: The socket of a pre-imported parent of the built-in workload.
    warm: str | None = None


class Backend(Protocol):
    def acquire(self, replica: int) -> Host:
        """A host for a replica or for the lighthouse. Raises BackendError if there is none."""

    def lose(self, host: Host) -> str:
        """Take a host away without warning to the others, and say how. Its agent is then told to end."""

    def close(self) -> None:
        """Give back every host."""
