"""Faults of a process group, and faults inside RCCL or NCCL."""

from __future__ import annotations

from typing import Annotated

from trainquake.injectors.rccl import OPERATIONS
from trainquake.scenario.faults.base import Fault, FaultSpan, LastingFault
from trainquake.scenario.values import Interval, one_of


class CollectiveFault(Fault):
    in_rank = True
    group: Annotated[str, one_of(("replicas", "ranks"), "group")] = "replicas"


class CollectiveAbort(CollectiveFault):
    """The process group is aborted."""

    kind: str = "collective-abort"


class CollectiveError(CollectiveFault):
    """One collective raises an error."""

    kind: str = "collective-error"


class CollectiveHang(CollectiveFault, LastingFault):
    """Collectives block for `duration`."""

    kind: str = "collective-hang"


class CollectiveDelay(CollectiveFault, LastingFault):
    """For `duration`, each collective starts `delay` late."""

    blocks = False
    kind: str = "collective-delay"
    delay: Interval = 0.05


class RcclFault(Fault):
    in_rank = True
    needs = "rccl"
    operation: Annotated[str, one_of(OPERATIONS, "operation")] = "any"


class RcclError(RcclFault):
    """One call of RCCL or NCCL returns an error."""

    kind: str = "rccl-error"


class RcclAsyncError(RcclFault):
    """A communicator reports an asynchronous error, until it is aborted."""

    kind: str = "rccl-async-error"


class RcclHang(RcclFault, LastingFault):
    """One call hangs until its communicator is aborted, or at most for `duration`."""

    kind: str = "rccl-hang"
    duration: FaultSpan = 600.0


class RcclDelay(RcclFault, LastingFault):
    """For `duration`, each call starts `delay` late."""

    blocks = False
    kind: str = "rccl-delay"
    delay: Interval = 0.05
