"""A weighted mix of kinds under one trigger."""

from __future__ import annotations

import functools
import math
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from trainquake.errors import BadInput
from trainquake.scenario.base import field_name
from trainquake.scenario.faults.base import Fault, FaultLength
from trainquake.scenario.faults.kinds import KINDS, kind_of, parse_fault
from trainquake.scenario.faults.trigger import Trigger
from trainquake.scenario.values import brief, choose, one_of

#: The 419 unexpected interruptions of Llama 3's pre-training (arXiv 2407.21783, table 5), by cause.
#: The kinds are our reading of each cause: one for a job on GPUs, and one that runs anywhere.
LLAMA3 = (
    ("GPU", 148, "gpu-error", "kill"),
    ("GPU HBM", 72, "gpu-error", "kill"),
    ("software", 54, "exception", "exception"),
    ("switch or cable", 35, "partition", "partition"),
    ("host maintenance", 32, "host-loss", "host-loss"),
    ("GPU SRAM", 19, "gpu-error", "kill"),
    ("GPU system processor", 17, "gpu-hang", "gil-hold"),
    ("NIC", 7, "link-down", "link-down"),
    ("NCCL watchdog", 7, "rccl-hang", "collective-hang"),
    ("silent data corruption", 6, "bit-flip", "bit-flip"),
    ("GPU thermal", 6, "slow", "slow"),
    ("SSD", 3, "host-loss", "host-loss"),
    ("power supply", 3, "host-loss", "host-loss"),
    ("chassis", 2, "host-loss", "host-loss"),
    ("IO board", 2, "host-loss", "host-loss"),
    ("dependency", 2, "exception", "exception"),
    ("CPU", 2, "host-loss", "host-loss"),
    ("system memory", 2, "segfault", "segfault"),
)
_READY = {
    "llama3-gpu": [(on_gpus, count) for _, count, on_gpus, _ in LLAMA3],
    "llama3": [(anywhere, count) for _, count, _, anywhere in LLAMA3],
}
_MOST_MEMBERS = 100


class Mix(Fault):
    """Each occurrence is one of several kinds, chosen by weight.

    Args:
        mix: The kinds with their weights, as in `{"kill": 3, "freeze": 1}`; or a list of tables, each with a
            `kind`, a `weight` and that kind's own keys; or the name of a ready mix, such as "llama3".
        without: Kinds to leave out of a ready mix.
        duration: For the members that take one and give none.
        target, phase, at_step, at, every, mtbf, per_node_day, trace: As for any fault, such as `Kill`.
    """

    kind: str = "mix"
    #: Each member's own keys, and its `weight`.
    mix: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=_MOST_MEMBERS)]
    without: list[Annotated[str, one_of(KINDS, "kind")]] = Field(default_factory=list)
    #: For the members that take one and give none.
    duration: FaultLength | None = None

    @field_validator(
        "mix", mode="before", json_schema_input_type=str | dict[str, float] | list[dict[str, Any]]
    )
    @classmethod
    def _spelled_out(cls, value: object) -> object:
        if isinstance(value, str):
            rows = _READY[choose(value, _READY, "ready mix")]
            value = {kind: sum(count for each, count in rows if each == kind) for kind, _ in rows}
        if isinstance(value, dict):
            return [{"kind": kind, "weight": weight} for kind, weight in value.items()]
        return value

    @model_validator(mode="after")
    def _has_members(self) -> Self:
        if not self.choices:
            raise BadInput("leaves nothing in the mix", "without")
        return self

    @functools.cached_property
    def choices(self) -> list[tuple[Fault, float]]:
        found = []
        for index, member in enumerate(self.mix):
            try:
                fault, weight = self._member({field_name(key): value for key, value in member.items()})
            except BadInput as error:
                problems = [(f"mix[{index}].{key}".rstrip("."), text) for key, text in error.problems]
                raise BadInput(problems=problems) from None
            if weight and fault.kind not in self.without:
                found.append((fault, weight))
        return found

    def _member(self, own: dict[str, Any]) -> tuple[Fault, float]:
        weight, model = own.pop("weight", 1), kind_of(own)
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise BadInput(f"must be a number from 0 up, not {brief(weight)}", "weight")
        if model is Mix:
            raise BadInput("a mix cannot hold another", "kind")
        for key in own.keys() & Trigger.model_fields.keys():
            raise BadInput("belongs to the whole mix; move it up", key)
        shared = self.model_dump(
            include={*Fault.model_fields, "duration"} & set(model.model_fields), exclude_none=True
        )
        return parse_fault(shared | own), weight
