"""Finds where a figure got worse, and whether it has come back. More is worse.

The nights are taken in order, so a night's verdict never depends on a later one. A red night never counts as
noise, so no regression becomes usual by lasting. docs/trends.md has the rules, and how often they err.
"""

from __future__ import annotations

import functools
import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

#: A level is known by its first nights. They never move on, so creep adds up against them.
FIRST_NIGHTS = 20
#: A jump is measured against this many nights before it, and no longer stretch is tested for a shift.
RECENT_NIGHTS = 30
_IN_A_ROW = 3
#: After this many nights, the best of them is about as good as a night gets.
_KNOWN = 10
#: How unlikely a shift must be by chance. A false improvement would make every later night red.
_CHANCE_OF_WORSE, _CHANCE_OF_A_CLIMB, _CHANCE_OF_BETTER = 1e-4, 1e-5, 1e-6
_CHANCE_OF_A_ROW = 0.01
#: The nights that show a small regression to be over, and that give the level of a figure that creeps.
_WEEK = 7


@dataclass(frozen=True)
class Margins:
    """How much worse a figure has to be, as shares of its usual value."""

    #: On one night, on several in a row, and on most nights for longer than chance explains.
    once: float
    in_a_row: float
    lasting: float
    #: What one night must also exceed the best recent night by, once that is known.
    beyond_the_best: float
    #: No smaller difference counts. It is in the figure's own unit.
    floor: float
    #: At most this share is allowed for noise beyond the worst good night.
    headroom: float = 0.2

    def above(self, value: float, share: float) -> float:
        return value + max(self.floor, share * abs(value))


class Band(NamedTuple):
    """Of some nights."""

    low: float
    usual: float
    high: float
    worst: float

    @classmethod
    def of(cls, values: Iterable[float]) -> Band:
        ordered = sorted(values)
        count = len(ordered)
        return cls(ordered[count // 4], statistics.median(ordered), ordered[count * 9 // 10], ordered[-1])


@dataclass
class Shift:
    """A change for the worse. Its nights are indices of the values."""

    before: Band
    #: The night on which it turned red.
    noticed: int
    #: The first night that it affected.
    began: int
    is_gradual: bool


class Detector:
    def __init__(self, margins: Margins, values: Iterable[float] = (), confirms: bool = False) -> None:
        """With `confirms`, a jump has to be seen on two nights in a row."""
        self._margins, self._confirms = margins, confirms
        self.values: list[float] = []
        #: The nights of the present level that were not red.
        self.good: list[int] = []
        #: The one that keeps it red, if any.
        self.shift: Shift | None = None
        for value in values:
            self.add(value)

    def add(self, value: float) -> None:
        self.values.append(value)
        night = len(self.values) - 1
        if self.shift and self._is_back(self.shift):
            self.shift = None
        if self.shift is None:
            self.good.append(night)
            recent = self._good_values(slice(-RECENT_NIGHTS - _IN_A_ROW, None))
            rules = (self._jumped, self._jumped_twice, self._stayed_up, self._shifted, self._climbed)
            if before := next(filter(None, (rule(recent) for rule in rules)), None):
                self.shift = Shift(before, night, night, False)
            elif nights := self._nights_improved(recent):
                self.good = self.good[-nights:]
        # A few more nights show better where it began.
        if self.shift and night <= self.shift.noticed + _WEEK:
            self._locate(self.shift)

    @property
    def usual(self) -> float:
        if self.shift:
            return self.shift.before.usual
        return statistics.median(self._good_values(slice(FIRST_NIGHTS)))

    @property
    def limit(self) -> float:
        """What it must not stay above."""
        return self._margins.above(self.usual, self._margins.lasting)

    @property
    def suspect_from(self) -> int | None:
        """The first of the latest nights that are well above all before them, and yet are not red."""
        recent = [] if self.shift else self._good_values(slice(-RECENT_NIGHTS, None))
        for nights in range(1, min(_WEEK + 1, len(recent))):
            band = Band.of(recent[:-nights])
            if min(recent[-nights:]) > max(
                self._margins.above(band.usual, self._margins.in_a_row), band.worst
            ):
                return self.good[-nights]
        return None

    @property
    def evidence(self) -> set[int]:
        """The older nights that later verdicts rest on."""
        if self.shift is None:
            return set(self.good[:FIRST_NIGHTS])
        shown = range(
            max(self.shift.began, self.shift.noticed - 2 * RECENT_NIGHTS), self.shift.noticed + _WEEK
        )
        return {*self.good[:FIRST_NIGHTS], *self.good[-RECENT_NIGHTS - _IN_A_ROW :], self.shift.began, *shown}

    def shifts(self) -> list[Shift]:
        """The shift that keeps it red, and each that came on top of that."""
        found, shift = [], self.shift
        while shift:
            found.append(shift)
            start = self.settled_from(shift)
            if shift := Detector(self._margins, self.values[start:], self._confirms).shift:
                shift = replace(shift, began=start + shift.began, noticed=start + shift.noticed)
        return found

    def settled_from(self, shift: Shift) -> int:
        """The first night of the level that it has led to. A creep has only its latest nights."""
        return max(shift.began, len(self.values) - _WEEK) if shift.is_gradual else shift.began

    def _good_values(self, which: slice) -> list[float]:
        return [self.values[night] for night in self.good[which]]

    def _jumped(self, recent: list[float]) -> Band | None:
        *earlier, latest = recent
        if self._confirms or not earlier:
            return None
        band = Band.of(earlier)
        # A figure that is often high needs a second night, since an outlier on such a night looks the same.
        usual_high = self._margins.above(band.high, self._margins.once / 2)
        return band if latest > max(self._jump_limit(earlier, band, band.worst), usual_high) else None

    def _jumped_twice(self, recent: list[float]) -> Band | None:
        if not (earlier := recent[:-2]):
            return None
        # A jump that was not confirmed is among the good nights, and must not hide the next one.
        band, high = Band.of(earlier), sorted(earlier)[(len(earlier) - 1) * 9 // 10]
        return band if min(recent[-2:]) > self._jump_limit(earlier, band, high) else None

    def _jump_limit(self, earlier: list[float], band: Band, high: float) -> float:
        # From the low end, so that a jump is seen on a night that would have been a quick one.
        limit = max(self._margins.above(band.low, self._margins.once), self._beyond(high, band))
        if len(earlier) < _KNOWN:
            return limit
        return max(limit, self._margins.above(min(earlier), self._margins.beyond_the_best))

    def _stayed_up(self, recent: list[float]) -> Band | None:
        for nights in range(_IN_A_ROW, min(_WEEK + 1, len(recent))):
            if nights == _row_needed(len(recent) - nights):
                band, margins = Band.of(recent[:-nights]), self._margins
                limit = max(margins.above(band.usual, margins.in_a_row), self._beyond(band.high, band))
                if min(recent[-nights:]) > limit:
                    return band
        return None

    def _beyond(self, high: float, band: Band) -> float:
        """What the noise that has been seen does not explain."""
        return high + min(2 * (high - band.usual), self._margins.headroom * abs(high))

    def _shifted(self, recent: list[float]) -> Band | None:
        nights = self._nights_apart(recent, 1, _CHANCE_OF_WORSE)
        return Band.of(self._first_values(nights)) if nights else None

    def _climbed(self, recent: list[float]) -> Band | None:
        """The Mann-Kendall test. It needs no steady nights before a creep, as the other rules do."""
        count = len(recent)
        if count < 2 * _IN_A_ROW:
            return None
        band = Band.of(recent[: count // 3])
        if min(recent[-_IN_A_ROW:]) <= self._margins.above(band.usual, self._margins.lasting):
            return None
        rises = sum((late > early) - (late < early) for early, late in itertools.combinations(recent, 2))
        deviation = math.sqrt(count * (count - 1) * (2 * count + 5) / 18)
        return band if statistics.NormalDist().cdf(-rises / deviation) < _CHANCE_OF_A_CLIMB else None

    def _nights_improved(self, recent: list[float]) -> int:
        return self._nights_apart(recent, -1, _CHANCE_OF_BETTER)

    def _first_values(self, leaving: int) -> tuple[float, ...]:
        return tuple(self._good_values(slice(min(FIRST_NIGHTS, len(self.good) - leaving))))

    def _nights_apart(self, recent: list[float], side: int, chance: float) -> int:
        """How many of the latest nights are mostly on that side of the first ones, beyond that chance."""
        found, first = 0, self._first_values(0)
        for nights in range(_IN_A_ROW, min(RECENT_NIGHTS, len(self.good) - 1) + 1):
            count = min(FIRST_NIGHTS, len(self.good) - nights)
            limit, before = _limit_of(first[:count], side, self._margins)
            if side * recent[-1] <= limit or side * recent[-2] <= limit:
                if len(self.good) >= FIRST_NIGHTS + RECENT_NIGHTS:
                    # Every stretch has the same limit.
                    break
                continue
            after = sum(side * value > limit for value in recent[-nights:])
            if 2 * after > nights and (by_chance := _chance(before, count, after, nights)) < chance:
                found, chance = nights, by_chance
        return found

    def _is_back(self, shift: Shift) -> bool:
        """One night shows that a large regression is over. A small one has good nights by luck."""
        *red, latest = self.values[max(shift.began, len(self.values) - 1 - _WEEK) :]
        before, above = shift.before, self._margins.above
        lasting = self._margins.lasting
        if latest <= above(before.low, lasting) and above(latest, self._margins.in_a_row) < Band.of(red).low:
            return True
        # One bad night was an outlier if the next is like those before it.
        if len(red) == 1 and latest <= above(before.high, lasting):
            return True
        week = Band.of(self.values[max(shift.began, len(self.values) - _WEEK) :])
        pairs = ((week.low, before.low), (week.usual, before.usual))
        return latest <= self.limit and all(now <= above(was, lasting / 2) for now, was in pairs)

    def _locate(self, shift: Shift) -> None:
        """Take the nights that it has affected out of the good ones."""
        earlier = [night for night in self.good if night < shift.began]
        nights = [*earlier, *range(shift.began, len(self.values))]
        values = [self.values[night] for night in nights]
        start, shift.is_gradual = _fit(values, shift.before.usual, nights.index(shift.noticed))
        shift.began, self.good = nights[start], nights[:start]


@functools.cache
def _row_needed(earlier: int) -> int:
    """How many high nights in a row count. After only a few earlier ones, three are often chance."""
    rows = range(_IN_A_ROW, _WEEK)
    return next((row for row in rows if 1 / math.comb(earlier + row, row) < _CHANCE_OF_A_ROW), _WEEK)


@functools.lru_cache(maxsize=4 * FIRST_NIGHTS)
def _limit_of(first: tuple[float, ...], side: int, margins: Margins) -> tuple[float, int]:
    """The limit on that side, times the side, and how many of those nights are beyond it themselves."""
    usual = statistics.median(first)
    share = margins.lasting if side > 0 else margins.lasting / (1 + margins.lasting)
    limit = margins.above(side * usual, share)
    return limit, sum(side * value > limit for value in first)


@functools.cache
def _chance(before: int, first: int, after: int, latest: int) -> float:
    """Fisher's exact test: of `before` in the `first` nights, and at least `after` in the `latest`."""
    total = before + after
    ways = sum(math.comb(latest, n) * math.comb(first, total - n) for n in range(after, total + 1))
    return ways / math.comb(first + latest, total)


def _fit(values: Sequence[float], usual: float, latest: int) -> tuple[int, bool]:
    """Where a step or a ramp from `usual` fits best, at `latest` or before, and whether it is a ramp."""
    excess = np.array(values) - usual
    # Absolute errors, so that an outlier does not draw the start to itself.
    flat = np.concatenate([[0.0], np.cumsum(np.abs(excess))])
    steps, ramps = [], []
    for start in range(latest, max(0, latest - 12 * RECENT_NIGHTS), -1):
        after = excess[start:]
        steps.append((flat[start] + np.abs(after - np.median(after)).sum(), -start))
        if len(after) >= _WEEK:
            nights = np.arange(1, len(after) + 1)
            slope = np.median((after / nights)[len(after) // 2 :])
            ramps.append((flat[start] + np.abs(after - slope * nights).sum(), -start))
    # A ramp has to fit better by more than the noise of two nights.
    is_gradual = bool(ramps) and bool(min(ramps)[0] * (1 + 2 / len(values)) < min(steps)[0])
    return -min(ramps if is_gradual else steps)[1], is_gradual
