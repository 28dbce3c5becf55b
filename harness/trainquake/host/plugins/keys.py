"""Annotations for a fault's keys. The controller parses and validates each key by its annotation."""

from typing import Annotated, NamedTuple

#: A number of seconds, which a scenario may write as "500ms" or "1m30s".
Seconds = Annotated[float, "seconds"]
PositiveSeconds = Annotated[float, "positive seconds"]
Share = Annotated[float, "share"]
BitsPerSecond = Annotated[float, "bits per second"]
#: The other side of a network fault.
Side = Annotated[str, "side"]
#: A program and its arguments.
CommandLine = Annotated[list[str], "command line"]


class Bounds(NamedTuple):
    """Limits of a number or of a text's length, under pydantic's names for them."""

    gt: float | None = None
    ge: float | None = None
    le: float | None = None
    max_length: int | None = None


class BadKey(Exception):
    """A key's value does not go with the others."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key, self.problem = key, problem
