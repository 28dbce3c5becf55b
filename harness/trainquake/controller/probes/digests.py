"""Asks the probes for more digests than they give by themselves."""

from __future__ import annotations

from collections.abc import Callable

from trainquake.history.events import Digest, Event
from trainquake.history.layouts import digest_at
from trainquake.history.records import Records
from trainquake.host.protocol.messages import Itemize, Message, StopSampling
from trainquake.scenario.models import Job

#: A rank whose digest is this many steps late is not keeping up, and the run does not wait for it.
_STEPS_TO_REPORT = 3


def digest_interval(job: Job) -> int:
    """0 lets a probe sample slow digests. It may not if nobody knows which step is the last."""
    return (
        job.digest_every if "digest_every" in job.model_fields_set or not (job.steps or job.duration) else 0
    )


class DigestRequests:
    def __init__(self, records: Records, tell_probes: Callable[[Message], None]) -> None:
        self._records = records
        self._tell_probes = tell_probes
        #: By rank number, the latest digest and its step.
        self._latest: dict[int, tuple[int, Digest]] = {}
        self._asked: set[tuple[int, int]] = set()
        #: By replica and rank, the step of its last digest, and of the last that it was free to leave out.
        self._reported: dict[tuple[int, int], int] = {}
        self._sampled: dict[tuple[int, int], int] = {}
        self._stopped = False

    def stop_sampling(self) -> None:
        """The job has run its length, and its last step needs a digest."""
        self._stopped = True
        self._tell_probes(StopSampling())

    @property
    def is_owed(self) -> bool:
        """Whether a rank has yet to report the first step that no probe was free to leave out."""
        if not (self._stopped and self._sampled):
            return False
        wanted, current = max(self._sampled.values()) + 1, self._records.current
        return self._latest_step <= wanted + _STEPS_TO_REPORT and any(
            step < wanted and (own := current(replica).ranks.get(rank)) and own.running
            for (replica, rank), step in self._reported.items()
        )

    @property
    def _latest_step(self) -> int:
        return max(
            (rank.step for ranks in self._records.first_ranks.values() for rank in ranks[-1:]), default=0
        )

    def observe(self, event: Event) -> None:
        if not isinstance(event, Digest):
            return
        rank = self._records.attempt(event.replica, event.attempt).ranks.get(event.rank)
        if rank is None or not rank.rounds:
            return
        step = event.step or rank.rounds[-1].step
        self._reported[event.replica, event.rank] = step
        if event.sampling:
            self._sampled[event.replica, event.rank] = step
            if self._stopped:
                # A rank that has started since then has not been told.
                self._tell_probes(StopSampling())
        self._itemize_what_differs(event, step)

    def _itemize_what_differs(self, event: Digest, step: int) -> None:
        """When a part first differs between two replicas, ask for a digest of each of its tensors."""
        layout = None if event.layout is None else self._records.layouts.get(event.layout)
        if layout is None:
            return
        other_step, other = self._latest.get(event.rank, (0, event))
        self._latest[event.rank] = step, event
        if step != other_step or other.layout != event.layout or other.parts == event.parts:
            return
        differing = {
            (event.rank, place)
            for place, part in enumerate(layout.parts)
            if part.kind not in ("random state", "statistics")
            and digest_at(event.parts, place) != digest_at(other.parts, place)
        }
        if not differing <= self._asked:
            self._asked |= differing
            self._tell_probes(Itemize())
