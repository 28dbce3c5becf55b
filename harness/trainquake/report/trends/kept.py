"""`nights.json`: the little that `compare` keeps of each night, so that the runs' folders can go."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path

import msgspec

from trainquake.errors import BadInput
from trainquake.history.events import FORMAT
from trainquake.report.trends.comparison import Comparison, Roster
from trainquake.report.trends.night import Conditions, Night

FILE = "nights.json"
#: Each file of the output has this near its start, and only such a file is ever replaced.
MARK = "written by trainquake compare"
#: Of each test, besides the older nights that its verdicts rest on.
MOST_NIGHTS = 366
_FORGOTTEN_AFTER = timedelta(days=366)


class _KeptNight(msgspec.Struct, array_like=True):
    #: Without its conditions.
    night: Night
    #: Those that differ from the previous entry's, or None if they are not known. None for one that it lacks.
    changes: dict[str, str | None] | None


class _KeptFormat(msgspec.Struct, kw_only=True):
    note: str = MARK
    format: int = FORMAT


class _KeptFile(_KeptFormat, kw_only=True):
    rosters: list[Roster]
    nights: list[_KeptNight]


@dataclass
class Nights:
    nights: list[Night] = field(default_factory=list)
    rosters: list[Roster] = field(default_factory=list)

    def updated(self, fresh: Nights) -> Nights:
        """What has been read again replaces what was kept of it, as of an invocation that has ended since."""
        again = {roster.started for roster in fresh.rosters}
        runs = {_identity(night): night for night in self.nights if night.invocation not in again}
        # Without its invocation, a test's run would lose what its test said of it.
        of_tests = {key for key, night in runs.items() if night.invocation}
        added = [night for night in fresh.nights if night.invocation or _identity(night) not in of_tests]
        replaced = set(map(_identity, added))
        return Nights(
            [*(night for key, night in runs.items() if key not in replaced), *added],
            [*(roster for roster in self.rosters if roster.started not in again), *fresh.rosters],
        )


def _identity(night: Night) -> tuple[str, str, float | str]:
    return night.name, night.started, night.seconds or night.invocation


def read(folder: Path) -> Nights:
    if not (path := folder / FILE).exists():
        return Nights()
    try:
        data = path.read_bytes()
        if (found := msgspec.json.decode(data, type=_KeptFormat).format) > FORMAT:
            raise ValueError(f"it has format {found}, and this release reads format {FORMAT}")
        stored = msgspec.json.decode(data, type=_KeptFile)
    except ValueError as error:
        raise BadInput(
            f"cannot be read: {error}; restore it, or remove it to start afresh", str(path)
        ) from None
    conditions: Conditions = {}
    for entry in stored.nights:
        if entry.changes:
            conditions = {
                name: text for name, text in (conditions | entry.changes).items() if text is not None
            }
        if entry.changes is not None:
            entry.night.conditions = conditions
    return Nights([entry.night for entry in stored.nights], stored.rosters)


def encode(comparison: Comparison, rosters: Iterable[Roster], most: int = MOST_NIGHTS) -> str:
    entries, conditions = [], Conditions()
    nights = _worth_keeping(comparison, most)
    for night in nights:
        changes: dict[str, str | None] | None = None
        if own := night.conditions:
            changes = {name: text for name, text in own.items() if conditions.get(name) != text}
            changes |= dict.fromkeys(sorted(conditions.keys() - own.keys()))
            conditions = own
        entries.append(_KeptNight(msgspec.structs.replace(night, conditions={}), changes))
    stored = _KeptFile(rosters=_rosters_needed(nights, rosters), nights=entries)
    # Not msgspec's encoder, which refuses a file name that is not UTF-8.
    return json.dumps(msgspec.to_builtins(stored), separators=(",", ":")) + "\n"


def _worth_keeping(comparison: Comparison, most: int) -> list[Night]:
    ends = [datetime.fromisoformat(series.nights[-1].started) for series in comparison.series]
    kept = []
    for series, end in zip(comparison.series, ends, strict=True):
        if max(ends) - end <= _FORGOTTEN_AFTER:
            evidence, first = series.evidence, len(series.nights) - most
            kept += [
                night for index, night in enumerate(series.nights) if index >= first or index in evidence
            ]
    return kept


def _rosters_needed(nights: list[Night], rosters: Iterable[Roster]) -> list[Roster]:
    """The latest ones, and that of each test's last run. They say whether a test is gone."""
    last_runs = set({night.name: night.invocation for night in nights}.values())
    in_order = sorted(rosters, key=lambda roster: roster.started)
    return [roster for roster in in_order[:-30] if roster.started in last_runs] + in_order[-30:]
