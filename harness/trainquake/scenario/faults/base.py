"""What every fault has: a target, one trigger and perhaps a phase."""

from __future__ import annotations

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, PlainValidator, SerializeAsAny, model_validator

from trainquake.errors import BadInput
from trainquake.scenario.base import field_name
from trainquake.scenario.faults.trigger import Trigger
from trainquake.scenario.targets import Target
from trainquake.scenario.values import choose, one_of, parse_duration, positive, slug
from trainquake.words import listed

PHASES = (
    "before-quorum",
    "before-allreduce",
    "before-commit",
    "after-commit",
    "reconfigure",
    "sending-checkpoint",
    "receiving-checkpoint",
)
_TRANSFER_PHASE = {"donor": "sending-checkpoint", "healer": "receiving-checkpoint"}

KINDS: dict[str, type[Fault]] = {}


def parse_span(value: object) -> float | str:
    word = slug(value).replace("-", "") if isinstance(value, str) else "forever" if value == math.inf else ""
    return word if word in ("forever", "trace") else parse_duration(value)


def _positive_span(value: object) -> float | str:
    span = parse_span(value)
    return span if isinstance(span, str) else positive(span)


#: "trace" stands for the length of each outage in the trace. The plan fills it in.
Span = float | Literal["forever", "trace"]
FaultSpan = Annotated[Span, PlainValidator(_positive_span)]


class Fault(Trigger):
    #: The victim is certain to die, so only a new incarnation can recover.
    fatal: ClassVar[bool] = False
    #: The probe applies it from inside a rank, so it cannot hit the lighthouse.
    in_rank: ClassVar[bool] = False
    #: It is aimed at the victim's host, and so at every incarnation there.
    on_host: ClassVar[bool] = False
    #: While it lasts, the victim cannot do its work at all.
    blocks: ClassVar[bool] = True
    #: What a host must offer: see `backends/abilities.py`.
    needs: ClassVar[str] = ""

    kind: str
    target: Annotated[str, BeforeValidator(lambda value: str(Target.parse(value)))] = "random"
    phase: Annotated[str, one_of(PHASES, "phase")] | None = None

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if not cls.model_fields["kind"].is_required():
            KINDS[cls.model_fields["kind"].default] = cls

    @classmethod
    def _unknown(cls, name: str) -> str:
        owners = [kind for kind, model in KINDS.items() if name in model.model_fields]
        if owners:
            return f"{cls.model_fields['kind'].default} takes no {name}; it belongs to {listed(owners)}"
        return super()._unknown(name)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if KINDS.get(self.kind) is not type(self):
            raise BadInput("is set by the class; use Kill(...), Freeze(...) and so on", "kind")
        selector = self.aim.selector
        if selector == "lighthouse" and self.in_rank:
            fit = [kind for kind, model in KINDS.items() if not model.in_rank and kind != "mix"]
            raise BadInput(
                f"{self.kind} acts inside a rank; the lighthouse takes {listed(fit, 'or')}", "target"
            )
        if self.on_host and self.aim.rank is not None:
            raise BadInput(f"{self.kind} hits a whole host; leave out the rank", "target")
        for key in ("burst", "trace"):
            if getattr(self, key) is not None and selector != "random":
                raise BadInput(f"{key} picks the victims; leave out the target", "target")
        if getattr(self, "duration", None) == "trace" and self.trace is None:
            raise BadInput('can be "trace" only if the trigger is a trace', "duration")
        for role, phase in _TRANSFER_PHASE.items():
            if self.phase == phase and selector in (*_TRANSFER_PHASE, "random") and selector != role:
                raise BadInput(f'only a {role} reaches {phase}; write target = "{role}"', "target")
            if selector == role and self.phase == "before-quorum":
                raise BadInput(f"nobody is a {role} until the quorum has formed; try {phase}", "phase")
        return self

    @property
    def aim(self) -> Target:
        return Target.parse(self.target)

    @property
    def firing_phase(self) -> str | None:
        """The phase, which for a donor or a healer is the transfer unless the user says otherwise."""
        return self.phase or _TRANSFER_PHASE.get(self.aim.selector)

    @property
    def lasts(self) -> float:
        """Seconds in force: 0 for an instant fault, infinity for one that never ends."""
        duration = getattr(self, "duration", 0.0)
        return math.inf if isinstance(duration, str) else duration

    @property
    def choices(self) -> list[tuple[Fault, float]]:
        """The faults that an occurrence may be, each with its weight."""
        return [(self, 1.0)]

    def settings(self) -> dict[str, Any]:
        """The keys of this kind alone, as its injector reads them."""
        return self.model_dump(exclude=set(Fault.model_fields))

    def label(self, victim: str | None = None) -> str:
        return f"{self.kind}({', '.join(filter(None, (victim or self.target, self.firing_phase)))})"

    def given(self) -> dict[str, Any]:
        return {"kind": self.kind, **super().given()}


class LastingFault(Fault):
    duration: FaultSpan = 5.0


def kind_of(table: dict[str, Any]) -> type[Fault]:
    names = {field_name(key): value for key, value in table.items()}
    if "kind" not in names and "mix" not in names:
        raise BadInput(f"is missing; use one of: {', '.join(KINDS)}", "kind")
    try:
        return KINDS[choose(names.get("kind", "mix"), KINDS, "kind")]
    except ValueError as error:
        raise BadInput(str(error), "kind") from None


def parse_fault(value: object) -> Fault:
    if isinstance(value, Fault):
        return value
    if not isinstance(value, dict):
        raise ValueError("must be a fault: a [[faults]] table, or an object such as Kill(...)")
    return kind_of(value)(**{key: each for key, each in value.items() if field_name(key) != "kind"})


AnyFault = Annotated[SerializeAsAny[Fault], BeforeValidator(parse_fault)]
