"""Compares, part by part, what a healer holds with what its donor held and sent."""

from __future__ import annotations

from dataclasses import dataclass, field

from trainquake.history.layouts import digest_at, item_label, label
from trainquake.history.model import Round
from trainquake.history.timeline import Timeline

NOT_LOADED = "it was sent, and not loaded"
NOT_SENT = "it was not sent"
STALE = "what was sent is not what the donor held"


@dataclass
class Difference:
    #: The part's place in the reference layout, if it is there.
    place: int | None
    kind: str
    what: str
    cause: str


@dataclass
class Transfer:
    differences: list[Difference] = field(default_factory=list)
    #: Labels of parts, in order.
    compared: dict[str, None] = field(default_factory=dict)
    not_sent: dict[str, None] = field(default_factory=dict)
    unmatched: list[str] = field(default_factory=list)

    @property
    def not_loaded(self) -> list[Difference]:
        return [each for each in self.differences if each.cause == NOT_LOADED]

    def describe(self) -> str:
        """The first thing that was not loaded, or else the first that the optimizers needed and lack."""
        needed = (
            each for each in self.differences if each.kind in ("parameters", "optimizer", "learning rate")
        )
        if not (wrong := self.not_loaded or list(needed)):
            return ""
        others = ", ".join(each.what for each in wrong[1:5] if each.cause == wrong[0].cause)
        return f"{wrong[0].what} differs from the donor's: {wrong[0].cause}" + (
            others and f"; so too {others}"
        )


def transfer_of(run: Timeline, round_: Round) -> Transfer | None:
    """None if one of the two did not report its parts."""
    donor = run.lineage.peer_round(round_)
    if not (round_.healed and (mine := round_.healed.held) and donor and donor.sent):
        return None
    if not (theirs := donor.sent.held):
        return None
    own, sender = run.records.layouts[mine.layout], run.records.layouts[theirs.layout]
    number, sharing = round_.rank.joined.rank, run.sharing
    found, places = Transfer(unmatched=list(theirs.unmatched)), sender.places_in(own)
    in_reference = sender.places_in(sharing.references.get(number, sender))
    for index, part in enumerate(sender.parts):
        sent, place = sender.items(theirs.found, index, 1), in_reference.get(index)
        is_random = part.kind == "random state"
        was_sent = set(sent) == {"="} if is_random else bool(sent.strip("-"))
        if index not in places:
            found.unmatched += [part.owner] * was_sent
            continue
        held, wanted = own.items(mine.items, places[index]), sender.items(theirs.items, index)
        if is_random:
            # A replica may keep its own on purpose, unless all were meant to draw the same numbers.
            if was_sent and place is not None and (number, place) in sharing.alike:
                found.compared[label(part)] = None
                kept = own.parts[places[index]].owner in round_.healed.kept
                if held != wanted and kept and sharing.is_drawn_from(donor.rank, place):
                    found.differences.append(Difference(place, part.kind, label(part), NOT_LOADED))
            continue
        if part.items:
            (found.compared if was_sent else found.not_sent)[label(part)] = None
        if held == wanted:
            continue
        names, got = own.parts[places[index]].items, own.items(mine.found, places[index], 1)
        at = {name: position for position, name in enumerate(names)}
        causes: dict[str, str] = {}
        for position, name in enumerate(part.items):
            if name in at and digest_at(held, at[name]) == digest_at(wanted, position):
                continue
            # The donor's forward pass may have gone on while its state was read.
            has_what_came = name in at and got[at[name]] == "="
            cause = NOT_SENT if sent[position] == "-" else STALE if has_what_came else NOT_LOADED
            causes.setdefault(cause, name)
        for cause in (each for each in (NOT_LOADED, NOT_SENT, STALE) if each in causes):
            found.differences.append(Difference(place, part.kind, item_label(part, causes[cause]), cause))
    return found
