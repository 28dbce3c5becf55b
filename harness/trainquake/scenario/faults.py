"""The faults that a scenario can ask for. `injectors/` applies them."""

from __future__ import annotations

import math
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from trainquake.errors import BadInput
from trainquake.scenario.base import Model, field_name
from trainquake.scenario.targets import Target
from trainquake.scenario.values import Duration, Interval, Span, Whole, choose, one_of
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
TRIGGERS = ("at_step", "at", "every", "mtbf")
_TRANSFER_PHASE = {"donor": "sending-checkpoint", "healer": "receiving-checkpoint"}

KINDS: dict[str, type[Fault]] = {}


class Fault(Model):
    """What every fault has: a target, one trigger and perhaps a phase."""

    #: The victim is certain to die, so only a new incarnation can recover.
    fatal: ClassVar[bool] = False
    #: The probe applies it from inside a rank, so it cannot hit the lighthouse.
    in_rank: ClassVar[bool] = False

    kind: str
    target: Annotated[str, BeforeValidator(lambda value: str(Target.parse(value)))] = "random"
    phase: Annotated[str, one_of(PHASES, "phase")] | None = None
    at_step: Annotated[Whole, Field(ge=1)] | None = None
    at: Duration | None = None
    every: Interval | None = None
    mtbf: Interval | None = None
    count: Annotated[Whole, Field(ge=1)] | None = None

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
        triggers = [name for name in TRIGGERS if getattr(self, name) is not None]
        if len(triggers) != 1:
            found = f"has {listed(triggers)}" if triggers else "has no trigger"
            raise BadInput(f"{found}; give exactly one of {listed(TRIGGERS, 'or')}")
        if self.count is not None and triggers[0] in ("at_step", "at"):
            raise BadInput(f"{triggers[0]} fires once; remove count, or use every", "count")
        selector = self.aim.selector
        if selector == "lighthouse" and self.in_rank:
            fit = [kind for kind, model in KINDS.items() if not model.in_rank]
            message = f"{self.kind} acts inside a rank; the lighthouse takes {listed(fit, 'or')}"
            raise BadInput(message, "target")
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
        return 0.0

    def settings(self) -> dict[str, Any]:
        """The keys of this kind alone, as its injector reads them."""
        return self.model_dump(exclude=set(Fault.model_fields))

    def label(self, victim: str | None = None) -> str:
        return f"{self.kind}({', '.join(filter(None, (victim or self.target, self.firing_phase)))})"

    def given(self) -> dict[str, Any]:
        return {"kind": self.kind, **super().given()}


class LastingFault(Fault):
    duration: Span = 5.0

    @property
    def lasts(self) -> float:
        return math.inf if self.duration == "forever" else self.duration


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

    kind: str = "slow"
    factor: Annotated[float, Field(gt=1, le=100)] = 4.0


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

    kind: str = "collective-delay"
    delay: Interval = 0.05


def parse_fault(value: object) -> Fault:
    if isinstance(value, Fault):
        return value
    if not isinstance(value, dict):
        raise ValueError("must be a fault: a [[faults]] table, or an object such as Kill(...)")
    key = next((key for key in value if field_name(key) == "kind"), None)
    if key is None:
        raise BadInput(f"is missing; use one of: {', '.join(KINDS)}", "kind")
    try:
        kind = choose(value[key], KINDS, "kind")
    except ValueError as error:
        raise BadInput(str(error), "kind") from None
    return KINDS[kind](**{**value, key: kind})


AnyFault = Annotated[SerializeAsAny[Fault], BeforeValidator(parse_fault)]
