"""An orchestrator begins each incarnation of the lighthouse and the replicas."""

from __future__ import annotations

from typing import Protocol

from trainquake.history.events import Event
from trainquake.wire import Message


class Orchestrator(Protocol):
    def observe(self, event: Event) -> None: ...

    def tick(self, now: float) -> None:
        """Do whatever is due. The first call starts the job."""

    def will_run(self, replica: int) -> bool:
        """Whether the replica is running, or is going to be started again."""

    def wants_host_since(self, replica: int) -> float | None:
        """When it found out that the replica's host is lost. No other is asked for until it has."""
        return 0.0

    def hear(self, replica: int, node: int, message: Message) -> None:
        """A message from one of its own processes, on that host of that replica."""
        return
