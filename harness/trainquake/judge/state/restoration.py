"""What was held at a save is held after its load, or before it is next used."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from trainquake.history.model import Rank
from trainquake.history.outcomes import outcome_of
from trainquake.history.resumes import Resume, resumes
from trainquake.history.timeline import Timeline
from trainquake.judge.anomaly import Anomaly
from trainquake.judge.state.comparison import (
    LIKE_WEIGHTS,
    NUMBER,
    TENSORS,
    Difference,
    HeldState,
    Pairing,
    distance,
)
from trainquake.judge.state.habits import habits_of
from trainquake.judge.state.pairings import around_saves, load_with_save
from trainquake.judge.state.resharding import differences_as_whole_tensors

#: A commit's digest shows these as a save finds them. The trainer changes the others later in its step.
_SET_BY_THE_COMMIT = ("parameters", "optimizer", "outer optimizer", "statistics", "scheduler")


@dataclass
class NotRestored:
    difference: Difference
    anomaly: Anomaly
    #: Whether the job cannot be right without it, as far as that shows when its outcome cannot be compared.
    is_needed: bool
    #: Of a variable that the job moves and carries from step to step: whether it has begun again.
    is_reset: bool = False
    rank: Rank | None = None
    #: Whether the job takes it from a save into the next step as it is.
    is_carried: bool = False

    @property
    def count(self) -> int:
        """Of a counter that has begun again, how far it had got. Otherwise 0."""
        return distance(self.difference.own, self.difference.other) if self.is_reset else 0


def not_restored(run: Timeline) -> tuple[list[NotRestored], list[str]]:
    """Of all resumes, and the labels of the parts that were compared."""
    found, compared = [], dict[str, None]()
    for resume in resumes(run):
        pairing = load_with_save(run, resume)
        compared |= dict.fromkeys(pairing.compared())
        is_known = bool(resume.saves or resume.own(resume.event.step + 1))
        remade = _remade_before_a_step(run, resume.rank)
        differences = (
            differences_as_whole_tensors(run, resume, pairing)
            if resume.is_resharded
            else pairing.differences()
        )
        for difference in differences:
            if (is_known or difference.kind in _SET_BY_THE_COMMIT) and not _is_rebuilt(
                run, resume, difference.name
            ):
                _refine_cause(run, resume, difference)
                step = resume.event.step
                anomaly = difference.anomaly(
                    "not restored", resume.event.t, step + 1, resume.rank.label, resumed=step
                )
                anomaly.line = _line_of_the_load(run, resume)
                is_carried = difference.name not in remade
                # A part that has moved since its load is still the save's, unless a pass's noise has gone in.
                follows_its_save = is_carried or (
                    difference.name != difference.owner and difference.name not in habits_of(run).own
                )
                is_needed = follows_its_save and _is_needed(run, difference, pairing)
                is_reset = is_carried and _is_reset(run, resume, difference)
                found.append(NotRestored(difference, anomaly, is_needed, is_reset, resume.rank, is_carried))
        found += _detached(run, resume, pairing)
        found += [] if resume.is_resharded else _anothers_random_state(run, resume, pairing)
    return found, list(compared)


def _remade_before_a_step(run: Timeline, rank: Rank) -> set[str]:
    """What the job changes or drops on its way from a save into a step. A save says nothing of those."""
    names = set[str]()
    for save, after in around_saves(run, rank.label):
        names |= {difference.name for difference in Pairing(after, [save]).differences()}
        names |= save.variables.keys() - after.variables.keys()
    return names


def _is_rebuilt(run: Timeline, resume: Resume, name: str) -> bool:
    """Whether the first step after the resume has it as that step's first try did, or the twin."""
    step, twin = resume.event.step + 1, run.references.twin
    if (own := HeldState.after(run, resume.redone(step))) is None or (
        value := own.by_name().get(name)
    ) is None:
        return False
    first_try = HeldState.after(run, resume.own(step))
    twins = (
        twin.steps.get(step, {}).get(resume.rank.label)
        if twin and step <= outcome_of(run).regular_until
        else None
    )
    return value in (first_try and first_try.by_name().get(name), twins and twins.parts.get(name))


def _is_needed(run: Timeline, difference: Difference, pairing: Pairing) -> bool:
    habits, kind = habits_of(run), difference.kind
    if kind in (TENSORS, LIKE_WEIGHTS):
        # A copy of some part has that part's bits, and so seems to have been saved.
        is_a_copy = any(difference.other[-8:] in state.digests for state in pairing.others)
        return difference.cause == "not loaded" and not is_a_copy
    if kind in (NUMBER, "random state", "learning rate", "non-persistent buffers"):
        return False
    return difference.owner in habits.models or habits.moves(difference.name) > 0.5


def _is_reset(run: Timeline, resume: Resume, difference: Difference) -> bool:
    if difference.name != difference.owner:
        return False
    starts = (rank.began for rank in run.records.ranks if rank.label == resume.rank.label and rank.began)
    initial = next((began.held.variables.get(difference.name) for began in starts), None)
    if initial == difference.other:
        # A module that has never left its mode may have been left in the other.
        return difference.name.endswith(".training")
    return difference.kind == LIKE_WEIGHTS or difference.own in (initial, "0", "0.0")


def _detached(run: Timeline, resume: Resume, pairing: Pairing) -> Iterator[NotRestored]:
    """Modules that were trained, and whose optimizer now holds other tensors, as after `assign=True`."""
    now = HeldState.after(run, resume.redone(resume.event.step + 1))
    before = HeldState.after(run, resume.own(resume.event.step)) or next(iter(pairing.others), None)
    if now is None or before is None:
        return
    trained, untrained, was_trained = (
        {part.owner for part in state.layout.parts if part.kind == kind}
        for state, kind in ((now, "parameters"), (now, "other parameters"), (before, "parameters"))
    )
    for owner in sorted((was_trained - trained) & untrained) if trained - was_trained else ():
        difference = Difference(f"{owner} (optimizer)", owner, "optimizer", f"`{owner}`", "", "")
        step = resume.event.step
        anomaly = difference.anomaly("detached", resume.event.t, step + 1, resume.rank.label, resumed=step)
        yield NotRestored(difference, anomaly, True)


def _refine_cause(run: Timeline, resume: Resume, difference: Difference) -> None:
    # Another rank's save has that rank's generator, whatever its bits.
    has_saved = any(writer.label == resume.rank.label for writer, _ in resume.saves)
    if difference.kind != "random state" or (difference.cause == "not loaded" and has_saved):
        return
    saves = (save for rank in run.records.ranks if rank.label == resume.rank.label for save in rank.saves)
    others = (Pairing(HeldState.of(run, resume.event.held), [HeldState.of(run, save.held)]) for save in saves)
    if any(
        (each.name, each.cause) == (difference.name, "not loaded")
        for pairing in others
        for each in pairing.differences()
    ):
        difference.cause = "absent here"


def _anothers_random_state(run: Timeline, resume: Resume, pairing: Pairing) -> list[NotRestored]:
    """Any other part may come from another rank's save, but each rank has random numbers of its own."""
    known = {difference.name for difference in pairing.differences()}
    found = []
    for difference in Pairing(pairing.own, pairing.others).differences():
        if difference.kind == "random state" and difference.name not in known:
            difference.cause, step = "another rank's", resume.event.step
            anomaly = difference.anomaly(
                "not restored", resume.event.t, step + 1, resume.rank.label, resumed=step
            )
            found.append(NotRestored(difference, anomaly, False))
    return found


def _line_of_the_load(run: Timeline, resume: Resume) -> str:
    reads = (
        each
        for each in reversed(run.records.file_operations)
        if each.kind == "open" and each.t <= resume.event.t
    )
    return next((read.line for read in reads if read.attempt == resume.event.attempt), "")
