"""Traces as tables: a user's own CSV, however it was saved, and Bamboo's, which has no header."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

from trainquake.errors import BadInput
from trainquake.scenario.traces.outages import Change, Outage, paired
from trainquake.scenario.traces.times import Times
from trainquake.scenario.values import UNITS, brief

_SEPARATORS = ",;\t| "
_HEADER_WITHIN = 30
#: The names that each column goes by, the best first.
_COLUMNS = {
    "start": "start starttime startdate started startedat begin downat failedat failuretime faulttime"
    " eventtime timestamp datetime time at when ts t elapsed offset date",
    "date": "date day startdate",
    "node": "node nodeid nodename host hostid hostname server serverid machine instance instanceid"
    " replica worker",
    "end": "end endtime enddate ended endedat upat until recovered recoveredat repaired repairedat resolved"
    " resolvedat",
    "end date": "enddate",
    "duration": "duration downtime outage length",
    "event": "event eventtype action status state",
}
_DOWN = "remove removed preempt preempted down start faultstart fault fail failed failure offline"
_UP = "add added up end faultend recover recovered repair repaired resolved online"
_EVENTS = dict.fromkeys(_DOWN.split(), False) | dict.fromkeys(_UP.split(), True)
_SERIAL_DATE = re.compile(r"4\d{4}([.,]\d+)?")
_CAMEL = re.compile(r"(?<=[a-z])(?=[A-Z])")
_NOTHING = ("", "-", "na", "n/a", "nan", "none", "null", "#n/a")


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _Column(NamedTuple):
    place: int
    #: Seconds in a bare number, if the header says.
    unit: float | None = None


_BAMBOO = {"start": _Column(0, 1e-3), "event": _Column(1), "node": _Column(2)}


def read(text: str, unit: float | None, dates: str | None) -> list[Outage]:
    separator, columns, header, rows = _layout(text)

    def cell(row: _Row, name: str) -> str:
        value = (
            row.cells[columns[name].place] if name in columns and columns[name].place < len(row.cells) else ""
        )
        return "" if value.lower() in _NOTHING else value

    def dated(row: _Row, name: str, *dates: str) -> str:
        """A time of day goes with the date in another column."""
        date = next(filter(None, (cell(row, each) for each in dates)), "")
        return (
            f"{date} {cell(row, name)}"
            if date and re.match(r"\d\d?:\d\d", cell(row, name))
            else cell(row, name)
        )

    def start(row: _Row) -> str:
        return dated(row, "start", "date")

    def finish(row: _Row) -> str:
        return dated(row, "end", "end date", "date")

    def unit_of(name: str) -> float | None:
        return (unit or columns[name].unit) if columns is _BAMBOO else (columns[name].unit or unit)

    cells = [each for row in rows for each in (start(row), finish(row), cell(row, "duration"))]
    times = Times(cells, dates, separator)
    if rows and unit_of("start") is None and all(_SERIAL_DATE.fullmatch(start(row)) for row in rows):
        fix = 'format the column as dates, or if they are seconds set trace_unit = "s"'
        raise BadInput(
            f"{start(rows[0])} looks like a spreadsheet's number for a date; {fix}", f"line {rows[0].line}"
        )
    has_ends = any(cell(row, "end") or cell(row, "duration") for row in rows)
    # Beside a duration the event is only a remark, unless it has both downs and ups.
    if {_EVENTS.get(_squeezed(cell(row, "event"))) for row in rows} == {False, True}:
        has_ends = False
    fallen = {
        cell(row, "node").casefold() for row in rows if _EVENTS.get(_squeezed(cell(row, "event"))) is False
    }
    outages, changes, starts, kinds = [], [], [], set()
    for row in rows:
        try:
            if any(row.cells[len(header) :]):
                raise ValueError(
                    f"has {len(row.cells)} cells, and the header {len(header)}; quote any with {separator!r}"
                )
            for name in ("start", "node"):
                if not cell(row, name):
                    raise ValueError(f"has no {'time' if name == 'start' else name}")
            starts.append(began := times.moment(start(row), unit_of("start")))
            if times.absolute and min(starts[0], began) < 1e8:
                raise ValueError("mixes dates with times that count from the start; use one or the other")
            node = cell(row, "node").casefold()
            if "event" in columns and not has_ends:
                kinds.add(kind := _squeezed(cell(row, "event")))
                if kind not in _EVENTS:
                    raise ValueError(
                        f"has the event {brief(cell(row, 'event'))}; write down or up, or remove or add"
                    )
                if kind.startswith(("re", "end", "faultend")) and _EVENTS[kind] and node not in fallen:
                    raise ValueError(f"ends an outage of {brief(node)}, and no row begins one")
                changes.append(Change(began, node, _EVENTS[kind]))
                continue
            end = times.moment(finish(row), unit_of("end") or unit_of("start")) if cell(row, "end") else None
            if end is None and cell(row, "duration"):
                end = began + times.length(cell(row, "duration"), unit_of("duration") or unit_of("start"))
            if end is not None and end < began:
                raise ValueError("ends before it starts")
            outages.append(Outage(began, node, end))
        except ValueError as error:
            raise BadInput(str(error), f"line {row.line}") from None
    outages += paired(changes, replaced=bool(kinds & {"add", "added"}))
    origin = min(starts) if times.absolute else 0
    return [Outage(each.start - origin, each.node, each.end and each.end - origin) for each in outages]


def _layout(text: str) -> tuple[str, dict[str, _Column], list[str], list[_Row]]:
    """The separator, the columns, the header and the rows below it."""
    for separator in _SEPARATORS:
        rows = _rows(text, separator)
        for _, row in zip(range(_HEADER_WITHIN), rows, strict=False):
            if (
                len(row.cells) >= 3
                and row.cells[1].lower() in ("add", "remove")
                and row.cells[0][:1].isdigit()
            ):
                return separator, _BAMBOO, row.cells, [row, *rows]
            if {"start", "node"} <= (columns := _columns(row.cells)).keys():
                # Files that were joined together repeat their header.
                return separator, columns, row.cells, [each for each in rows if each.cells != row.cells]
    raise BadInput(
        "has no header with a time and a node; start it with a line such as time,node,duration,"
        " or give rows of the form 1500,remove,node1"
    )


def _rows(text: str, separator: str) -> Iterator[_Row]:
    lines = (line.strip() + "\n" if separator == " " else line + "\n" for line in text.split("\n"))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            cells = [cell.strip().strip("\ufeff\u200b") for cell in cells]
            # Not every # begins a comment: there is #DIV/0!, and a header may have one.
            comment = (
                cells
                and re.match(r"#[\s#]|```" if any(cells[1:]) else r"#|```", cells[0])
                and len(_columns(cells)) < 2
            )
            if any(cells) and not comment:
                yield _Row(reader.line_num, cells)
    except csv.Error as error:
        raise BadInput(f"is not CSV: {error}", f"line {reader.line_num}") from None


def _columns(header: list[str]) -> dict[str, _Column]:
    named: dict[str, _Column] = {}
    for place, title in enumerate(header):
        words = [
            word
            for word in re.findall(r"[a-zµ]+", _CAMEL.sub(" ", title).lower())
            if word not in ("in", "utc")
        ]
        has_unit = len(words) > 1 and words[-1] in UNITS
        named.setdefault(
            "".join(words[: len(words) - has_unit]), _Column(place, UNITS[words[-1]] if has_unit else None)
        )
    columns = {}
    for role, names in _COLUMNS.items():
        if name := next((name for name in names.split() if name in named), None):
            columns[role] = named[name]
    if "date" in columns and columns["date"] == columns.get("start"):
        del columns["date"]
    return columns


def _squeezed(text: str) -> str:
    return re.sub(r"[^a-z]", "", text.lower())
