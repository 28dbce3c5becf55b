"""An orchestrator begins each incarnation of the lighthouse and the replicas."""

from __future__ import annotations

from typing import Protocol

from trainquake.history.events import Event


class Launcher(Protocol):
    """What the runner lets an orchestrator do."""

    def has_host(self, replica: int) -> bool: ...

    def spawn(self, replica: int, incarnation: int) -> int:
        """Start an incarnation. Returns how many processes will report an exit."""

    def stop(self, replica: int, incarnation: int) -> None: ...


class Orchestrator(Protocol):
    def observe(self, event: Event) -> None: ...

    def tick(self, now: float) -> None:
        """Do whatever is due. The first call starts the job."""

    def will_run(self, replica: int) -> bool:
        """Whether the replica is running, or is going to be started again."""
