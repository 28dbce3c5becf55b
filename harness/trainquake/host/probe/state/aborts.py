"""Reports what a rank holds around an aborted step, which is to change nothing that a commit would."""

from __future__ import annotations

from trainquake.host.probe.agent_link.link import Link
from trainquake.host.probe.state.readings import Readings

#: A long partition aborts step after step, and each reading takes time.
_MOST_ABORTS = 3


class AbortReadings:
    def __init__(self, link: Link, readings: Readings) -> None:
        self._link, self._readings = link, readings
        self._left = _MOST_ABORTS
        self._last_vote_committed = True
        self._is_following = False

    def voted(self, committed: bool) -> None:
        if self._is_following:
            self._report("next vote")
        self._is_following = not committed and self._last_vote_committed and self._left > 0
        self._last_vote_committed = committed
        if self._is_following:
            self._left -= 1
            self._report("abort")

    def round_begins(self) -> None:
        if self._is_following:
            self._report("next round")

    def _report(self, moment: str) -> None:
        held = self._readings.take(with_variables=True).fields()["held"]
        self._link.event("holding", moment=moment, held=held)
