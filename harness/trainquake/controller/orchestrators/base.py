"""What the controller asks of an orchestrator."""

from __future__ import annotations

from typing import Protocol

from trainquake.history.events import Event
from trainquake.host.protocol import Component
from trainquake.host.protocol.messages import FromDaemon


class Orchestrator(Protocol):
    def observe(self, event: Event) -> None: ...

    def tick(self, now: float) -> None:
        """Do whatever is due. The first call starts the job."""

    def will_run(self, component: Component) -> bool:
        """Whether a replica or a service is running, or is going to be started again."""

    def wants_host_since(self, component: Component) -> float | None:
        """When it found out that its host is lost. No other is asked for until it has."""
        return 0.0

    def handle(self, component: Component, node: int, message: FromDaemon) -> None:
        """A message from one of its own processes, on that host."""
        return

    def start_problem(self, is_late: bool) -> str:
        """Why the job cannot start, if it knows. `is_late` is whether the time for that is up."""
        return ""

    def has_finished(self, before: float) -> bool:
        """Whether the job is over, and its hosts may go with it. A crash counts if it came before then."""
        return False
