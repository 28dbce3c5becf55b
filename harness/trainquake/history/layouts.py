"""Reads digests by the parts that they are of, and pairs the parts of two ranks."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from trainquake.history.events import Part
from trainquake.host.protocol import part_name

#: The length of a digest.
WIDTH = 8


class PartIndex:
    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self._starts = list(itertools.accumulate((len(part.items) for part in parts), initial=0))
        self._pairs: dict[PartIndex, dict[int, int]] = {}

    def items(self, text: str, part: int, width: int = WIDTH) -> str:
        """A part's stretch of a text that has `width` characters for each item."""
        return text[width * self._starts[part] : width * self._starts[part + 1]]

    def places_in(self, other: PartIndex) -> dict[int, int]:
        """For each of these parts that the other layout has too, its place there."""
        if other not in self._pairs:
            places = {key_of(part): place for place, part in enumerate(other.parts)}
            found = {
                mine: places.pop(key_of(part))
                for mine, part in enumerate(self.parts)
                if key_of(part) in places
            }
            # After a load, another variable may be the first to reach the same object.
            for mine, part in enumerate(self.parts):
                alike = [key for key, place in places.items() if _is_renamed(part, other.parts[place])]
                if mine not in found and len(alike) == 1:
                    found[mine] = places.pop(alike[0])
            self._pairs[other] = found
        return self._pairs[other]


def digest_at(digests: str, place: int) -> str:
    return digests[WIDTH * place : WIDTH * (place + 1)]


def key_of(part: Part) -> tuple[str, str, str]:
    return part.owner, part.kind, part.group


def name_of(part: Part) -> str:
    return part_name(*key_of(part))


def _is_renamed(one: Part, other: Part) -> bool:
    # An optimizer's items come with its first step.
    same_items = one.items == other.items or "optimizer" in one.kind
    return key_of(one)[1:] == key_of(other)[1:] and same_items and one.kind not in ("copy", "random state")
