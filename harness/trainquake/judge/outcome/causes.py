"""The suspects for a repair: where a resumed job differs from a fault-free run at the same point."""

from __future__ import annotations

from typing import NamedTuple

from trainquake.history.resumes import resumes
from trainquake.history.timeline import Timeline
from trainquake.judge.state.comparison import LIKE_WEIGHTS, NUMBER, HeldState, Pairing, kind_of

#: A trainer works these out from other state, so they are effects more often than causes.
_EFFECTS = ("learning rate", "random state")


class Suspects(NamedTuple):
    """Each has names, the likeliest first."""

    #: What the job carries from step to step, and what it works out anew on its way into each.
    carried: list[str]
    derived: list[str]
    #: Numbers that a run with no fault never changes, such as the step that this start began at.
    constant: list[str]


def suspects(resumed: Timeline, fault_free: Timeline) -> Suspects:
    """`fault_free` has reported what it held at its start, and after each step that was resumed from."""
    held = {
        (rank.label, event.moment, event.step): HeldState.of(fault_free, event.held)
        for rank in fault_free.records.ranks
        for _, event in rank.holdings
        if event.held
    }
    ranked: dict[str, tuple[int, bool, bool, bool]] = {}
    for resume in resumes(resumed):
        rank, step = resume.rank.label, resume.event.step
        right, initial = held.get((rank, "step", step)), held.get((rank, "step", 0))
        if right is None or initial is None:
            continue
        own, at_first = HeldState.of(resumed, resume.event.held), initial.by_name()
        at_the_top = held.get((rank, "loop top", step), right).by_name()
        for difference in Pairing(own, [right]).differences():
            name, first = difference.name, at_first.get(difference.name)
            is_derived = at_the_top.get(name) != difference.other and difference.kind != "random state"
            # A batch is made anew. A counter may be stepped at the top of the loop.
            if is_derived and difference.kind not in (NUMBER, "scheduler"):
                continue
            is_constant = difference.kind == NUMBER and first == difference.other
            group = 2 if is_constant and not name.endswith(".training") else int(is_derived)
            ranked.setdefault(
                name, (group, first is None, difference.kind in _EFFECTS, first != difference.own)
            )
        for name, value in right.variables.items():
            # The job makes it late, and has yet to.
            if name not in own.variables and kind_of(value) == LIKE_WEIGHTS:
                ranked.setdefault(name, (0, True, True, True))
    names = sorted(ranked, key=ranked.__getitem__)
    return Suspects(*([name for name in names if ranked[name][0] == group] for group in range(3)))
