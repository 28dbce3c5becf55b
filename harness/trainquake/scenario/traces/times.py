"""Times in a table, as numbers, durations or dates. What could be read two ways is refused."""

from __future__ import annotations

import re

from trainquake.scenario.traces.dates import COMPACT, Dates, is_date
from trainquake.scenario.values import parse_duration

_NUMBER = re.compile(r"\+?(\d{1,30}(?:[.,]\d{0,30})?|\.\d{1,30})([eE][+-]?\d{1,3})?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([., '_\u00a0\u202f])\d{3}(?:\1\d{3})*([.,]\d+)?")
_DECIMAL = re.compile(r"(?:\d+|\d{1,3}(?:[., ]\d{3})+)([.,])(?:\d\d?|\d{4,})")
#: SLURM writes the days in front: 2-03:00:00.
_CLOCK = re.compile(r"(?:(\d{1,4})-)?(\d{1,6}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?")
_DURATION = re.compile(r"[\d.]+\s*[a-zµ][a-zµ\d.\s]*", re.IGNORECASE)
#: 1973 in seconds since 1970. No trace is so long, so a larger number of seconds is a timestamp.
EPOCH = 1e8


class Times:
    """Reads the time cells of one table, all in the same way."""

    def __init__(self, cells: list[str], dates: str | None, separator: str) -> None:
        #: The decimal mark, if some cell gives it away.
        self._mark = "." if separator == "," else None
        for number in filter(None, map(_DECIMAL.fullmatch, cells)):
            self._mark = number[1]
        self._dates = Dates(cells, dates)

    def moment(self, cell: str, unit: float | None) -> float:
        """Seconds since the start, or from `EPOCH` up, since 1970."""
        if unit is None and COMPACT.fullmatch(cell):
            return self._dates.seconds(cell)
        if (number := self._number(cell)) is None:
            if _CLOCK.fullmatch(cell) or (_DURATION.fullmatch(cell) and not is_date(cell)):
                return self.length(cell, unit or 3600)
            return self._dates.seconds(cell)
        if unit is None and number >= EPOCH:
            # Timestamps in seconds, milliseconds, microseconds or nanoseconds.
            unit = next((size for size in (1, 1e-3, 1e-6) if number * size < 1000 * EPOCH), 1e-9)
        if number * (unit or 1) > 1000 * EPOCH:
            raise ValueError(
                f"{cell} is thousands of years in that unit; put each column's unit in its header"
            )
        return number * (unit or 1)

    def length(self, cell: str, unit: float | None) -> float:
        if (number := self._number(cell)) is not None:
            return number * (unit or 1)
        if not (clock := _CLOCK.fullmatch(cell)):
            return parse_duration(cell)
        days, first, second, third = clock.groups()
        if days or third or unit == 3600:
            return int(days or 0) * 86400 + int(first) * 3600 + int(second) * 60 + float(third or 0)
        if unit != 60:
            raise ValueError(
                f"{cell} could be hours and minutes, or minutes and seconds; write it as 1:30:00,"
                " or put (h) or (min) in its header"
            )
        return int(first) * 60 + int(second)

    def _number(self, cell: str) -> float | None:
        if grouped := _GROUPED.fullmatch(cell):
            could_be_decimal = grouped[1] in ".," and not grouped[2] and cell.count(grouped[1]) == 1
            if could_be_decimal and self._mark is None:
                raise ValueError(
                    f"{cell} could have a decimal mark or a thousands one; write it with neither"
                )
            if not (could_be_decimal and grouped[1] == self._mark):
                cell = cell.replace(grouped[1], "")
        if _NUMBER.fullmatch(cell) and (number := float(cell.replace(",", "."))) < 1e20:
            return number
        return None
