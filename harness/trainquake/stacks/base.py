"""What the controller needs to know of a way of training."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from trainquake.history.events import Event, Exited, Ready
from trainquake.history.model import Attempt
from trainquake.history.records import Records
from trainquake.host.plugins.registry import Check
from trainquake.host.protocol.terms import Terms
from trainquake.scenario.models import Job
from trainquake.scenario.plan import Plan
from trainquake.stacks.search import SearchRules


class StartProblems(NamedTuple):
    """How to say that a replica did not get that far. Each follows its name."""

    not_used: str
    not_joined: str
    not_ready: str


class Mismatch(NamedTuple):
    """How a command differs from the job that its scenario was written for."""

    key: str
    problem: str


class JobDeath(NamedTuple):
    detail: str
    #: The attempt whose log best explains it.
    culprit: Attempt


class EndRules(Protocol):
    """How a job ends by itself."""

    #: Whether the job can be over once one replica has finished, while others still run.
    leaves_replicas_behind: bool

    def was_killed(self, records: Records, ended: Exited) -> bool:
        """Whether a fatal fault led to that exit, whatever its status."""

    def has_finished(self, attempt: Attempt) -> bool:
        """Whether a replica whose processes all exited with status 0 has done its work."""

    def death(self, attempts: Sequence[Attempt], step: int) -> JobDeath:
        """What became of a job of which no replica has finished, and none will run again."""

    def may_pause(self, job: Job) -> bool:
        """Whether it may make no step for as long as a start takes, as when it saves or evaluates."""


class Stack(Protocol):
    #: Its probe adapter, and the names of its services, roles and phases.
    terms: Terms
    #: Its own, besides the common ones.
    checks: Sequence[Check]
    #: The steps that the job makes after each recovery, so that those checks see what came of it.
    steps_after_recovery: int
    start_problems: StartProblems
    endings: EndRules
    #: Whether a job recovers only from its checkpoints. They are then always watched, and searched too.
    needs_checkpoints: bool

    def service(self, plan: Plan, name: str, address: str, port: int) -> list[str]:
        """The module of Python's that runs a service at that address, and its arguments."""

    def environment(self, plan: Plan, services: Mapping[str, str]) -> dict[str, str]:
        """The variables that a rank needs, given each service's "address:port"."""

    def world(self, job: Job, replica: int) -> Sequence[int]:
        """The replicas whose ranks meet in one rendezvous with this one's. The first hosts it."""

    def command_variables(self, node: int, nodes: int) -> dict[str, int]:
        """What tells a command that it runs on that node of its rendezvous."""

    def mismatch(self, records: Records, ready: Ready) -> Mismatch | None:
        """What a command's rank has shown, as it starts, that its scenario does not fit."""

    def name_replicas(self, plan: Plan, replicas: Sequence[int]) -> str:
        """Such as "replicas 0 and 1"."""

    def announce(self, event: Event) -> str:
        """The line of progress, if any, for the start of the fault clock or for a resume."""

    def search_rules(self, job: Job) -> SearchRules:
        """Which faults the job should survive."""

    def warnings(self, records: Records) -> Iterable[str]:
        """What a run has shown of the job's set-up that limits its verdict."""


def torchrun_variables(node: int, nodes: int) -> dict[str, int]:
    """Both for a script that is one rank, and for a torchrun that starts the node's ranks."""
    variables = {"RANK": node, "LOCAL_RANK": 0, "WORLD_SIZE": nodes}
    if nodes > 1:
        variables |= {"PET_NNODES": nodes, "PET_NODE_RANK": node}
    return variables
