"""The errors that trainquake raises on purpose."""

from __future__ import annotations

from collections.abc import Iterable


class TrainquakeError(Exception):
    """The base of every error that trainquake raises on purpose. Its argument is the message."""


class BadInput(TrainquakeError, ValueError):
    """A scenario, profile, option or run folder that cannot be used. Nothing has been started.

    Args:
        message: What is wrong, and what to do about it.
        key: Where it is wrong, such as `job.replicas`.
        problems: Several pairs of a key and a message, in place of those two. It is an attribute too.
    """

    def __init__(self, message: str = "", key: str = "", *, problems: Iterable[tuple[str, str]] = ()) -> None:
        self.problems = list(problems) or [(key, message)]
        super().__init__("\n".join(f"{key}: {text}" if key else text for key, text in self.problems))

    def inside(self, source: object) -> BadInput:
        """The same error, with the file that it came from named on each line."""
        where = [(f"{source}: {key}" if key else str(source), text) for key, text in self.problems]
        return type(self)(problems=where)


class Unsupported(BadInput):
    """A valid scenario that this backend or machine cannot run. Under pytest, a skip.

    It takes the arguments of `BadInput`.
    """


class BackendError(TrainquakeError):
    """A backend could not provide a host."""
