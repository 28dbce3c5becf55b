"""The one comparison of state. Who is compared with whom is up to each check, as a `Pairing`.

It says what differs and how that came about. It does not say whether that matters.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainquake.history import events as ev
from trainquake.history.layouts import PartIndex, digest_at, name_of
from trainquake.history.model import Round
from trainquake.history.timeline import Timeline
from trainquake.host.protocol import DATA, NUMBERS, WEIGHTS, combined
from trainquake.judge import wording
from trainquake.judge.anomaly import Anomaly

#: The kinds of variables. Those of parts are in `events.Part`.
NUMBER, TENSORS, LIKE_WEIGHTS = "number", "variable tensors", "variable weights"
#: What an update is computed from, besides the weights. It may act long after a short test has ended.
DRIVES_UPDATES = ("optimizer", "outer optimizer", "scheduler", "gradient scaler")
#: The most telling comes first.
_LADDER = ("not loaded", "stale", "absent", "unknown")


@dataclass
class HeldState:
    """All that one rank held at one moment."""

    layout: PartIndex
    #: Of each part.
    digests: list[str]
    #: As in `events.Held`, as far as they were reported.
    items: str = ""
    found: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    found_variables: Sequence[str] = ()

    @classmethod
    def of(cls, run: Timeline, held: ev.Held) -> HeldState:
        layout = run.records.layouts[held.layout]
        digests = [combined(layout.items(held.items, index)) for index in range(len(layout.parts))]
        return cls(layout, digests, held.items, held.found, held.variables, held.found_variables)

    @classmethod
    def after(cls, run: Timeline, round_: Round | None) -> HeldState | None:
        """As the optimizer had stepped in that round, which is before a scheduler or an EMA does."""
        if round_ is None or (digest := round_.digest) is None or digest.layout is None:
            return None
        layout = run.records.layouts[digest.layout]
        digests = [digest_at(digest.parts, index) for index in range(len(layout.parts))]
        return cls(layout, digests, digest.items, variables=digest.variables or {})

    def by_name(self) -> dict[str, str]:
        return dict(zip(map(name_of, self.layout.parts), self.digests, strict=True)) | self.variables


@dataclass
class Difference:
    #: As an experiment knows it, and the object or variable that it belongs to.
    name: str
    owner: str
    kind: str
    #: The first tensor or value that differs, as a sentence names it.
    what: str
    #: Their digests, or their values.
    own: str
    other: str
    cause: str = ""
    #: Whether the state dict that was loaded has another value under this one's own name.
    is_in_the_state_dict: bool = False

    def anomaly(self, kind: str, t: float, step: int, who: str, **facts: Any) -> Anomaly:
        return Anomaly(
            kind, t, step, who, self.owner, self.kind, self.cause, facts={"what": self.what, **facts}
        )


@dataclass
class Pairing:
    own: HeldState
    #: What it should be. A part is right if any of these has it alike.
    others: Sequence[HeldState]
    #: More that it may be, such as another rank's save. These alone prove no difference.
    alternatives: Sequence[HeldState] = ()

    def compared(self, but_for: str = "") -> list[str]:
        """The labels of the parts that both sides have, but for those of one kind."""
        shared = {index for other in self.others for index in self.own.layout.places_in(other.layout)}
        parts = (self.own.layout.parts[index] for index in sorted(shared))
        return [
            wording.label(part.owner, part.kind, part.group)
            for part in parts
            if part.items and part.kind != but_for
        ]

    def differences(self) -> Iterator[Difference]:
        own = self.own
        for index, digest in enumerate(own.digests):
            others, alternatives = (
                self._counterparts(index, states) for states in (self.others, self.alternatives)
            )
            if others and all(other.digests[at] != digest for other, at in (*others, *alternatives)):
                found = [_of_a_part(own, index, other, at) for other, at in (*others, *alternatives)]
                yield min(found, key=lambda difference: _LADDER.index(difference.cause))
        for name, value in own.variables.items():
            holders = [other for other in self.others if name in other.variables]
            if holders and all(
                other.variables.get(name) != value for other in (*holders, *self.alternatives)
            ):
                kind = kind_of(holders[0].variables[name])
                # A number may have been stored under any other name.
                unseen = "absent" if kind != NUMBER and any(other.found for other in holders) else "unknown"
                cause = "not loaded" if any(name in other.found_variables for other in holders) else unseen
                yield Difference(name, name, kind, f"`{name}`", value, holders[0].variables[name], cause)

    def _counterparts(self, index: int, states: Sequence[HeldState]) -> list[tuple[HeldState, int]]:
        pairs = ((other, self.own.layout.places_in(other.layout).get(index)) for other in states)
        return [(other, at) for other, at in pairs if at is not None]


def kind_of(value: str) -> str:
    """Of a variable."""
    return LIKE_WEIGHTS if value.startswith(WEIGHTS) else TENSORS if value.startswith(DATA) else NUMBER


def as_number(value: str) -> float | None:
    """None for a flag, for None, and for a digest."""
    is_a_digest = value.startswith((NUMBERS, DATA, WEIGHTS))
    if is_a_digest or value in ("True", "False", "None") or "j" in value or "'" in value:
        return None
    return float(value)


def distance(value: str, other: str) -> int:
    """From one whole number to another, and 0 for any other values."""
    return int(other) - int(value) if all(each.lstrip("-").isdigit() for each in (value, other)) else 0


def _of_a_part(own: HeldState, index: int, other: HeldState, at: int) -> Difference:
    part, names = other.layout.parts[at], own.layout.parts[index].items
    whole = wording.label(part.owner, part.kind, part.group)
    found = Difference(
        name_of(part), part.owner, part.kind, whole, own.digests[index], other.digests[at], "unknown"
    )
    if not (other.items and (own.items or not names)):
        return found
    held, wanted = own.layout.items(own.items, index), other.layout.items(other.items, at)
    came, went = own.layout.items(own.found, index, 1), other.layout.items(other.found, at, 1)
    if part.kind == "random state":
        # Its items are one state, and most of them are the same in any generator.
        found.cause = "unknown" if not went else "not loaded" if set(went) == {"="} else "absent"
        return found
    found.is_in_the_state_dict = "~" in came
    positions, causes = {name: position for position, name in enumerate(names)}, dict[str, str]()
    for position, name in enumerate(part.items):
        mine = positions.get(name)
        if name.endswith(".step") and went[position : position + 1] == "=" and "-" in went:
            # A job's own count of steps looks like that of an optimizer which it never saved.
            continue
        if mine is None or digest_at(held, mine) != digest_at(wanted, position):
            has_what_came = came[mine] == "=" if came and mine is not None else None
            causes.setdefault(_cause(went[position : position + 1], has_what_came), name)
    for cause in (cause for cause in _LADDER if cause in causes):
        found.cause, found.what = cause, wording.item_label(part.owner, part.kind, causes[cause])
        break
    return found


def _cause(went: str, has_what_came: bool | None) -> str:
    """`went` says whether the state dict had the item as it was held, with another value, or not at all."""
    if went in ("", "-"):
        return "absent" if went else "unknown"
    is_stale = went == "~" if has_what_came is None else has_what_came
    return "stale" if is_stale else "not loaded"
