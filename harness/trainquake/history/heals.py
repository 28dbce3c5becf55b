"""Where each heal's time went, and which replicas had to heal again and again."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from trainquake.history.model import Round
from trainquake.history.timeline import Timeline
from trainquake.words import byte_count, seconds

#: A fault may cut one heal short, and the next may meet an aborted step. This many have another cause.
AGAIN_AND_AGAIN = 3


class HealTimes(NamedTuple):
    """Each time is in seconds. What a rank did not live to report, or never got to, is None."""

    healer: Round
    donor: Round | None
    state_dict: float | None
    transfer: float | None
    load: float | None
    bytes: int | None

    @property
    def total(self) -> float:
        return (self.state_dict or 0) + (self.transfer or 0) + (self.load or 0)

    @property
    def rate(self) -> float | None:
        return self.bytes / self.transfer if self.bytes and self.transfer else None

    def describe(self) -> str:
        """Says whose time it was, and then gives the parts."""
        donor = self.donor.rank.label if self.donor else "the donor"
        size = (
            f" of {byte_count(self.bytes)} at {byte_count(self.rate)}/s" if self.bytes and self.rate else ""
        )
        parts = {
            f"state_dict on {donor}": self.state_dict,
            f"the transfer{size}": self.transfer,
            f"load_state_dict on {self.healer.rank.label}": self.load,
        }
        known = sorted(((length, name) for name, length in parts.items() if length is not None), reverse=True)
        said = [f"{seconds(length)} in {name}" for length, name in known]
        if self.transfer is None:
            return f"{said[0]}, and the state never arrived" if said else ""
        return f"{seconds(self.total)}, most of it in {known[0][1].partition(' of ')[0]} ({'; '.join(said)})"


def heal_times(run: Timeline, healer: Round) -> HealTimes:
    donor, received = run.lineage.peer_round(healer), healer.rank.received.get(healer)
    sent, transfer = donor.sent if donor else None, None
    if received is not None:
        # The healer asks at once, and waits while the donor is still in its state_dict.
        transfer = max(0.0, min(received.seconds, received.t - sent.t if sent else math.inf))
    load = healer.healed.seconds if healer.healed else None
    size = received.bytes if received else None
    return HealTimes(healer, donor, sent.seconds if sent else None, transfer, load, size)


def slowest_heal(run: Timeline, start: float, end: float, replica: object = None) -> HealTimes | None:
    """Of any rank of that replica, or of any replica, among those that were under way in that time."""
    ranks = (rank for rank in run.records.ranks if replica in (None, rank.replica))
    rounds = (each for rank in ranks for each in rank.behind if each.started.t <= end)
    rounds = (each for each in rounds if (each.healed or each.ended or each.started).t >= start)
    times = (heal_times(run, each) for each in rounds if each.started.peer)
    return max((each for each in times if each.total), key=lambda each: each.total, default=None)


def repeated_heals(run: Timeline) -> Iterator[list[Round]]:
    """The heals of one replica with no new fault between them, wherever there are too many."""
    for rank in (each for each in run.records.ranks if each.joined.rank == 0):
        tries = (each for each in rank.behind if each.started.peer and each.started.t <= run.end)
        for _, group in itertools.groupby(tries, lambda each: run.injection_before(each.started.t)):
            if len(heals := list(group)) >= AGAIN_AND_AGAIN:
                yield heals


def describe_repeats(run: Timeline, heals: list[Round]) -> str:
    first, last = heals[0], heals[-1]
    kept_up = any(
        each.committed and not each.started.peer
        for each in first.rank.rounds
        if each.started.t > first.started.t
    )
    verb = "healed" if any(each.healed for each in heals) else "began to heal"
    text = f"replica {first.rank.replica} {verb} {len(heals):,} times" + ", and never caught up" * (
        not kept_up
    )
    if slowest := slowest_heal(run, first.started.t, last.started.t, first.rank.replica):
        text += f"; the slowest heal took {slowest.describe()}"
        timeout = first.rank.joined.collective_timeout
        if timeout and slowest.total > timeout:
            text += (
                f", and its peers give up a collective after {seconds(timeout)}: raise that, or heal faster"
            )
    return text


def repeats_between(run: Timeline, start: float, end: float, replica: object = None) -> str:
    """A sentence on a replica that healed again and again in that time, or nothing."""
    for heals in repeated_heals(run):
        within = [each for each in heals if start <= each.started.t <= end]
        if len(within) >= AGAIN_AND_AGAIN and replica in (None, heals[0].rank.replica):
            return describe_repeats(run, within)
    return ""
