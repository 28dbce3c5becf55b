"""What a search has tried, and which cell would add most."""

from __future__ import annotations

import itertools
import random
from collections import Counter
from collections.abc import Sequence

from trainquake.explore.search.space import Cell

_CANDIDATES = 300


def _combinations(cell: Cell) -> list[tuple[str, ...]]:
    return [each for size in (1, 2) for each in itertools.combinations(cell.features, size)]


def _aim(cell: Cell) -> tuple[str, ...]:
    """All but the phase."""
    kind, _, role, overlap = cell.features
    return kind, role, overlap


class Coverage:
    def __init__(self, cells: Sequence[Cell]) -> None:
        self._cells = cells
        self._planned: Counter[tuple[str, ...]] = Counter()
        self.landed: set[Cell] = set()

    def newest(self, cells: Sequence[Cell], dice: random.Random) -> Cell:
        """The one whose features, alone and in pairs, have been planned least."""
        candidates = dice.sample(cells, min(_CANDIDATES, len(cells)))

        def novelty(cell: Cell) -> tuple[int, float]:
            return -self._planned[_aim(cell)], sum(
                1 / (1 + self._planned[each]) ** 2 for each in _combinations(cell)
            )

        best = max(candidates, key=novelty)
        self._planned.update([*_combinations(best), _aim(best)])
        return best

    def has_tried(self, cells: Sequence[Cell], times: int) -> bool:
        """Whether each kind among them has been aimed at each role that often, in whatever phase."""
        return all(self._planned[_aim(cell)] >= times for cell in cells)

    def forget(self, cell: Cell) -> None:
        """The run ended before this one's turn."""
        self._planned.subtract([*_combinations(cell), _aim(cell)])

    def avoid(self, cell: Cell) -> None:
        """It leads to a failure that is known already, which would cut another run short."""
        self._planned.update(
            dict.fromkeys([cell.features[:1], *((cell.features[0], other) for other in cell.features[1:])], 5)
        )

    def figures(self) -> dict[str, tuple[int, int]]:
        """How many have landed, of how many: the values of each axis, pairs of values, and whole cells."""

        def seen(cells: Sequence[Cell] | set[Cell]) -> dict[str, int]:
            combinations = {each for cell in cells for each in _combinations(cell)}
            names = (f"{each[0].split()[0]}s" if len(each) == 1 else "pairs" for each in combinations)
            return {**Counter(names), "cells": len(cells)}

        some, every = seen(self.landed), seen(self._cells)
        return {
            name: (some.get(name, 0), every[name])
            for name in ("kinds", "phases", "roles", "overlaps", "pairs", "cells")
        }
