"""What every fault has: a target, one trigger and perhaps a phase."""

from __future__ import annotations

import inspect
import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import PlainValidator, model_validator

from trainquake.errors import BadInput
from trainquake.host.adapters import TERMS
from trainquake.host.protocol.terms import FILE_PHASES, LOADING
from trainquake.scenario.faults.trigger import Trigger
from trainquake.scenario.targets import Target
from trainquake.scenario.values import Count, one_of, parse_duration, parsed_by, positive, slug
from trainquake.words import listed

PHASES = {phase.name: phase for terms in TERMS.values() for phase in terms.phases}
_PHASE_OF_ROLE = {phase.role: phase for phase in PHASES.values() if phase.role}
_BEFORE_ANY_ROLE = [terms.before_step for terms in TERMS.values()]


_SHARED_KEYS = """\
    target: Whom it hits, such as "replica:2", "replica:2/rank:1", "all" or "random", which is the default.
    phase: Where in the step it lands, such as "before-allreduce". The default is a seeded moment.
    file_operation: At the phase "saving" or "loading", the number of the operation that it comes before.
    at_step, at, every, mtbf, per_node_day, trace: When it fires. Give exactly one; see docs/scenarios.md.
    when: With `at_step`, also wait for "after-recovery" or "during-recovery" of the faults above it.
    count, nodes, trace_unit, trace_dates, burst, burst_within, burst_chance: See docs/schedules.md.
"""


def parse_length(value: object) -> float | str:
    word = slug(value).replace("-", "") if isinstance(value, str) else "forever" if value == math.inf else ""
    return word if word in ("forever", "trace") else parse_duration(value)


def _positive_length(value: object) -> float | str:
    span = parse_length(value)
    return span if isinstance(span, str) else positive(span)


#: "trace" stands for the length of each outage in the trace. The plan fills it in.
Length = float | Literal["forever", "trace"]
FaultLength = Annotated[Length, PlainValidator(_positive_length, json_schema_input_type=float | str)]
AnyLength = Annotated[Length, PlainValidator(parse_length, json_schema_input_type=float | str)]


class Fault(Trigger):
    #: The victim is certain to die, so only a new attempt can recover.
    fatal: ClassVar[bool] = False
    #: The probe applies it from inside a rank, so it cannot hit a service.
    in_rank: ClassVar[bool] = False
    #: It is aimed at the victim's host, and so at every attempt there.
    on_host: ClassVar[bool] = False
    #: While it lasts, the victim cannot do its work at all.
    blocks: ClassVar[bool] = True
    #: What a host must offer: see `backends/abilities.py`.
    needs: ClassVar[str] = ""

    #: For a user's own kind, the file that declares it.
    plugin: ClassVar[str] = ""

    kind: str
    target: Annotated[str, parsed_by(lambda value: str(Target.parse(value)), str | list[str])] = "random"
    phase: Annotated[str, one_of(PHASES, "phase")] | None = None
    file_operation: Count | None = None

    @classmethod
    def _unknown(cls, name: str) -> str:
        if cls.plugin:
            lasting = "a fault takes one only if its function yields its proof, and then undoes itself"
            return lasting if name == "duration" else super()._unknown(name)
        owners = [kind for kind, model in BUILT_IN.items() if name in model.model_fields]
        if owners:
            return f"{cls.model_fields['kind'].default} takes no {name}; it belongs to {listed(owners)}"
        return super()._unknown(name)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kind != type(self).model_fields["kind"].default:
            raise BadInput("is set by the class; use Kill(...), Freeze(...) and so on", "kind")
        selector = self.aim.selector
        if self.aim.service and self.in_rank:
            fit = [kind for kind, model in BUILT_IN.items() if not model.in_rank and kind != "mix"]
            raise BadInput(
                f"{self.kind} acts inside a rank; the {selector} takes {listed(fit, 'or')}", "target"
            )
        if self.on_host and self.aim.is_one_rank:
            raise BadInput(f"{self.kind} hits a whole host; leave out the rank", "target")
        if self.file_operation and self.phase not in FILE_PHASES:
            raise BadInput('needs phase = "saving" or "loading"', "file_operation")
        if self.in_rank and self.phase in FILE_PHASES:
            raise BadInput(
                f"{self.kind} acts between a rank's steps, and cannot land at {self.phase}", "phase"
            )
        if self.aim.service and self.needs == "storage":
            raise BadInput(f"the {selector} writes no checkpoints; aim at a replica", "target")
        if self.kind == "power-loss" and self.aim.is_one_rank:
            raise BadInput("power-loss hits a whole host; leave out the rank", "target")
        if self.kind == "disk-full" and self.phase == LOADING:
            raise BadInput("a full disk can still be read; use disk-error", "phase")
        for key in ("burst", "trace"):
            if getattr(self, key) is not None and selector != "random":
                raise BadInput(f"{key} picks the victims; leave out the target", "target")
        if getattr(self, "duration", None) == "trace" and self.trace is None:
            raise BadInput('can be "trace" only if the trigger is a trace', "duration")
        only_for = PHASES[self.phase].role if self.phase else ""
        if only_for and selector != only_for and selector in (*_PHASE_OF_ROLE, "random"):
            raise BadInput(f'only a {only_for} reaches {self.phase}; write target = "{only_for}"', "target")
        if selector in _PHASE_OF_ROLE and self.phase in _BEFORE_ANY_ROLE:
            usual = _PHASE_OF_ROLE[selector].name
            raise BadInput(f"nobody is a {selector} yet at {self.phase}; try {usual}", "phase")
        return self

    @property
    def aim(self) -> Target:
        return Target.parse(self.target)

    @property
    def firing_phase(self) -> str | None:
        """The phase at which it fires: its own, or else that of its target's role."""
        phase = PHASES[self.phase] if self.phase else _PHASE_OF_ROLE.get(self.aim.selector)
        return phase.name if phase else None

    @property
    def lasts(self) -> float:
        """Seconds in force: 0 for an instant fault, infinity for one that never ends."""
        duration = getattr(self, "duration", 0.0)
        return math.inf if isinstance(duration, str) else duration

    @property
    def choices(self) -> list[tuple[Fault, float]]:
        """The faults that an occurrence may be, each with its weight."""
        return [(self, 1.0)]

    @property
    def needs_file_operations(self) -> bool:
        return self.needs == "storage" or self.phase in FILE_PHASES

    @property
    def hits_writers(self) -> bool:
        """Whether it lands only on a host that writes checkpoints, which may be one of many."""
        return self.needs == "storage" and not self.fatal

    def settings(self) -> dict[str, Any]:
        """The keys of this kind alone, as its injector reads them."""
        return self.model_dump(exclude=set(Fault.model_fields))

    def label(self, victim: str | None = None) -> str:
        return f"{self.kind}({', '.join(filter(None, (victim or self.target, self.firing_phase)))})"

    def given(self) -> dict[str, Any]:
        return {"kind": self.kind, **super().given()}


#: The models of trainquake's own kinds, in order.
BUILT_IN: dict[str, type[Fault]] = {}


def describe_keys(model: type[Fault]) -> None:
    """Add the arguments to a model's docstring."""
    own = [
        f"    {name}: Required." if field.is_required() else f"    {name}: By default {field.default!r}."
        for name, field in model.model_fields.items()
        if name not in Fault.model_fields
    ]
    model.__doc__ = "\n".join([inspect.cleandoc(model.__doc__ or ""), "", "Args:", *own, _SHARED_KEYS])
