"""For `resume-parity`: compares each part that a rank holds after a load with what was held at the save."""

from __future__ import annotations

from dataclasses import dataclass, field

from trainquake.history.events import Part
from trainquake.history.layouts import digest_at, key_of, label
from trainquake.history.model import Rank, Round
from trainquake.history.resumes import Resume
from trainquake.history.timeline import Timeline
from trainquake.host.protocol import combined

#: A commit's digest is taken as the optimizer has stepped. These kinds are then as a save finds them.
#: The others are updated later in the step, so it is the next commit that shows them as they were saved.
_SET_BY_THE_COMMIT = ("parameters", "optimizer", "outer optimizer", "statistics", "random state")
#: A trainer may work these out anew in each step.
_OFTEN_DERIVED = ("learning rate", "copy", "non-persistent buffers")
_NEVER_SAVED = (
    "is not in the checkpoint, so a resumed job draws other numbers,"
    " and its redone steps cannot be compared with their first tries"
)
_CAUSES = {
    "=": "it was saved, and not loaded",
    "~": "what was saved is not what the job held",
    "-": "it was not saved",
    "?": "it was not saved, or not loaded",
}


@dataclass
class StateNotes:
    problems: list[str] = field(default_factory=list)
    #: Of the first problem: the label of its part, and why that is wrong.
    cause: str = ""
    warnings: list[str] = field(default_factory=list)
    #: Labels of parts, in order.
    compared: dict[str, None] = field(default_factory=dict)
    not_compared: dict[str, None] = field(default_factory=dict)
    #: Whether it has all of its own state back, so that it should redo its steps bit for bit.
    is_whole: bool = True
    #: The places, in the reference layout, of the parts that are as this very rank had them.
    own: set[int] = field(default_factory=set)
    #: Whether it has a problem that no fault-free run could clear up, as one may a generator's.
    surely_fails: bool = False

    def add_problem(self, part: Part, text: str, why: str) -> None:
        self.surely_fails |= part.kind != "random state"
        self.problems.append(f"{text}: {why}")
        self.cause = self.cause or f"{label(part)}: {why}"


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
        mine = {combined(items), *(resume.event.restored if is_random else ())}
        if is_random and not _is_drawn_from(run, resume, place):
            continue
        if is_random and not mine & known.own and _is_on_course(run, resume, part, place):
            notes.not_compared[label(part)] = None
            continue
        # Such as the loaded dict itself.
        if part.kind == "copy" and (place is None or not (known.own or known.others)):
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
        elif is_random and rank.start and known.own and not mine & known.own:
            _not_its_own(run, resume, part, place, bool(mine & known.others), notes)
        elif mine & (known.own | known.others):
            notes.compared[label(part)] = None
            is_own = bool(mine & known.own) or (rank.joined.rank, place) in run.sharing.alike
            if place is not None and is_own and not is_random:
                notes.own.add(place)
                if _was_saved_too_soon(run, resume, part, place, combined(items), known.in_file):
                    text = f"{label(part)} is not what the job took into step {resume.event.step + 1}"
                    notes.add_problem(part, text, "it was saved before its step had updated it")
        elif (is_random or known.in_file in "-?") and _is_rebuilt(run, resume, part, place):
            notes.not_compared[label(part)] = None
        elif is_random and known.in_file in "-?":
            notes.warnings.append(f"{label(part)} {_NEVER_SAVED}")
        else:
            what = layout.first_difference(index, items, known.items)
            notes.add_problem(part, f"{what} is not what was held at the save", _CAUSES[known.in_file])
    return notes


def _not_its_own(
    run: Timeline, resume: Resume, part: Part, place: int | None, is_anothers: bool, notes: StateNotes
) -> None:
    """In a job that is one group, each rank has random numbers of its own."""
    if _is_rebuilt(run, resume, part, place):
        notes.not_compared[label(part)] = None
        return
    saved_at = set()
    for rank in (each for each in run.records.ranks if each.label == resume.rank.label):
        for save in rank.saves:
            layout = run.records.layouts[save.held.layout]
            places = (at for at, each in enumerate(layout.parts) if key_of(each) == key_of(part))
            if any(set(layout.items(save.held.found, at, 1)) == {"="} for at in places):
                saved_at.add(save.step)
    if not saved_at:
        whose = f" of {resume.rank.label}" * any(each.label != resume.rank.label for each, _ in resume.saves)
        notes.warnings.append(f"{label(part)}{whose} {_NEVER_SAVED}")
        return
    why = _CAUSES["="] if resume.event.step in saved_at else "this checkpoint lacks it, though others have it"
    why = (
        "it was saved, and another rank's was loaded"
        if is_anothers and resume.event.step in saved_at
        else why
    )
    notes.add_problem(part, f"{label(part)} is not what was held at the save", why)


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
        is_as_itself = is_its_shard and writer.replica == rank.replica
        if rank.start and not is_as_itself:
            is_its_shard = is_as_itself = _were_alike(run, resume, writer, part)
        if is_its_shard and (not known.items or is_as_itself):
            known.items = items
        if is_as_itself:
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
    for round_ in rounds:
        if place is not None and (digest := run.sharing.digests(round_).get(place)):
            if round_.rank.replica == rank.replica:
                known.own.add(digest)
            elif rank.start:
                continue
            elif not resume.saves or round_.rank.replica in {writer.replica for writer, _ in resume.saves}:
                known.others.add(digest)
    return known


def _were_alike(run: Timeline, resume: Resume, writer: Rank, part: Part) -> bool:
    """Whether that rank and the writer held the same of this part, at the step that was saved."""
    commit, found = resume.before.get(resume.event.step), []
    for round_ in commit.rounds if commit else ():
        layout = run.sharing.layout_of(round_)
        if layout and round_.digest and round_.rank.label in (writer.label, resume.rank.label):
            places = (at for at, each in enumerate(layout.parts) if key_of(each) == key_of(part))
            found += [digest_at(round_.digest.parts, at) for at in places]
    return len(found) == 2 and found[0] == found[1]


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
    # A trainer may update them after an aborted step too, and a skipped step has its digest later.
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
    ranks_so_far = [resume.rank, *(each.rank for each in resume.earlier(resume.event.step)[:1])]
    return place is not None and any(run.sharing.is_drawn_from(each, place) for each in ranks_so_far)


def _is_on_course(run: Timeline, resume: Resume, part: Part, place: int | None) -> bool:
    """Whether a generator is, after the first step that can be compared, where it would be with no fault.

    The probe reads it at the first pass, and the job may have drawn from it since its load.
    """
    twin = run.twin.steps if run.twin else {}
    for round_ in resume.rank.rounds:
        if place is None or not round_.committed or not (now := run.sharing.digests(round_).get(place)):
            continue
        marks = twin.get(round_.step, {}).get(resume.rank.joined.global_rank or 0)
        first_try = _digests(run, resume.own(round_.step)).get(place)
        if expected := first_try or (marks and marks.parts.get(label(part))):
            return now == expected
    return False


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


def _digests(run: Timeline, round_: Round | None) -> dict[int, str]:
    return run.sharing.digests(round_) if round_ else {}
