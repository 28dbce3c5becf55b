"""Traces as tables: a user's own, SLURM's `sacctmgr show event`, and Bamboo's, which has no header."""

from __future__ import annotations

import re
from typing import NamedTuple

from trainquake.errors import BadInput
from trainquake.scenario.traces.dates import is_date
from trainquake.scenario.traces.layout import BAMBOO, Row, Table, table_in
from trainquake.scenario.traces.outages import Change, Outage, paired
from trainquake.scenario.traces.times import EPOCH, Times
from trainquake.scenario.values import brief

_DOWN = "remove removed preempt preempted down drain start faultstart fault fail failed failure offline"
_UP = "add added up end faultend recover recovered repair repaired resolved online"
_EVENTS = dict.fromkeys(_DOWN.split(), False) | dict.fromkeys(_UP.split(), True)
_SERIAL_DATE = re.compile(r"4\d{4}([.,]\d+)?")
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d")
_NOTHING = {"", "-", "na", "n/a", "nan", "none", "null", "#n/a"}


class _TraceRow(NamedTuple):
    line: int
    start: str
    end: str
    duration: str
    node: str
    event: str


def read(text: str, unit: float | None, dates: str | None) -> list[Outage]:
    table = table_in(text)
    # sacctmgr lists changes of the whole cluster too.
    entries = [_entry(table, row) for row in table.rows if "Cluster Registered TRES" not in row.cells]
    if not entries:
        return []
    own = {name: column.unit for name, column in table.columns.items()}
    start_unit = (unit or own["start"]) if table.columns is BAMBOO else (own["start"] or unit)
    end_unit, length_unit = (own.get(name) or unit or start_unit for name in ("end", "duration"))
    if start_unit is None and all(_SERIAL_DATE.fullmatch(each.start) for each in entries):
        fix = 'format the column as dates, or if they are seconds set trace_unit = "s"'
        problem = f"{entries[0].start} looks like a spreadsheet's number for a date; {fix}"
        raise BadInput(problem, f"line {entries[0].line}")
    times = Times([cell for each in entries for cell in each[1:4] if cell], dates, table.separator)
    kinds = {event: re.sub(r"[^a-z]", "", event.lower()) for event in {each.event for each in entries}}
    ups = {event: _EVENTS.get(kind) for event, kind in kinds.items()}
    # Beside a duration the event is only a remark, unless it has both downs and ups.
    by_events = "event" in table.columns and (
        set(ups.values()) == {False, True} or not any(each.end or each.duration for each in entries)
    )
    fallen = {each.node for each in entries if ups[each.event] is False}
    outages, changes, starts = [], [], []
    for each in entries:
        try:
            starts.append(began := times.moment(each.start, start_unit))
            end = None
            if by_events:
                changes.append(_change(each, began, kinds[each.event], fallen))
            elif each.end and each.end.lower() != "unknown":
                end = times.moment(each.end, end_unit)
            elif each.duration:
                end = began + times.length(each.duration, length_unit)
            if len({time >= EPOCH for time in (starts[0], began, end or began)}) > 1:
                raise ValueError("mixes dates with times that count from the start; use one or the other")
            if end is not None and end < began:
                raise ValueError("ends before it starts")
        except ValueError as error:
            raise BadInput(str(error), f"line {each.line}") from None
        outages += [] if by_events else [Outage(began, each.node, end)]
    _refuse_an_unread_half(table, entries[0], starts[0])
    outages += paired(changes, replaced=bool({"add", "added"} & set(kinds.values())))
    origin = min(starts) if starts[0] >= EPOCH else 0
    return [Outage(each.start - origin, each.node, each.end and each.end - origin) for each in outages]


def _entry(table: Table, row: Row) -> _TraceRow:
    cells = row.cells
    given = {
        name: cells[place]
        for name, (place, _) in table.columns.items()
        if place < len(cells) and cells[place].lower() not in _NOTHING
    }
    start, end, node = given.get("start", ""), given.get("end", ""), given.get("node", "")
    problem = ""
    if any(cells[len(table.header) :]):
        problem = f"has {len(cells)} cells, and the header {len(table.header)};"
        problem += f" quote any with {table.separator!r}"
    elif not (start and node):
        problem = f"has no {'node' if start else 'time'}"
    elif node.endswith("+"):
        problem = f"the name {brief(node)} was cut short; run sacctmgr with --parsable2"
    elif re.search(r"\[\d+[-,]", node):
        problem = f"{brief(node)} is several nodes; give each a row of its own"
    if problem:
        raise BadInput(problem, f"line {row.line}")
    if (date := given.get("date")) and _TIME_OF_DAY.match(start):
        start = f"{date} {start}"
    if (date := given.get("end date", date)) and _TIME_OF_DAY.match(end):
        end = f"{date} {end}"
    if zone := given.get("zone"):
        start, end = f"{start} {zone}", end and f"{end} {zone}"
    return _TraceRow(row.line, start, end, given.get("duration", ""), node.casefold(), given.get("event", ""))


def _change(entry: _TraceRow, time: float, kind: str, fallen: set[str]) -> Change:
    if kind not in _EVENTS:
        raise ValueError(f"has the event {brief(entry.event)}; write down or up, or remove or add")
    if kind.startswith(("re", "end", "faultend")) and _EVENTS[kind] and entry.node not in fallen:
        raise ValueError(f"ends an outage of {brief(entry.node)}, and no row begins one")
    return Change(time, entry.node, _EVENTS[kind])


def _refuse_an_unread_half(table: Table, first: _TraceRow, start: float) -> None:
    """A date and a time of day may be in two columns, of which only one was understood."""
    cells = next(row.cells for row in table.rows if row.line == first.line)
    read = {column.place for name, column in table.columns.items() if name != "date"}
    counts_from_the_start = table.columns["start"].unit or first.start == "0"
    for place, (title, cell) in enumerate(zip(table.header, cells, strict=False)):
        unread: object
        if start < EPOCH:
            unread = not counts_from_the_start and (
                is_date(cell) or (cell and title.lower() in ("date", "day"))
            )
        else:
            is_a_time = re.search("time|hour|clock", title.lower()) and _TIME_OF_DAY.match(cell)
            unread = is_a_time and is_date(first.start) and ":" not in first.start
        if unread and place not in read:
            both = f"{brief(title)} and {brief(table.header[table.columns['start'].place])}"
            raise BadInput(
                f"the columns {both} cannot be read together; name them date and time, and write them as"
                " 2026-03-01 and 08:30, or remove one",
                f"line {first.line}",
            )
