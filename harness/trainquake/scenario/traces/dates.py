"""Dates, with or without a time of day. One that could be read in two ways is refused."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from datetime import date

from trainquake.scenario.values import brief

_MONTHS = "january february march april may june july august september october november december"
_MONTH = {name[:size]: n for n, name in enumerate(_MONTHS.split(), 1) for size in (3, 4, 9)}
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*")
_CLOCK = re.compile(
    r"(?:t|\b)(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*(?:([ap])\.?m\b\.?)?"
    r"\s*(?:z\b|utc|gmt)?\s*(?:([+-])(\d\d?)(?::?(\d\d))?\b(?:\s*utc)?)?"
)
COMPACT = re.compile(r"(20[0-4]\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(?:[tT ]?(\d\d)(\d\d)(\d\d)([zZ]?))?")
_ORDERS = {"day-first": "dmy", "month-first": "mdy"}


class Dates:
    """Reads the dates of one table. The order of day and month that one of them shows holds for all."""

    def __init__(self, cells: Iterable[str], order: str | None) -> None:
        self._orders = {_ORDERS[order]} if order else {"dmy", "mdy", "ymd"}
        for cell in cells:
            if len(self._orders) == 1:
                break
            if not cell[:4].isdigit() and not re.search("[a-z]", day := _split(cell)[0]):
                self._orders = self._orders & _readings(day).keys() or self._orders

    def seconds(self, cell: str) -> float:
        """Since 1970. A time with no zone is taken as UTC."""
        day, clock = _split(cell)
        if not (readings := _readings(day)) or clock is None:
            if re.search(r":\d\d\s*([AP]M\s*)?(?![AP]M|UTC|GMT)[A-Z][A-Za-z/]{2,}", cell):
                raise ValueError(f"{brief(cell)} has a time zone by name; write its offset, such as -08:00")
            raise ValueError(f"{brief(cell)} is not a time; write 90, 1m30s or 2026-03-01 14:00")
        # A year of four digits in front, or a month's name, needs no help from the other dates.
        by_itself = day[:4].isdigit() or (len(readings) == 1 and re.search("[a-z]", day))
        days = {each for order, each in readings.items() if by_itself or order in self._orders}
        if not days:
            raise ValueError(f"{brief(cell)} has its day and month in another order than the other dates")
        if len(days) > 1:
            raise ValueError(
                f"{brief(cell)} could be read {'two' if len(days) == 2 else 'three'} ways; set trace_dates ="
                ' "day-first" or "month-first", or write dates as 2026-03-01'
            )
        return (days.pop() - date(1970, 1, 1)).days * 86400 + clock


def is_date(cell: str) -> bool:
    return bool(_readings(_split(cell)[0]))


def _split(cell: str) -> tuple[str, float | None]:
    """The text of the date, and the time of day in seconds of UTC; None if there is no such time."""
    if len(cell) > 100:
        return "", None
    if compact := COMPACT.fullmatch(cell):
        cell = "{}-{}-{} {}:{}:{}".format(*compact.groups("00"))
    if not (clock := _CLOCK.search(text := cell.lower())):
        return text, 0.0
    hours, minutes, seconds, half, sign, zone_hours, zone_minutes = clock.groups("")
    hour, second = int(hours), float(seconds.replace(",", ".") or 0)
    ahead = int(f"{sign}1") * (int(zone_hours or 0) * 60 + int(zone_minutes or 0))
    day = f"{text[: clock.start()]} {text[clock.end() :]}".strip(" ,")
    if hour > (12 if half else 23) or int(minutes) > 59 or second >= 61 or abs(ahead) > 14 * 60:
        return day, None
    hour = hour % 12 + 12 * (half == "p") if half else hour
    return day, (hour * 60 + int(minutes) - ahead) * 60 + second


@functools.lru_cache(maxsize=4096)
def _readings(text: str) -> dict[str, date]:
    """What the date would be in each order of its day, month and year that makes one."""
    parts = re.split(r"[\s,./-]+", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", _WEEKDAY.sub("", text)).strip(" ,."))
    # Nobody writes 03.14.2026.
    orders = ("dmy", "ymd") if re.fullmatch(r"[\d.]+", text) else ("dmy", "mdy", "ymd")
    found = {}
    for order in orders if len(parts) == 3 else ():
        day, month, year = (parts[order.index(letter)] for letter in "dmy")
        try:
            if len(year) in (2, 4) and len(day) <= 2:
                full_year = int(year) + 2000 * (len(year) == 2)
                found[order] = date(full_year, _MONTH.get(month) or int(month), int(day))
        except (ValueError, OverflowError):
            continue
    return found
