"""For `resume-parity` of a job that is one group: its steps after a resume are those of a fault-free run."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from trainquake.history.layouts import label
from trainquake.history.model import Commit, Rank, Round
from trainquake.history.store import StepMarks, Twin
from trainquake.history.timeline import Timeline
from trainquake.host.protocol import combined
from trainquake.judge.finding import Problem
from trainquake.judge.state.later_saves import compare_saves, save_marks
from trainquake.judge.state.resumed_state import StateNotes
from trainquake.judge.states import learning_rate_pair
from trainquake.words import counted

_WEIGHTS = ("parameters", "optimizer")


@dataclass
class TwinComparison:
    #: What a pass says of it.
    summary: str = ""
    problem: Problem | None = None
    step: int = 0
    bits_compared: bool = True
    warnings: list[str] = field(default_factory=list)


def twin_from(run: Timeline) -> Twin:
    steps = {
        commit.step: {
            each.rank.joined.global_rank or 0: _marks(run, each) for each in commit.rounds if each.digest
        }
        for commit in run.surviving
    }
    is_whole = run.records.ending is not None and run.records.ending.reason == "job-ended"
    return Twin(steps=steps, saves=save_marks(run), is_whole=is_whole, problem=next(iter(run.gaps), ""))


def determinism(run: Timeline, twin: Twin) -> tuple[bool, bool]:
    """Whether the two have the same bits up to the first fault, and whether they have the same batches."""
    pairs = [
        pair for each in run.lineage.commits if each.t < run.first_fault for pair in _pairs(run, twin, each)
    ]
    digests = [
        (own.parts, other.parts, _labels(run, each, _WEIGHTS))
        for each, own, other in pairs
        if own.parts and other.parts
    ]
    same_bits = {
        own[name] == other.get(name) for own, other, names in digests for name in names if name in own
    }
    return same_bits == {True}, {bool(own.batch) and own.batch == other.batch for _, own, other in pairs} == {
        True
    }


def compare_with_twin(run: Timeline, twin: Twin, resumed: dict[Rank, StateNotes]) -> TwinComparison:
    same_bits, same_batches = determinism(run, twin)
    found, why_not = TwinComparison(), "" if same_bits else "the job is not deterministic"
    #: For each commit, whether it still has to match in its bits, and in its batches.
    bound: dict[Commit, tuple[bool, bool]] = {}
    equal_bits = equal_batches = 0
    for commit in run.lineage.commits:
        bits, batches = (
            bound.get(commit.parents[0], (False, False)) if commit.parents else (same_bits, same_batches)
        )
        pairs = _pairs(run, twin, commit)
        notes = [resumed[each.rank] for each in commit.rounds if each.rank in resumed]
        is_first = any(each is each.rank.rounds[0] for each in commit.rounds)
        is_whole = all(each.is_whole for each in notes)
        if bits and not is_whole:
            bits, why_not = False, "not every rank had all of its own state back"
        problem = _other_batch(pairs) if batches else None
        # A job that does not save its random state shuffles each epoch anew.
        if problem and notes and not is_whole and any(other.drawn for _, _, other in pairs):
            problem, batches = None, False
        if (
            bits
            and not problem
            and (problem := _other_bits(run, pairs, resumed))
            and is_first
            and _is_summed_anew(pairs)
        ):
            problem, bits, why_not = (
                None,
                False,
                "DDP adds up a start's first step in another order, with over two ranks",
            )
        bound[commit] = (False, False) if problem else (bits, batches)
        if notes and problem and not found.problem:
            resume = next(each.rank.resumed for each in commit.rounds if each.rank.resumed)
            text = (
                f"step {commit.step}, after the resume from step {resume.step}, is not the fault-free run's"
            )
            found.problem, found.step = Problem(problem.cause, f"{text}: {problem.text}"), commit.step
        equal_bits += bool(notes and pairs and bits)
        equal_batches += bool(notes and pairs and batches)
    for each in compare_saves(run, twin, {commit for commit, (bits, _) in bound.items() if bits}):
        if isinstance(each, str):
            found.warnings.append(each)
        elif not found.problem:
            found.problem, found.step = each, run.last_step
    if not found.problem and (length := _other_length(run, twin)):
        if bound[run.surviving[-1]][0]:
            found.problem, found.step = Problem("length", length), run.last_step
        else:
            found.warnings.append(length)
    found.summary = f"{counted(equal_bits, 'later step')} gave the fault-free run's bits"
    found.bits_compared = not why_not
    if why_not and not equal_bits:
        batches_too = f"{counted(equal_batches, 'later step')} had the fault-free run's batches; " * bool(
            equal_batches
        )
        found.summary = f"{batches_too}bits were not compared, since {why_not}"
    return found


_Pairs = list[tuple[Round, StepMarks, StepMarks]]


def _pairs(run: Timeline, twin: Twin, commit: Commit) -> _Pairs:
    """Each rank's round, its marks and the twin's."""
    theirs, rounds = twin.steps.get(commit.step, {}), sorted(commit.rounds, key=lambda each: each.rank.label)
    numbered = ((each, each.rank.joined.global_rank or 0) for each in rounds if each.digest)
    return [(each, _marks(run, each), theirs[number]) for each, number in numbered if number in theirs]


def _marks(run: Timeline, round_: Round) -> StepMarks:
    ended, given = round_.ended, round_.contribution
    assert ended is not None
    batch = ended.batches or (given.samples if given else ())
    digests = run.sharing.digests(round_)
    parts = run.sharing.references[round_.rank.joined.rank].parts if digests else ()
    return StepMarks(
        combined(repr(batch)) if batch else "",
        ended.drawn,
        ended.loss,
        ended.learning_rates,
        {label(parts[place]): digest for place, digest in digests.items()},
    )


def _labels(run: Timeline, round_: Round, kinds: Iterable[str]) -> list[str]:
    reference = run.sharing.references.get(round_.rank.joined.rank)
    return [label(each) for each in (reference.parts if reference else ()) if each.kind in kinds]


def _other_batch(pairs: _Pairs) -> Problem | None:
    for round_, own, other in pairs:
        if own.batch != other.batch:
            return Problem(
                "data position",
                f"{round_.rank.label} was given another batch; are its position and its shuffling restored?",
            )
    return None


def _other_bits(run: Timeline, pairs: _Pairs, resumed: dict[Rank, StateNotes]) -> Problem | None:
    differing = []
    for round_, own, other in pairs:
        parts = run.sharing.references[round_.rank.joined.rank].parts if own.parts else ()
        restored = resumed[round_.rank].own if round_.rank in resumed and parts else ()
        names = [*_labels(run, round_, _WEIGHTS), *(label(parts[place]) for place in sorted(restored))]
        differing += [
            name
            for name in names
            if own.parts.get(name, "") != other.parts.get(name, own.parts.get(name, "")) and name in own.parts
        ]
    if not differing:
        return None
    for _, own, other in pairs:
        if own.learning_rates != other.learning_rates:
            pair = learning_rate_pair(own.learning_rates, other.learning_rates)
            return Problem("learning rate", f"its learning rate was different ({pair})")
    for round_, own, other in pairs:
        for place, part in enumerate(run.sharing.references[round_.rank.joined.rank].parts):
            is_used = part.kind == "random state" and run.sharing.is_drawn_from(round_.rank, place)
            if is_used and own.parts.get(label(part)) != other.parts.get(label(part)):
                return Problem(
                    "random state",
                    f"the random state `{part.owner}` on {round_.rank.label} was restored, but has been"
                    " drawn from more or less often since, as by a data loader's new iterator",
                )
    return Problem(
        "other state",
        f"{differing[0]} differs, though all that the probe sees was restored;"
        " so the job has other state, such as a counter, that was not",
    )


def _is_summed_anew(pairs: _Pairs) -> bool:
    """DDP sorts the gradients into new buckets after its first step. With two ranks that changes no sum."""
    same_inputs = all(
        (own.loss, own.learning_rates) == (other.loss, other.learning_rates) for _, own, other in pairs
    )
    return same_inputs and all(each.rank.joined.ddp and each.rank.joined.world > 2 for each, _, _ in pairs)


def _other_length(run: Timeline, twin: Twin) -> str:
    last, has_ended = (
        max(twin.steps, default=0),
        run.records.ending and run.records.ending.reason == "job-ended",
    )
    if twin.is_whole and run.last_step > last:
        return f"the resumed job went on to step {run.last_step}, and without a fault it ends at step {last}"
    if has_ended and run.last_step < last:
        return f"the resumed job ended at step {run.last_step}, and without a fault it goes on"
    return ""
