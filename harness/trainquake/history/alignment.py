"""Finds the step that a job without a count of steps has started from, by what it holds and what it read.

The controller asks as the job starts, to aim its faults. The timeline asks again, of the whole history.
"""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterator

from trainquake.history import events as ev
from trainquake.history.layouts import PartIndex, digest_at
from trainquake.history.model import Rank
from trainquake.history.records import Records
from trainquake.history.whole_tensors import held_after, held_at_the_start, is_among
from trainquake.host.protocol import combined


def align(records: Records) -> None:
    """Number each start's steps from where most of its ranks seem to have begun."""
    starts: dict[str, list[tuple[Rank, ev.Began | ev.Resumed]]] = defaultdict(list)
    for rank in records.ranks:
        if rank.start and (event := rank.resumed or rank.began):
            starts[rank.start].append((rank, event))
    for ranks in list(starts.values())[1:]:
        resharded = _steps_as_whole_tensors(records, [rank for rank, _ in ranks])
        steps = Counter(resharded or (step_held(records, rank, event.held, event.t) for rank, event in ranks))
        for rank, event in ranks:
            if shift := max(steps, key=lambda step: (steps[step], step == event.step)) - event.step:
                _renumber(records, rank, event, shift)
        for rank, _ in ranks:
            if _has_only_warmed_up(records, rank):
                rank.rounds.clear()
                rank.began = None


def _steps_as_whole_tensors(records: Records, ranks: list[Rank]) -> list[int]:
    """The step at which a start on another number of ranks held the same weights, or the same moments."""
    if not records.changes_ranks or (held := held_at_the_start(ranks)) is None:
        return []
    earlier: dict[str, list[Rank]] = defaultdict(list)
    for other in records.ranks:
        if other.joined.t < ranks[0].joined.t and other.joined.world != ranks[0].joined.world:
            earlier[other.start].append(other)
    states = [
        (step, held_after(others, step))
        for others in earlier.values()
        for step in {event.step for event in others[0].shards}
    ]
    saved = {save.step for others in earlier.values() for other in others for save in other.saves}
    for kind in ("parameters", "optimizer"):
        groups = [group for group in held if group.kind == kind]
        steps = [
            step for step, then in states if groups and all(is_among(each, held, then) for each in groups)
        ]
        # A job that has not loaded its weights may still have loaded the rest.
        if any(steps):
            return [max(saved.intersection(steps) or steps)]
    return []


def _has_only_warmed_up(records: Records, rank: Rank) -> bool:
    """Whether it made some passes or updates, and then found that it had no step left to make.

    Its load need not have been seen. The files that it leaves show whether it has done harm.
    """
    if not (rank.began and rank.rounds and rank.ended and rank.ended.clean):
        return False
    last, until = rank.rounds[-1], rank.saves[0].t if rank.saves else rank.ended.t
    if not any(round_.committed for round_ in rank.rounds):
        return True
    if (finished := records.restarted_when_finished) and finished.t < rank.joined.t:
        return last.step < finished.step
    ranks = [other for other in records.ranks if other.joined.t <= rank.joined.t]
    earlier = [other for other in ranks if other.start != rank.start]
    if any(last.started.t < read.t <= until for read in records.disk_reads):
        # What it loaded may be a copy, which it had fetched before it warmed up.
        ranks = earlier
    exported = (step for save in rank.saves for step in steps_with(records, earlier, save.held, "parameters"))
    return any(step > last.step for step in (*steps_read(records, ranks, until), *exported))


def step_held(records: Records, rank: Rank, held: ev.Held, now: float) -> int:
    earlier = [
        other for other in records.ranks if other.start != rank.start and other.joined.t < rank.joined.t
    ]
    weights, moments = (steps_with(records, earlier, held, kind) for kind in ("parameters", "optimizer"))
    own = _digests(records, held, "parameters")
    is_initial = bool(own) and any(
        other.began and _digests(records, other.began.held, "parameters") == own for other in earlier
    )
    # Weights may stay as they were for a while, as under a learning rate of 0.
    weights = set() if is_initial else weights
    saved = {save.step for other in earlier for save in other.saves}
    read = steps_read(records, earlier, now)
    for known in (set(read), saved):
        if steps := (weights & known) or (moments & known):
            return max(steps)
    trained = max(weights or moments, default=0)
    if (weights or moments) and not (read and saved):
        return trained
    # Where no hook saw the save, a file may be older than it seems: its writer may have begun some steps
    # late, or have been killed just before the rename that it had announced.
    if trained and trained < read[-1] and not _steps_written(records, now) <= saved:
        return trained
    # A job may read a file only to find that it is damaged.
    lacks_moments = not _digests(records, held, "optimizer") and _has_had_moments(records, earlier)
    return read[-1] if read and not is_initial and (weights or not lacks_moments) else 0


def holds_a_save(records: Records, rank: Rank, held: ev.Held) -> bool:
    """Whether those are weights that an earlier start has had, and not the rank's own latest."""
    earlier = [other for other in records.ranks if other.start != rank.start]
    own = steps_with(records, [rank], held, "parameters")
    return not own and bool(steps_with(records, earlier, held, "parameters"))


def steps_with(records: Records, ranks: list[Rank], held: ev.Held, kind: str) -> set[int]:
    """At which those ranks held the same parts of that kind."""
    if not (wanted := _digests(records, held, kind)):
        return set()
    found = {
        save.step for rank in ranks for save in rank.saves if _digests(records, save.held, kind) == wanted
    }
    for round_ in (round_ for rank in ranks for round_ in rank.rounds):
        if (digest := round_.digest) and digest.layout is not None:
            indexes = _indexes(records.layouts[digest.layout], kind)
            if sorted(digest_at(digest.parts, index) for index in indexes) == wanted:
                found.add(round_.step)
    return found


def _has_had_moments(records: Records, ranks: list[Rank]) -> bool:
    digests = (round_.digest for rank in ranks for round_ in rank.rounds[:1])
    return any(
        _indexes(records.layouts[own.layout], "optimizer")
        for own in digests
        if own and own.layout is not None
    )


def _digests(records: Records, held: ev.Held, kind: str) -> list[str]:
    layout = records.layouts[held.layout]
    return sorted(combined(layout.items(held.items, index)) for index in _indexes(layout, kind))


def _indexes(layout: PartIndex, kind: str) -> list[int]:
    """An optimizer that has not stepped has no items, and would match any other."""
    return [index for index, part in enumerate(layout.parts) if part.kind == kind and part.items]


def steps_read(records: Records, earlier: list[Rank], now: float) -> list[int]:
    """Of the files that have been read since the last start trained, the step at which each was written."""
    since = max((rank.rounds[0].started.t for rank in earlier if rank.rounds), default=0.0)
    saved = {save.path: save.step for rank in earlier for save in rank.saves}
    written = dict(_files_written(records, now))
    loads = [read.path for read in records.disk_reads if since < read.t <= now]
    opens = [
        f"/{each.path}" for each in records.file_operations if each.kind == "open" and since < each.t <= now
    ]

    def steps_of(paths: list[str]) -> list[int]:
        steps = (
            next((step for name, step in written.items() if path.endswith(f"/{name}")), saved.get(path, 0))
            for path in paths
        )
        return list(filter(None, steps))

    return steps_of(loads) or steps_of(opens)


def _steps_written(records: Records, now: float) -> set[int]:
    creations = (each for each in records.file_operations if each.kind == "create" and each.t <= now)
    return {each.step for each in creations if each.step > 0 and each.number}


def _files_written(records: Records, now: float) -> Iterator[tuple[str, int]]:
    """By the path from the checkpoint folder, through every renaming."""
    written: dict[str, int] = {}
    for operation in (each for each in records.file_operations if each.t <= now):
        if operation.kind in ("create", "mkdir") and operation.step >= 0:
            written[operation.path] = operation.step
        elif operation.kind == "rename":
            moved = [path for path in written if os.path.join(path, "").startswith(f"{operation.path}/")]
            written |= {operation.to + path.removeprefix(operation.path): written.pop(path) for path in moved}
            written.setdefault(operation.to, max(operation.step, 0))
    return iter(written.items())


def _renumber(records: Records, rank: Rank, event: ev.Began | ev.Resumed, shift: int) -> None:
    who = {"t": event.t, "replica": event.replica, "attempt": event.attempt, "rank": event.rank}
    if step := event.step + shift:
        rank.began, rank.resumed = None, ev.Resumed(**who, step=step, held=event.held)  # type: ignore[arg-type]
    else:
        rank.began, rank.resumed = ev.Began(**who, step=0, held=event.held), None  # type: ignore[arg-type]
    for round_ in rank.rounds:
        round_.started.step = round_.started.max_step = round_.started.step + shift
        if round_.ended:
            round_.ended.step += shift
    until = rank.ended.t if rank.ended else float("inf")
    operations = (
        each
        for each in records.file_operations
        if (each.replica, each.rank) == (event.replica, event.rank)
        and event.t < each.t <= until
        and each.step >= 0
    )
    numbered: list[ev.Saved | ev.SaveFinished | ev.FileOperation | ev.Shards] = [
        *rank.shards,
        *rank.saves,
        *rank.finished_saves,
        *operations,
    ]
    for later in numbered:
        later.step += shift
