"""Asks the probes for more digests than they give by themselves."""

from __future__ import annotations

import math
from collections.abc import Callable

from trainquake.history.events import Digest, Event
from trainquake.history.layouts import digest_at
from trainquake.history.records import Records
from trainquake.host.protocol.messages import Itemize, Message, StopSampling
from trainquake.scenario.models import Job


def sample_until(job: Job) -> float:
    """The step up to which a probe may sample slow digests. Never if nobody knows which step is the last."""
    if "digest_every" in job.model_fields_set or not (job.steps or job.duration):
        return 0
    return job.steps or math.inf


class DigestRequests:
    def __init__(self, records: Records, tell_probes: Callable[[Message], None]) -> None:
        self._records = records
        self._tell_probes = tell_probes
        #: By rank number, the latest digest and its step.
        self._latest: dict[int, tuple[int, Digest]] = {}
        self._asked: set[tuple[int, int]] = set()
        #: The ranks that left out their last digest.
        self._sampled_out: set[tuple[int, int]] = set()
        self._stopped = False

    def stop_sampling(self) -> None:
        """The job's time is up, and its last step needs a digest."""
        self._stopped = bool(sample_until(self._records.plan.job))
        self._tell_probes(StopSampling())

    @property
    def is_owed(self) -> bool:
        current = self._records.current
        return self._stopped and any(
            (own := current(replica).ranks.get(rank)) and own.running and own.step >= self._latest_step
            for replica, rank in self._sampled_out
        )

    @property
    def _latest_step(self) -> int:
        return max(
            (rank.step for ranks in self._records.first_ranks.values() for rank in ranks[-1:]), default=0
        )

    def observe(self, event: Event) -> None:
        """When a part first differs between two replicas, ask for a digest of each of its tensors."""
        if not isinstance(event, Digest):
            return
        (self._sampled_out.add if event.sampled_out else self._sampled_out.discard)(
            (event.replica, event.rank)
        )
        rank = self._records.attempt(event.replica, event.attempt).ranks.get(event.rank)
        layout = None if event.layout is None else self._records.layouts.get(event.layout)
        if layout is None or rank is None or not rank.rounds:
            return
        step = event.step or rank.rounds[-1].step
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
