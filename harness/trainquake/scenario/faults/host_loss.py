"""The one fault that no host applies: the controller has the backend take the host away."""

from __future__ import annotations

from trainquake.scenario.faults.base import AnyLength, Fault, describe_keys


class HostLoss(Fault):
    """The host falls silent for good. After `duration`, the backend gives another."""

    fatal = True
    on_host = True
    kind: str = "host-loss"
    duration: AnyLength = 0.0


describe_keys(HostLoss)
