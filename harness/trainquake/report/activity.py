"""What each replica was doing when, for the page's lanes and for the trace alike."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from trainquake.history.recoveries import Recovery
from trainquake.history.timeline import Timeline
from trainquake.host.protocol import Component, is_service
from trainquake.words import seconds


class Span(NamedTuple):
    style: str
    start: float
    end: float
    title: str


#: The page and the trace both ask for them, and a large run's rounds are slow to walk.
_known_steps: WeakKeyDictionary[Timeline, dict[tuple[Component, bool], list[Span]]] = WeakKeyDictionary()


def name_of(run: Timeline, component: Component) -> str:
    return component if isinstance(component, str) else f"{run.plan.job.terms.replica} {component}"


def attempts(run: Timeline, component: Component) -> Iterator[Span]:
    for each in run.records.attempts[component].values():
        if each.spawned:
            start = each.spawned[0].t
            end = max(start, min([run.end, *(end.t for end in each.exits)]))
            yield Span(
                "training" if is_service(component) else "waiting", start, end, f"attempt {each.number}"
            )


def downtimes(run: Timeline, component: Component) -> Iterator[Span]:
    """From each crash until its replica has joined again, or its service listens."""
    joins = [rank.joined.t for rank in run.records.first_ranks.get(component, ())]
    joins += [each.listening for each in run.records.attempts[component].values() if each.listening]
    for crash in (each for each in run.crashes if each.component == component):
        end = min((t for t in joins if t > crash.t), default=run.end)
        yield Span("down", crash.t, end, f"down for {seconds(end - crash.t)}: {crash.cause}")


def saves(run: Timeline, component: Component) -> Iterator[Span]:
    for rank in run.records.first_ranks.get(component, ()):
        for each in (each for each in rank.saves if each.file):
            title = f"saved {each.file} at step {each.step}, in {seconds(each.seconds)}"
            yield Span("save", each.t - each.seconds, each.t, title)


def steps(run: Timeline, component: Component, merged: bool = True) -> list[Span]:
    """Its commits. Merged, they make one stretch until something interrupts them."""
    known = _known_steps.setdefault(run, {})
    if (component, merged) not in known:
        known[component, merged] = list(_steps(run, component, merged))
    return known[component, merged]


def _steps(run: Timeline, component: Component, merged: bool) -> Iterator[Span]:
    usual = run.usual_interval
    stretches: list[tuple[bool | None, float, float, int, int]] = []
    reach = 3 * usual if merged else -1.0
    start = end = 0.0
    first = last = 0
    survived = None
    for rank in run.records.first_ranks[component]:
        for round_ in rank.rounds:
            if (commit := round_.commit) is None or not round_.committed:
                continue
            if commit.survived is not survived or commit.t - end > reach:
                stretches.append((survived, start, end, first, last))
                survived, first = commit.survived, commit.key[2]
                start = min(commit.t, max(round_.work_began, commit.t - usual, end))
            end, last = commit.t, commit.key[2]
    stretches.append((survived, start, end, first, last))
    for kept, start, end, first, last in stretches[1:]:
        title = f"step {first}" if first == last else f"steps {first} to {last}"
        yield Span("training" if kept else "discarded", start, end, title + ", discarded" * (not kept))


def fault(run: Timeline, recovery: Recovery) -> Span:
    injection = recovery.injection
    return Span(
        "fault",
        injection.start,
        max(injection.start, min(injection.end, run.end)),
        f"{injection.label} at step {injection.fired.step}",
    )


def phases(recovery: Recovery) -> Iterator[Span]:
    lengths = list(recovery.phases.items())
    if lengths:
        # A host is waited for once its loss has been noticed.
        lengths.insert(1, ("queue", recovery.queued))
    reached = recovery.injection.end
    for name, length in lengths:
        if length > 0:
            yield Span(name.replace(" ", "-"), reached, reached + length, f"{name}: {seconds(length)}")
            reached += length


def transfers(run: Timeline) -> Iterator[tuple[int, int, Span]]:
    """The donor, the healer and the time of each heal of a rank 0."""
    for round_ in run.lineage.heals:
        if round_.healed and round_.started.rank == 0 and (donor := run.lineage.peer_round(round_)):
            source, healer = donor.rank.replica, round_.rank.replica
            title = f"replica {healer} heals from replica {source}, to step {round_.started.max_step}"
            yield source, healer, Span("transfer", round_.started.t, round_.healed.t, title)
