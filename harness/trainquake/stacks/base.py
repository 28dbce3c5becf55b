"""What the controller needs to know of a way of training."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from trainquake.history.records import Records
from trainquake.host.plugins.registry import Check
from trainquake.host.protocol.terms import Terms
from trainquake.scenario.plan import Plan


class StartProblems(NamedTuple):
    """How to say that a replica did not get that far. Each follows its name."""

    not_used: str
    not_joined: str
    not_ready: str


class Stack(Protocol):
    #: Its probe adapter, and the names of its services, roles and phases.
    terms: Terms
    #: Its own, besides the common ones.
    checks: Sequence[Check]
    #: The steps that the job makes after each recovery, so that those checks see what came of it.
    steps_after_recovery: int
    start_problems: StartProblems

    def service(self, plan: Plan, name: str, address: str, port: int) -> list[str]:
        """The module of Python's that runs a service at that address, and its arguments."""

    def environment(self, plan: Plan, services: Mapping[str, str]) -> dict[str, str]:
        """The variables that a rank needs, given each service's "address:port"."""

    def warnings(self, records: Records) -> Iterable[str]:
        """What a run has shown of the job's set-up that limits its verdict."""
