"""Finds the header, the columns and the rows of a table, however it was saved."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from trainquake.errors import BadInput
from trainquake.scenario.values import UNITS

MAX_LINES = 200_000
MAX_LINE = 10_000
_SEPARATORS = ",;\t| "
_HEADER_WITHIN = 30
#: The names that each column goes by, the best first.
_COLUMNS = {
    "start": "start starttime timestart started startedat begin downat failedat failuretime faulttime"
    " eventtime timestamp datetime time at when ts t startdate elapsed offset date",
    "date": "date day startdate",
    "node": "node nodeid nodename nodelist host hostid hostname server serverid machine instance instanceid"
    " replica worker",
    "end": "end endtime timeend enddate ended endedat upat until recovered recoveredat repaired repairedat"
    " resolved resolvedat",
    "end date": "enddate",
    "duration": "duration downtime outage length elapsed",
    "event": "event eventtype action status state",
    "zone": "timezone tz",
}
_CAMEL = re.compile(r"(?<=[a-z])(?=[A-Z])")
#: Under the header of SLURM's commands, where it gives each column's width.
_RULE = re.compile(r"-+( -+)+ *")


class Row(NamedTuple):
    line: int
    cells: list[str]


class Column(NamedTuple):
    place: int
    #: Seconds in a bare number, if the header says.
    unit: float | None = None


class Table(NamedTuple):
    separator: str
    columns: dict[str, Column]
    header: list[str]
    rows: list[Row]


BAMBOO = {"start": Column(0, 1e-3), "event": Column(1), "node": Column(2)}


def table_in(text: str) -> Table:
    lines = text.rstrip("\n").split("\n", MAX_LINES)
    if len(lines) > MAX_LINES:
        raise BadInput(f"has more than the limit of {MAX_LINES:,} lines; keep only the part to replay")
    if len(longest := max(lines, key=len)) > MAX_LINE:
        raise BadInput(
            f"is longer than the limit of {MAX_LINE:,} characters", f"line {lines.index(longest) + 1}"
        )
    ways = [(separator, _separated(lines, separator)) for separator in _SEPARATORS]
    if rule := next(filter(_RULE.fullmatch, lines[:_HEADER_WITHIN]), None):
        ways.insert(0, (" ", _of_fixed_width(lines, rule)))
    for separator, rows in ways:
        for row in itertools.islice(rows, _HEADER_WITHIN):
            cells = row.cells
            if len(cells) >= 3 and cells[1].lower() in ("add", "remove") and cells[0][:1].isdigit():
                return Table(separator, BAMBOO, cells, [row, *rows])
            if {"start", "node"} <= (columns := _columns(cells)).keys():
                # Files that were joined together repeat their header.
                return Table(separator, columns, cells, [each for each in rows if each.cells != cells])
    raise BadInput(
        "has no header with a time and a node; start it with a line such as time,node,duration,"
        " or give rows of the form 1500,remove,node1"
    )


def _of_fixed_width(lines: list[str], rule: str) -> Iterator[Row]:
    spans = [slice(*dashes.span()) for dashes in re.finditer("-+", rule)][:30]
    for number, line in enumerate(lines, 1):
        if line.strip() and line != rule:
            yield Row(number, [line[span].strip() for span in spans])


def _separated(lines: list[str], separator: str) -> Iterator[Row]:
    ended = (line.strip() + "\n" if separator == " " else line + "\n" for line in lines)
    reader = csv.reader(ended, delimiter=separator, skipinitialspace=True)
    try:
        for cells in filter(any, reader):
            cells = [cell.strip(" \t\u00a0\ufeff\u200b") for cell in cells]
            # Not every # begins a comment: there is #DIV/0!, and a header may have one.
            comment = (
                cells[0].startswith(("#", "```"))
                and re.match(r"#[\s#]|```" if any(cells[1:]) else r"#|```", cells[0])
                and (reader.line_num > _HEADER_WITHIN or len(_columns(cells)) < 2)
            )
            if any(cells) and not comment:
                yield Row(reader.line_num, cells)
    except csv.Error as error:
        raise BadInput(f"is not CSV: {error}", f"line {reader.line_num}") from None


def _columns(header: list[str]) -> dict[str, Column]:
    named: dict[str, Column] = {}
    for place, title in enumerate(header):
        words = [
            word
            for word in re.findall(r"[a-zµ]+", _CAMEL.sub(" ", title).lower())
            if word not in ("in", "utc")
        ]
        has_unit = len(words) > 1 and words[-1] in UNITS
        named.setdefault(
            "".join(words[: len(words) - has_unit]), Column(place, UNITS[words[-1]] if has_unit else None)
        )
    columns: dict[str, Column] = {}
    for role, names in _COLUMNS.items():
        free = (named[name] for name in names.split() if name in named)
        if column := next((each for each in free if each not in columns.values()), None):
            columns[role] = column
    return columns
