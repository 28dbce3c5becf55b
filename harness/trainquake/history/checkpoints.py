"""Which of a job's saves it could have resumed from, and which have failed."""

from __future__ import annotations

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from trainquake.history.events import FileOperation, Saved
from trainquake.history.model import Rank
from trainquake.history.records import Records


class FailedSave(NamedTuple):
    operation: FileOperation
    #: Whether the job went on as if it had not failed.
    carried_on: bool


class _Save(NamedTuple):
    """One rank's part of a checkpoint."""

    rank: Rank
    step: int
    t: float
    #: With N for each number.
    name: str
    in_background: bool


def last_complete(records: Records, before: float, resumed_from: int, unread: int = 0) -> int:
    """The step of the last checkpoint that was surely whole at that time, or 0. `unread` is left out."""
    lost = {(each.operation.step, each.operation.attempt) for each in failed_saves(records)}
    damage = [each for each in records.file_operations if each.kind == "corrupt" and each.t < before]

    def is_sound(step: int, attempt: int, t: float) -> bool:
        is_damaged = any(each.step == step and each.t >= t for each in damage)
        return t < before and step != unread and (step, attempt) not in lost and not is_damaged

    if records.checkpoints:
        # A built-in workload says so itself.
        return max(
            (each.step for each in records.checkpoints if is_sound(each.step, each.attempt, each.t)),
            default=0,
        )
    saves = [each for each in saves_of(records) if is_sound(each.step, each.rank.joined.attempt, each.t)]
    # Files of another name, such as the best model so far, are not meant to be resumed from.
    names = {each.name for each in saves if not _is_at_a_signal(records, each)}
    read = {name_pattern(each.path) for each in records.disk_reads} or _names_read(records)
    at_that_step = {each.name for each in saves if each.step == resumed_from}
    names = names & read or names & _names_read(records) or names & at_that_step or names
    # A handler's own file counts if it is read, and takes the place of no later save.
    names |= read
    done: dict[tuple[int, str], list[bool]] = defaultdict(list)
    for each in (each for each in saves if each.name in names):
        done[each.step, each.rank.start].append(
            all(_went_on(records, rank, each) for rank in _party(records, each.rank))
        )
    return max((step for (step, _), writers in done.items() if all(writers)), default=0)


def _is_at_a_signal(records: Records, save: _Save) -> bool:
    handled = (each for each in records.injections.values() if each.signalled)
    return any(save.rank.joined.t <= each.fired.t <= save.t for each in handled)


def has_a_checkpoint(records: Records) -> bool:
    """Whether whoever starts the job now would tell it to resume."""
    finished = (save for rank in records.ranks for save in rank.finished_saves if not save.failed)
    return bool(last_complete(records, math.inf, 0)) or any(finished)


def saves_of(records: Records) -> list[_Save]:
    """Those with an optimizer or a count of steps. Without any, weights may be all that the job saves, or its
    checkpoints may be files that the probe did not see it save.
    """
    written = {(each.attempt, each.step) for each in records.file_operations}
    seen = [
        (rank, each)
        for rank in records.ranks
        for each in rank.saves
        # Lightning saves to memory, and then writes that out.
        if each.file or (each.attempt, each.step) in written
    ]
    found = [(rank, each) for rank, each in seen if each.has_step or _holds(records, each, "optimizer")]
    if not any(rank.start for rank in records.ranks):
        # Under torchft a checkpoint has its count of steps, or at least an optimizer.
        return [_Save(rank, each.step, each.t, each.file, each.in_background) for rank, each in found]
    with_weights = found or [(rank, each) for rank, each in seen if _holds(records, each, "parameters")]
    final = final_names(records)
    uploads_later = any(
        each.request and each.background and each.step > 0 for each in records.file_operations
    )
    saves = [
        _Save(rank, each.step, each.t, final(each), each.in_background or uploads_later)
        for rank, each in with_weights
    ]
    if found:
        return saves
    unseen = list(_from_file_operations(records, {save.name for save in saves}))
    if _recurring((save.name, save.step) for save in unseen if save.name):
        recurring = _recurring((save.name, save.step) for save in saves)
        saves = [save for save in saves if save.name in recurring]
    return saves + unseen


def _recurring(written: Iterable[tuple[str, int]]) -> set[str]:
    """The names that several steps have written. Beside those, what one step has written is an export."""
    return {name for name, steps in Counter(name for name, _ in set(written)).items() if steps > 1}


def final_names(records: Records) -> Callable[[Saved], str]:
    """Gives the name that a save's file has once it is renamed, with N for each number."""
    renames = defaultdict(list)
    for operation in (each for each in records.file_operations if each.kind == "rename"):
        renames[operation.step, os.path.basename(operation.path)].append(operation)

    def final_name(save: Saved) -> str:
        later = (
            each for each in renames.get((save.step, os.path.basename(save.path)), ()) if each.t > save.t
        )
        return next((name_pattern(each.to) for each in later), save.file)

    return final_name


def failed_saves(records: Records) -> Iterator[FailedSave]:
    """Each save's last error, unless that operation was tried again. A failure to delete spoils none."""
    errors: dict[tuple[int, int, int, int], dict[tuple[str, str], FileOperation]] = defaultdict(dict)
    for each in records.file_operations:
        if each.step >= 0 and each.kind not in ("open", "read", "delete", "corrupt"):
            of_its_save = errors[each.replica, each.attempt, each.rank, each.step]
            # `shutil.move` copies what it could not rename.
            what = "create" if each.kind == "rename" else each.kind, name_pattern(each.to or each.path)
            if each.error:
                of_its_save[what] = each
            else:
                of_its_save.pop(what, None)
    for operation in (min(each.values(), key=lambda each: each.t) for each in errors.values() if each):
        rank = rank_of(records, operation)
        save = rank and _Save(rank, operation.step, operation.t, "", operation.background)
        yield FailedSave(operation, bool(save and _went_on(records, save.rank, save)))


def rank_of(records: Records, operation: FileOperation) -> Rank | None:
    who = operation.replica, operation.attempt, operation.rank
    alike = (
        each
        for each in reversed(records.ranks)
        if (each.replica, each.joined.attempt, each.joined.rank) == who
    )
    return next((each for each in alike if each.joined.t <= operation.t), None)


def _from_file_operations(records: Records, seen: set[str]) -> Iterator[_Save]:
    """For a job that saves with NumPy, say, or on a thread of its own: each step's files, taken together.

    `seen` has the names of the files that the probe did see it save.
    """
    steps: dict[tuple[int, int], list[FileOperation]] = defaultdict(list)
    for each in records.file_operations:
        if each.step > 0 and each.kind in ("create", "rename"):
            steps[each.attempt, each.step].append(each)
    names = {key: _names_left(own) for key, own in steps.items()}
    counts = Counter(name for own in names.values() for name in own)
    # Beside saves that were seen, a file that is written at most steps only reports progress.
    rounds = max((len(rank.rounds) for rank in records.ranks), default=0)
    seen = seen and seen | {name for name, count in counts.items() if count > rounds / 2}
    read, previous = _names_read(records) & counts.keys(), 0
    # A job may fetch all its files, and not only its checkpoints.
    needed = read & _recurring((name, step) for (_, step), own in names.items() for name in own) or read
    for key, (*_, last) in steps.items():
        if needed <= names[key] and (needed or names[key]) - seen and (rank := rank_of(records, last)):
            # The state that a thread writes is older than its writing, and no older than the save before.
            step = previous if last.background and needed else last.step
            yield _Save(rank, step, last.t, min(needed - seen, default=""), last.background)
            previous = last.step


def _names_left(operations: list[FileOperation]) -> set[str]:
    renamed = {each.path for each in operations if each.kind == "rename"}
    return {
        name_pattern(each.to or each.path) for each in operations if (each.to or each.path) not in renamed
    }


def _names_read(records: Records) -> set[str]:
    return {name_pattern(each.path) for each in records.file_operations if each.kind == "open"}


def name_pattern(path: str) -> str:
    """A file's name, with N for each number."""
    return path_pattern(os.path.basename(path))


def path_pattern(path: str) -> str:
    return re.sub(r"\d+", "N", path)


def _holds(records: Records, save: Saved, kind: str) -> bool:
    layout = records.layouts[save.held.layout]
    places = (place for place, part in enumerate(layout.parts) if part.kind == kind)
    return any("=" in layout.items(save.held.found, place, 1) for place in places)


def _party(records: Records, rank: Rank) -> list[Rank]:
    """The ranks that may have a part in that one's save."""
    return [each for each in records.ranks if each.start == rank.start] if rank.start else [rank]


def _went_on(records: Records, rank: Rank, save: _Save) -> bool:
    """A file is often renamed after it is written, so the writer has to have gone on to its next step."""
    since = save.t
    if save.in_background:
        later = (each.t for each in save.rank.saves if each.step > save.step)
        since = min(later, default=math.inf if save.rank.saves else since)
    if not rank.start:
        return any(each.committed and each.started.t > since for each in reversed(rank.rounds))
    # A handler of SIGTERM may exit from inside a save.
    faults, ended = (each.fired.t for each in records.injections.values()), rank.ended
    if ended and ended.clean and not any(save.t <= t <= ended.t for t in faults):
        return True
    # Another rank may be through with its part before the writer is.
    since = since if rank is save.rank or save.in_background else 0.0
    return any(
        each.started.max_step >= save.step and each.started.t > since for each in reversed(rank.rounds)
    )
