"""Sums up the uneventful rounds of ranks other than 0, which are most of a large history."""

from __future__ import annotations

import math

from trainquake.history.events import Rates, State
from trainquake.history.subjects import Round, RoundKey


class Uneventful:
    """What is kept of one step's uneventful rounds."""

    __slots__ = ("counts", "losses", "participants", "rates", "states", "t")

    def __init__(self, replicas: int, participants: int) -> None:
        self.participants = participants
        #: For each rank, those of the one round that is kept whole. The rounds that are not all had them.
        self.states: dict[int, State | None] = {}
        self.rates: dict[int, Rates] = {}
        #: For each replica, the sum of those rounds' losses, and their number.
        self.losses = [0.0] * replicas
        self.counts = [0] * replicas
        #: The first of their votes.
        self.t = math.inf

    def add_to(self, losses: dict[int, float], counts: dict[int, int]) -> None:
        for replica, count in enumerate(self.counts):
            if count:
                losses[replica] = losses.get(replica, 0.0) + self.losses[replica]
                counts[replica] = counts.get(replica, 0) + count


class Sums:
    def __init__(self, replicas: int) -> None:
        self._replicas = replicas
        #: By round key, with the identity of the members standing for them.
        self._steps: dict[tuple[int, int, int], Uneventful] = {}

    def of(self, key: RoundKey) -> Uneventful | None:
        return self._steps.get((key[0], id(key[1]), key[2]))

    def forget(self, key: RoundKey) -> None:
        self._steps.pop((key[0], id(key[1]), key[2]), None)

    def take(self, attempt: Round) -> bool:
        """Enter a committed round, if nothing that a check could ask for is lost by that."""
        vote, sent, digest = attempt.vote, attempt.contribution, attempt.digest
        if vote is None or sent is None or digest is None or attempt.held_out is not None:
            return False
        if vote.loss is None or not vote.finite or sent.samples or not sent.counts:
            return False
        key = attempt.quorum.quorum_id, id(attempt.members), vote.step
        try:
            step = self._steps[key]
            state = step.states[vote.rank]
        except KeyError:
            step = self._steps.setdefault(key, Uneventful(self._replicas, vote.participants))
            step.states[vote.rank], step.rates[vote.rank] = digest.state, vote.rates
            return False
        if vote.participants != step.participants or (state is None and not digest.sampled_out):
            return False
        if (state is not digest.state and state != digest.state) or vote.rates != step.rates[vote.rank]:
            return False
        step.losses[vote.replica] += vote.loss
        step.counts[vote.replica] += 1
        if vote.t < step.t:
            step.t = vote.t
        return True
