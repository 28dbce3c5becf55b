"""What each replica was doing when, for the page's lanes and for the trace alike."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from trainquake.history.recoveries import Recovery
from trainquake.history.timeline import Timeline
from trainquake.wire import LIGHTHOUSE
from trainquake.words import seconds


class Span(NamedTuple):
    style: str
    start: float
    end: float
    title: str


#: The page and the trace both ask for them, and a large run's rounds are slow to walk.
_known_steps: WeakKeyDictionary[Timeline, dict[tuple[int, bool], list[Span]]] = WeakKeyDictionary()


def name_of(replica: int) -> str:
    return "lighthouse" if replica == LIGHTHOUSE else f"replica {replica}"


def lives(run: Timeline, replica: int) -> Iterator[Span]:
    for each in run.records.incarnations[replica].values():
        if each.spawned:
            start = each.spawned[0].t
            end = max(start, min([run.end, *(end.t for end in each.exits)]))
            yield Span(
                "training" if replica == LIGHTHOUSE else "waiting", start, end, f"incarnation {each.number}"
            )


def steps(run: Timeline, replica: int, merged: bool = True) -> list[Span]:
    """Its commits. Merged, they make one stretch until something interrupts them."""
    known = _known_steps.setdefault(run, {})
    if (replica, merged) not in known:
        known[replica, merged] = list(_steps(run, replica, merged))
    return known[replica, merged]


def _steps(run: Timeline, replica: int, merged: bool) -> Iterator[Span]:
    usual = run.usual_interval
    stretches: list[tuple[bool | None, float, float, int, int]] = []
    reach = 3 * usual if merged else -1.0
    start = end = 0.0
    first = last = 0
    survived = None
    for rank in run.records.leaders[replica]:
        for attempt in rank.rounds:
            if (commit := attempt.commit) is None or not attempt.committed:
                continue
            if commit.survived is not survived or commit.t - end > reach:
                stretches.append((survived, start, end, first, last))
                survived, first = commit.survived, commit.key[2]
                start = min(commit.t, max(attempt.began, commit.t - usual, end))
            end, last = commit.t, commit.key[2]
    stretches.append((survived, start, end, first, last))
    for kept, start, end, first, last in stretches[1:]:
        title = f"step {first}" if first == last else f"steps {first} to {last}"
        yield Span("training" if kept else "discarded", start, end, title + ", discarded" * (not kept))


def fault(run: Timeline, recovery: Recovery) -> Span:
    hit = recovery.hit
    return Span(
        "fault", hit.start, max(hit.start, min(hit.end, run.end)), f"{hit.label} at step {hit.fired.step}"
    )


def phases(recovery: Recovery) -> Iterator[Span]:
    lengths = list(recovery.phases.items())
    if lengths:
        # A host is waited for once its loss has been noticed.
        lengths.insert(1, ("queue", recovery.queued))
    reached = recovery.hit.end
    for name, length in lengths:
        if length > 0:
            yield Span(name.replace(" ", "-"), reached, reached + length, f"{name}: {seconds(length)}")
            reached += length


def transfers(run: Timeline) -> Iterator[tuple[int, int, Span]]:
    """The donor, the healer and the time of each heal of a rank 0."""
    for attempt in run.lineage.heals:
        if attempt.healed and attempt.quorum.rank == 0 and (donor := run.lineage.donor_round(attempt)):
            source, healer = donor.rank.replica, attempt.rank.replica
            title = f"replica {healer} heals from replica {source}, to step {attempt.quorum.max_step}"
            yield source, healer, Span("transfer", attempt.quorum.t, attempt.healed.t, title)
