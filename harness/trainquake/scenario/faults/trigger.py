"""The keys of a fault that say when it falls due."""

from __future__ import annotations

from typing import Annotated, Self

from pydantic import Field, model_validator

from trainquake.errors import BadInput
from trainquake.scenario.base import Model
from trainquake.scenario.values import Count, Duration, Interval, Share, Text, Unit, one_of
from trainquake.words import listed

_RANDOM = ("mtbf", "per_node_day")
_REPEATING = ("every", *_RANDOM, "trace")
TRIGGERS = ("at_step", "at", *_REPEATING)
AFTER_RECOVERY, DURING_RECOVERY = "after-recovery", "during-recovery"
#: The triggers that each of the other keys goes with.
_GOES_WITH = {
    "when": ("at_step",),
    "count": _REPEATING,
    "nodes": ("per_node_day", "trace"),
    "trace_unit": ("trace",),
    "trace_dates": ("trace",),
    "burst": ("at_step", "at", "every", *_RANDOM),
    "burst_within": ("at", "every", *_RANDOM),
    "burst_chance": ("every", *_RANDOM),
}


class Trigger(Model):
    at_step: Count | None = None
    at: Duration | None = None
    every: Interval | None = None
    mtbf: Interval | None = None
    per_node_day: Annotated[float, Field(gt=0, le=1e6)] | None = None
    trace: Text | None = None

    #: Also wait until the job has recovered from the entries above, or until the one above has landed.
    when: Annotated[str, one_of((AFTER_RECOVERY, DURING_RECOVERY), "condition")] | None = None
    count: Count | None = None
    nodes: Annotated[Count, Field(le=10**7)] | None = None
    trace_unit: Unit | None = None
    trace_dates: Annotated[str, one_of(("day-first", "month-first"), "order")] | None = None
    burst: Count | None = None
    burst_within: Duration | None = None
    burst_chance: Share | None = None

    @model_validator(mode="after")
    def _one_trigger(self) -> Self:
        given = [name for name in TRIGGERS if getattr(self, name) is not None]
        if len(given) != 1:
            found = f"has {listed(given)}" if given else "has no trigger"
            raise BadInput(f"{found}; give exactly one of {listed(TRIGGERS, 'or')}")
        for key, triggers in _GOES_WITH.items():
            if getattr(self, key) is None:
                continue
            if given[0] not in triggers:
                raise BadInput(
                    f"does not go with {given[0]}; remove it, or use {listed(triggers, 'or')}", key
                )
            if key.startswith("burst") and self.burst is None:
                raise BadInput("needs burst, the number of replicas that are hit together", key)
        if self.per_node_day is not None and self.nodes is None:
            raise BadInput("is missing; per_node_day needs the size of the cluster to stand in for", "nodes")
        return self

    @property
    def mean_gap(self) -> float | None:
        """The mean time between failures, of the whole cluster."""
        return 86400 / (self.per_node_day * self.nodes) if self.per_node_day and self.nodes else self.mtbf
