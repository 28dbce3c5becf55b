"""The file in which a user accepts a change. It is theirs: `compare` only ever adds to it."""

from __future__ import annotations

import functools
import re
import tomllib
from collections.abc import Sequence
from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import Annotated

import tomlkit
from pydantic import BeforeValidator, Field

from trainquake.errors import BadInput
from trainquake.report.trends.figures import MEASURES
from trainquake.scenario.base import Model
from trainquake.scenario.loading import read_toml
from trainquake.scenario.values import one_of

FILE = "accepted.toml"
#: Stands for a test's passing, where a figure's name could.
VERDICT = "verdict"


def _moment(value: object) -> datetime:
    """In UTC, as runs give their time."""
    try:
        moment = datetime.fromisoformat(value.strip()) if isinstance(value, str) else value
    except ValueError:
        moment = None
    if not isinstance(moment, date):
        raise ValueError("must be a date or a time, such as 2027-01-31 or 2027-01-31T01:17:00Z")
    if not isinstance(moment, datetime):
        moment = datetime.combine(moment, time())
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


_Figure = Annotated[str, one_of([*(measure.name for measure in MEASURES), VERDICT], "figure")]


class Acceptance(Model):
    """From `since` on, that figure of those tests is measured afresh."""

    test: str = Field(min_length=1)
    #: None for all of them, and the verdict.
    figure: _Figure | None = None
    since: Annotated[datetime, BeforeValidator(_moment)]
    reason: str = ""


class _AcceptedFile(Model):
    accept: list[Acceptance] = Field(default_factory=list)


def matches(pattern: str, name: str) -> bool:
    """Only `*` is special, since names have brackets."""
    return _expression(pattern.strip()).fullmatch(name) is not None


@functools.cache
def _expression(pattern: str) -> re.Pattern[str]:
    return re.compile(".*".join(map(re.escape, re.split(r"\*+", pattern))), re.DOTALL)


def read(path: Path) -> list[Acceptance]:
    try:
        return _AcceptedFile(**read_toml(path)).accept
    except BadInput as error:
        raise error.inside(path) from None


def as_toml(entries: Sequence[Acceptance]) -> str:
    return tomlkit.dumps({"accept": [{key: value for key, value in entry if value} for entry in entries]})


def add(path: Path, entries: Sequence[Acceptance]) -> None:
    """At the end of the file, so that nothing of the user's is rewritten."""
    try:
        old = path.read_bytes() if path.exists() else b""
        gap = "\n" if old.endswith(b"\n") else "\n\n" if old else ""
        added = (gap + as_toml(entries)).encode()
        _AcceptedFile(**tomllib.loads((old + added).decode("utf-8-sig")))
        with path.open("ab") as file:
            file.write(added)
    except OSError as error:
        raise BadInput(f"cannot be written: {error.strerror}", str(path)) from None
    except ValueError:
        raise BadInput(
            "can be added to only if it is UTF-8, with each entry under [[accept]]", str(path)
        ) from None
