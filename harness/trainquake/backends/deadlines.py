"""A time limit for a library's call that has none of its own."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from trainquake.host.protocol.connection import in_background

T = TypeVar("T")


class Overdue(Exception):
    """The call has not returned in time. It goes on in the background."""


def within(limit: float, call: Callable[[], T], discard: Callable[[T], object] = lambda late: None) -> T:
    """Its result. One that comes too late is given to `discard`."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    in_background(run).join(limit)
    if outcome.done():
        return outcome.result()
    outcome.add_done_callback(lambda late: late.exception() or discard(late.result()))
    raise Overdue
