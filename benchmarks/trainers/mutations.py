"""Mistakes that both families can make, and the drawing of mistakes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from trainers.script import Leaf, Script
from trainers.trainer import Mutation


@dataclass(frozen=True)
class Candidate:
    #: No two mutations of a script have the same target.
    target: str
    weight: float
    apply: Callable[[], Mutation]


def mutate(script: Script, candidates: list[Candidate]) -> tuple[Mutation, ...]:
    (count,) = script.dice.choices((0, 1, 2), (42, 45, 13))
    made = []
    while candidates and len(made) < count:
        (chosen,) = script.dice.choices(candidates, [candidate.weight for candidate in candidates])
        candidates = [candidate for candidate in candidates if candidate.target != chosen.target]
        made.append(chosen.apply())
    return tuple(made)


def blame(leaf: Leaf, what: str) -> Mutation:
    """To name a leaf that shapes nothing does not explain a failure."""
    description = f"`{leaf.name}` {what}"
    if not leaf.matters:
        return Mutation(description)
    return Mutation(description, (leaf.name, *leaf.aliases), leaf.words)


def omissions(leaf: Leaf, weight: float, saved: str, loaded: str) -> list[Candidate]:
    """`saved` and `loaded` are the family's words for the two halves of a transfer."""

    def leave_out(of_both: bool) -> Mutation:
        leaf.load = ""
        if of_both:
            leaf.save = ""
        return blame(leaf, f"is not {saved}" if of_both else f"is {saved}, and not {loaded}")

    if not (leaf.is_mutable and leaf.save and leaf.load):
        return []
    return [Candidate(leaf.name, weight / 2, partial(leave_out, of_both)) for of_both in (True, False)]
