"""Faults of a host and its hardware."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field, PlainValidator

from trainquake.scenario.faults.base import Fault, LastingFault, Span, parse_span
from trainquake.scenario.values import Whole, one_of


class HostLoss(Fault):
    """The host falls silent for good. After `duration`, the backend gives another."""

    fatal = True
    on_host = True
    kind: str = "host-loss"
    duration: Annotated[Span, PlainValidator(parse_span)] = 0.0


class BitFlip(Fault):
    """One bit of a parameter or a gradient flips, silently."""

    in_rank = True
    kind: str = "bit-flip"
    tensor: Annotated[str, one_of(("parameter", "gradient"), "tensor")] = "parameter"
    #: Counted from the least significant. The default is the highest of the mantissa.
    bit: Annotated[Whole, Field(ge=0, le=63)] | None = None


class GpuError(Fault):
    """A kernel fails, and spoils the rank's GPU context."""

    in_rank = True
    needs = "gpu"
    kind: str = "gpu-error"


class GpuHang(LastingFault):
    """A kernel blocks the trainer's stream for `duration`."""

    in_rank = True
    needs = "gpu"
    kind: str = "gpu-hang"
