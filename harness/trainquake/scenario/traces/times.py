"""Times in a table, as numbers, durations or dates. What could be read two ways is refused."""

from __future__ import annotations

import re
import warnings
from datetime import UTC, datetime

from dateutil import parser

from trainquake.scenario.values import brief, parse_duration

_NUMBER = re.compile(r"\+?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([., '_\u00a0\u202f])\d{3}(?:\1\d{3})*([.,]\d+)?")
_DECIMAL = re.compile(r"(?:\d+|\d{1,3}(?:[., ]\d{3})+)([.,])(?:\d\d?|\d{4,})")
_CLOCK = re.compile(r"(\d+):(\d\d)(?::(\d\d(?:\.\d+)?))?")
_YEAR_LAST = re.compile(r"(?<![\d:/.-])(\d{1,2})([/.-])(\d{1,2})\2(\d{4}|\d\d)(?!\d)")
_COMPACT_DATE = re.compile(r"20[0-4]\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{6})?")
_YEARS = (datetime(2000, 1, 1), datetime(2004, 2, 2))
#: 1973 in seconds since 1970. No trace is so long, so a larger number of seconds is a timestamp.
_EPOCH = 1e8


class Times:
    """Reads the time cells of one table, all in the same way."""

    def __init__(self, cells: list[str], dates: str | None, separator: str) -> None:
        #: Whether a cell was a date, so that the trace begins at the earliest.
        self.absolute = False
        #: The decimal mark, if some cell gives it away.
        self._mark = "." if separator == "," else None
        for number in filter(None, map(_DECIMAL.fullmatch, cells)):
            self._mark = number[1]
        self._day_first = None if dates is None else dates == "day-first"
        for match in filter(None, map(_YEAR_LAST.search, cells if dates is None else ())):
            if match[2] == "." or int(match[1]) > 12 or int(match[3]) > 12:
                self._day_first = int(match[3]) <= 12
                break

    def moment(self, cell: str, unit: float | None) -> float:
        if unit is None and _COMPACT_DATE.fullmatch(cell):
            return self._date(cell)
        if (number := self._number(cell)) is None:
            try:
                return self.length(cell, unit)
            except ValueError:
                return self._date(cell)
        if unit is None and number >= _EPOCH:
            # Timestamps in seconds, milliseconds, microseconds or nanoseconds.
            unit = next((size for size in (1, 1e-3, 1e-6) if number * size < 1000 * _EPOCH), 1e-9)
        if number * (unit or 1) > 1000 * _EPOCH:
            raise ValueError(
                f"{cell} is thousands of years in that unit; put each column's unit in its header"
            )
        self.absolute |= number * (unit or 1) >= _EPOCH
        return number * (unit or 1)

    def length(self, cell: str, unit: float | None) -> float:
        if (number := self._number(cell)) is not None:
            return number * (unit or 1)
        if clock := _CLOCK.fullmatch(cell):
            return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3] or 0)
        return parse_duration(cell)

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

    def _date(self, cell: str) -> float:
        day_first = False
        if match := _YEAR_LAST.search(cell):
            first, second = int(match[1]), int(match[3])
            if self._day_first is None and first != second:
                raise ValueError(
                    f'{brief(cell)} could be read two ways; set trace_dates = "day-first" or "month-first"'
                )
            day_first = bool(self._day_first)
            if (second if day_first else first) > 12:
                raise ValueError(
                    f"{brief(cell)} is not {'day' if day_first else 'month'}-first, as the other dates are"
                )
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", parser.UnknownTimezoneWarning)
                # A part that is missing would come from the default, and so differ.
                one, other = (parser.parse(cell, default=default, dayfirst=day_first) for default in _YEARS)
            if one != other:
                raise ValueError
        except parser.UnknownTimezoneWarning:
            raise ValueError(
                f"{brief(cell)} has a time zone by name; write its offset, such as -08:00"
            ) from None
        except (ValueError, OverflowError):
            raise ValueError(f"{brief(cell)} is not a time; write 90, 1m30s or 2026-03-01 14:00") from None
        self.absolute = True
        return (one if one.tzinfo else one.replace(tzinfo=UTC)).timestamp()
