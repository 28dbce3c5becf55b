"""For `resume-parity`: compares each part that a rank holds after a load with what was held at the save."""

from __future__ import annotations

from dataclasses import dataclass, field

from trainquake.history.events import Part
from trainquake.history.layouts import key_of, label
from trainquake.history.resumes import Resume
from trainquake.history.subjects import Round
from trainquake.history.timeline import Timeline
from trainquake.wire import combined

#: A commit's digest is taken as the optimizer has stepped. These kinds are then as a save finds them.
#: The others are updated later in the step, so it is the next commit that shows them as they were saved.
_SET_BY_THE_COMMIT = ("parameters", "optimizer", "outer optimizer", "statistics", "random state")
#: A trainer may work these out anew in each step.
_OFTEN_DERIVED = ("learning rate", "copy", "non-persistent buffers")
_CAUSES = {
    "=": "it was saved, and not loaded",
    "~": "what was saved is not what the job held",
    "-": "it was not saved",
    "?": "it was not saved, or not loaded",
}


@dataclass
class StateNotes:
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: Labels of parts, in order.
    compared: dict[str, None] = field(default_factory=dict)
    not_compared: dict[str, None] = field(default_factory=dict)
    #: Whether it has all of its own state back, so that it should redo its steps bit for bit.
    is_whole: bool = True
    #: The places, in the reference layout, of the parts that are as this very rank had them.
    own: set[int] = field(default_factory=set)


@dataclass
class _Known:
    """The digests that a part may rightly have."""

    own: set[str] = field(default_factory=set)
    others: set[str] = field(default_factory=set)
    #: Its items at a save, and the key of `_CAUSES` that says whether a file has them.
    items: str = ""
    in_file: str = "?"


def compare_state(run: Timeline, resume: Resume) -> StateNotes:
    held, rank, notes = resume.event.held, resume.rank, StateNotes()
    layout = run.records.layouts[held.layout]
    places = layout.places_in(run.sharing.references.get(rank.joined.rank, layout))
    for index, part in enumerate(layout.parts):
        place, items = places.get(index), layout.items(held.items, index)
        is_random, known = part.kind == "random state", _known(run, resume, index, place)
        mine = {combined(items), *(resume.event.restored if part.owner == "torch.random" else ())}
        if is_random and not _is_drawn_from(run, resume, place):
            continue
        # Such as the loaded dict itself.
        if part.kind == "copy" and not (known.own or known.others):
            continue
        notes.is_whole &= (
            bool(mine & known.own)
            or part.kind in ("statistics", *_OFTEN_DERIVED)
            or (
                # Digests of its own may have been sampled out.
                not known.own and not is_random and bool(mine & known.others)
            )
            or place is None
        )
        if not (known.own or known.others) or (is_random and not known.own and not mine & known.others):
            notes.not_compared[label(part)] = None
        elif mine & (known.own | known.others):
            notes.compared[label(part)] = None
            is_own = bool(mine & known.own) or (rank.joined.rank, place) in run.sharing.alike
            if place is not None and is_own and not is_random:
                notes.own.add(place)
                if _was_saved_too_soon(run, resume, part, place, combined(items), known.in_file):
                    notes.problems.append(
                        f"{label(part)} is not what the job took into step {resume.event.step + 1}:"
                        " it was saved before its step had updated it"
                    )
        elif (is_random or known.in_file in "-?") and _is_rebuilt(run, resume, part, place):
            notes.not_compared[label(part)] = None
        elif is_random and known.in_file in "-?":
            notes.warnings.append(
                f"{label(part)} is not in the checkpoint, so a resumed job draws other numbers,"
                " and its redone steps cannot be compared with their first tries"
            )
        else:
            what = layout.first_difference(index, items, known.items)
            notes.problems.append(f"{what} is not what was held at the save: {_CAUSES[known.in_file]}")
    return notes


def _known(run: Timeline, resume: Resume, index: int, place: int | None) -> _Known:
    layout, rank, known = run.records.layouts[resume.event.held.layout], resume.rank, _Known()
    part, statuses = layout.parts[index], set()
    for writer, save in resume.saves:
        saved = run.records.layouts[save.held.layout]
        if (at := layout.places_in(saved).get(index)) is None:
            continue
        found, items = saved.items(save.held.found, at, 1), saved.items(save.held.items, at)
        whole = (
            "=" if set(found) <= {"="} else "-" if part.kind == "random state" or "~" not in found else "~"
        )
        statuses.add(whole)
        is_its_shard = writer.joined.rank == rank.joined.rank
        if is_its_shard and (not known.items or writer.replica == rank.replica):
            known.items = items
        if is_its_shard and writer.replica == rank.replica:
            known.own.add(combined(items))
        elif is_its_shard or part.kind in (
            "random state",
            "statistics",
            "buffers",
            "scheduler",
            "gradient scaler",
        ):
            known.others.add(combined(items))
    known.in_file = min(statuses, key="=~-".index, default="?")
    moves_in_the_step = part.kind in _SET_BY_THE_COMMIT or key_of(part) in run.sharing.changed_by_forward
    rounds = resume.earlier(resume.event.step + (not moves_in_the_step))
    if not (rounds or known.items or moves_in_the_step) and place is not None:
        # With no later commit, only a part that never changes is known.
        rounds = [
            each for each in resume.earlier(resume.event.step) if not run.sharing.changes(each.rank, place)
        ]
    for attempt in rounds:
        if place is not None and (digest := run.sharing.digests(attempt).get(place)):
            if attempt.rank.replica == rank.replica:
                known.own.add(digest)
            elif not resume.saves or attempt.rank.replica in {writer.replica for writer, _ in resume.saves}:
                known.others.add(digest)
    return known


def _was_saved_too_soon(
    run: Timeline, resume: Resume, part: Part, place: int, held: str, in_file: str
) -> bool:
    """A scheduler or an EMA is updated after a commit's digest, so the next shows how a step found it."""
    step = resume.event.step
    saved, first, second = resume.own(step), resume.own(step + 1), resume.redone(step + 1)
    if run.sync != "ddp" or in_file != "=" or not (saved and first and second):
        return False
    if part.kind in _SET_BY_THE_COMMIT or key_of(part) in run.sharing.changed_by_forward:
        return False
    # A trainer may update them after a refused step too, and a skipped step has its digest later.
    follows_on = (
        first.rank.rounds[first.rank.rounds.index(first) - 1] is saved and second is resume.rank.rounds[0]
    )
    states = [each.digest and each.digest.state for each in (saved, first, second)]
    if not (
        follows_on
        and states[0]
        and all(each and each.parameters != states[0].parameters for each in states[1:])
    ):
        return False
    return (
        _digests(run, saved).get(place)
        == held
        == _digests(run, second).get(place)
        != _digests(run, first).get(place)
    )


def _is_drawn_from(run: Timeline, resume: Resume, place: int | None) -> bool:
    lives = [resume.rank, *(each.rank for each in resume.earlier(resume.event.step)[:1])]
    return place is not None and any(run.sharing.is_drawn_from(each, place) for each in lives)


def _is_rebuilt(run: Timeline, resume: Resume, part: Part, place: int | None) -> bool:
    """Whether a part that was never saved is right again after a step, and so is no state of its own."""
    step = resume.event.step + 2
    first, second = (_digests(run, each) for each in (resume.own(step), resume.redone(step)))
    if place in first and place in second and first[place] == second[place]:
        return True
    if part.kind not in _OFTEN_DERIVED:
        return False
    # These count only if they differ where the weights do not.
    reference = run.sharing.references.get(resume.rank.joined.rank)
    weights = [
        at for at, each in enumerate(reference.parts if reference else ()) if each.kind == "parameters"
    ]
    return place not in first or place not in second or any(first.get(at) != second.get(at) for at in weights)


def _digests(run: Timeline, attempt: Round | None) -> dict[int, str]:
    return run.sharing.digests(attempt) if attempt else {}
