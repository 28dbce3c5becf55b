"""Faults of a process."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from trainquake.scenario.faults.base import Fault, LastingFault
from trainquake.scenario.values import Duration, Whole


class Kill(Fault):
    """SIGKILL."""

    fatal = True
    kind: str = "kill"


class Terminate(Fault):
    """SIGTERM, then SIGKILL after `grace`, as a scheduler preempts a job."""

    fatal = True
    kind: str = "terminate"
    grace: Duration = 10.0


class Segfault(Fault):
    """SIGSEGV, with no core file."""

    fatal = True
    kind: str = "segfault"


class Exit(Fault):
    """The rank exits at once with `code`, and cleans nothing up."""

    fatal = True
    in_rank = True
    kind: str = "exit"
    code: Annotated[Whole, Field(ge=1, le=255)] = 1


class RaiseException(Fault):
    """A RuntimeError is raised in the trainer."""

    in_rank = True
    kind: str = "exception"
    message: Annotated[str, Field(max_length=1000)] = "injected by trainquake"


class Freeze(LastingFault):
    """SIGSTOP for `duration`: heartbeats stop too."""

    kind: str = "freeze"


class GilHold(LastingFault):
    """No Python runs for `duration`, while heartbeats go on."""

    in_rank = True
    kind: str = "gil-hold"


class Oom(Fault):
    """torch's allocator runs out of memory."""

    in_rank = True
    kind: str = "oom"


class Slow(LastingFault):
    """A straggler that runs `factor` times slower for `duration`."""

    blocks = False
    kind: str = "slow"
    factor: Annotated[float, Field(gt=1, le=100)] = 4.0
