"""A rank that resumes from disk holds what was held at the save, and redoes its steps bit for bit."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from trainquake.history.layouts import label
from trainquake.history.model import Commit, Round
from trainquake.history.resumes import Resume, resumes
from trainquake.history.timeline import Timeline
from trainquake.host.plugins import check
from trainquake.judge.finding import Finding, finding, first_of
from trainquake.judge.state.fault_free import compare_with_twin
from trainquake.judge.state.resumed_state import StateNotes, compare_state
from trainquake.judge.states import few, learning_rate_pair, owners
from trainquake.words import counted


@dataclass
class _Redone:
    """What came of the steps that were made a second time, from the same state and by the same replicas."""

    equal: int = 0
    #: The first tries of those that gave other bits, each with a sentence.
    unequal: list[tuple[Commit, str]] = field(default_factory=list)


@check("resume-parity", order=10, diagnosis_order=3)
def resume_parity(run: Timeline) -> Finding:
    old = run.records.started and run.records.started.format < 2
    for rank in () if old else run.records.ranks:
        from_disk = rank.ready and rank.ready.step and rank.rounds and not rank.rounds[0].started.peer
        if from_disk and not rank.resumed:
            return finding("inconclusive", f"{rank.label} resumed, and did not report what it held")
    if not (judged := _judged(run)):
        return finding(
            "skipped", "this run did not record saves" if old else "no rank resumed from a checkpoint"
        )
    problems, compared, unseen, warnings = [], dict[str, None](), dict[str, None](), dict[str, None]()
    for resume, notes in judged:
        problems += [
            f"{resume.rank.label} resumed from step {resume.event.step}, but {each}"
            for each in notes.problems
        ]
        compared |= notes.compared
        unseen |= notes.not_compared
        warnings |= dict.fromkeys(filter(None, [*notes.warnings, _other_batch(resume)]))
    figures: dict[str, Any] = {"resumes": len(judged), "warnings": list(warnings)}
    if problems:
        step = next(resume.event.step for resume, notes in judged if notes.problems) + 1
        cause = next(notes.cause for _, notes in judged if notes.problems) * run.plan.job.terms.is_one_group
        return finding("fail", first_of(problems), problems, cause=cause, first_bad_step=step, **figures)
    if not compared:
        step = judged[0][0].event.step
        return finding(
            "skipped", f"the job began at step {step}, from a checkpoint that this run did not write"
        )
    redone = _Redone() if run.plan.job.terms.is_one_group else _redone(run, judged)
    bits = f"{counted(redone.equal, 'redone step')} gave the same bits"
    if run.plan.job.terms.is_one_group:
        if run.twin is None or run.twin.problem:
            why = run.twin.problem if run.twin else "it was not made"
            return finding("inconclusive", f"there is no fault-free run to compare with: {why}", **figures)
        later = compare_with_twin(run, run.twin, {resume.rank: notes for resume, notes in judged})
        if later.problem:
            return finding(
                "fail", later.problem.text, cause=later.problem.cause, first_bad_step=later.step, **figures
            )
        bits = later.summary
        figures["warnings"] += later.warnings
        figures["bits_compared"] = later.bits_compared
    elif redone.unequal:
        first, text = redone.unequal[0]
        if run.twin is None or run.twin.problem:
            why = run.twin.problem if run.twin else "it was not run again"
            return finding(
                "inconclusive", f"{text}; whether the job is deterministic is not known: {why}", **figures
            )
        own = weights_by_step(each for each in run.lineage.commits if each.t < run.first_fault)
        if {own[step] == run.twin.weights[step] for step in own.keys() & run.twin.weights.keys()} == {True}:
            evidence = [text, "a second run with the same seed gave the same bits up to the first fault"]
            return finding("fail", text, evidence, first_bad_step=first.step, **figures)
        bits = "redone steps were not compared, since the job is not deterministic"
    elif not redone.equal:
        bits = "no step was redone by ranks that all had their own state back"
    unmatched = dict.fromkeys(
        key for resume, _ in judged for _, save in resume.saves for key in save.held.unmatched
    )
    unseen |= {f"`{key}`": None for key in unmatched if key != "torchft"}
    summary = f"{counted(len(judged), 'resume')} from disk, equal to the save in {owners(compared)}; {bits}"
    evidence = [
        f"compared: {', '.join(compared)}",
        *[f"not compared: {few(unseen, 30)}"] * bool(unseen),
        *warnings,
    ]
    return finding("pass", summary, evidence, **figures)


def steps_to_repeat(run: Timeline) -> int:
    """How many fault-free steps would show whether the job is deterministic. 0 if that does not matter."""
    if "resume-parity" in run.plan.expect.skip or run.gaps:
        return 0
    judged = _judged(run)
    if run.plan.job.terms.is_one_group and judged and not any(notes.surely_fails for _, notes in judged):
        # Far enough to see whether the job ended early.
        return max(each.step for each in run.lineage.commits) + 1
    if any(notes.problems for _, notes in judged) or not (unequal := _redone(run, judged).unequal):
        return 0
    before_any_fault = sum(each.t < run.first_fault for each in run.lineage.commits)
    return max(1, min(unequal[0][0].step, before_any_fault))


def weights_by_step(commits: Iterable[Commit]) -> dict[int, str]:
    return {
        commit.step: round_.digest.state.parameters
        for commit in commits
        for round_ in commit.rounds
        if round_.rank.joined.rank == 0 and round_.digest and round_.digest.state
    }


def _judged(run: Timeline) -> list[tuple[Resume, StateNotes]]:
    return [(resume, compare_state(run, resume)) for resume in resumes(run)]


def _redone(run: Timeline, judged: list[tuple[Resume, StateNotes]]) -> _Redone:
    together = defaultdict(list)
    for resume, notes in judged:
        if again := resume.redone(resume.event.step + 1):
            together[again.key].append((resume, notes))
    found = _Redone()
    for group in together.values():
        resumed = [resume for resume, _ in group]
        if not all(notes.is_whole for _, notes in group):
            continue
        for step in itertools.count(resumed[0].event.step + 1):
            pairs = [
                (one, other) for each in resumed if (one := each.own(step)) and (other := each.redone(step))
            ]
            if len(pairs) < len(resumed) or not _is_the_same_step(pairs):
                break
            if not all(each.digest and each.digest.state for pair in pairs for each in pair):
                continue
            if cause := _difference(run, pairs, [notes.own for _, notes in group]):
                said = f"step {step}, redone after the resume from step {resumed[0].event.step}"
                found.unequal.append((resumed[0].before[step], f"{said}, gave other bits{cause}"))
                break
            found.equal += 1
    return found


def _difference(run: Timeline, pairs: list[tuple[Round, Round]], restored: list[set[int]]) -> str:
    """The end of a sentence, or nothing if each rank's two tries agree in all that it had restored."""
    if any(one.digest and other.digest and one.digest.state != other.digest.state for one, other in pairs):
        return f": {_cause(run, pairs)}"
    for (one, other), places in zip(pairs, restored, strict=True):
        first, second = run.sharing.digests(one), run.sharing.digests(other)
        for place in sorted(places & first.keys() & second.keys()):
            if first[place] != second[place]:
                part = run.sharing.references[one.rank.joined.rank].parts[place]
                return f" in {label(part)}: {_cause(run, pairs)}"
    return ""


def _other_batch(resume: Resume) -> str:
    """A warning, for a job whose redone steps cannot be held to their bits."""
    step = resume.event.step + 1
    tries = [
        each
        for each in (resume.own(step), resume.redone(step))
        if each and each.ended and not each.ended.drawn
    ]
    batches = [
        (each.ended and each.ended.batches) or (each.contribution and each.contribution.samples)
        for each in tries
    ]
    if len(tries) < 2 or not all(batches) or batches[0] == batches[1] or not _follow_on(tries):
        return ""
    return (
        f"step {step} was given another batch when it was redone after a resume: is the data position saved?"
    )


def _follow_on(tries: Iterable[Round]) -> bool:
    """Whether none of them came just after an aborted step, which may have used up a batch."""
    return all(each.rank.rounds[max(0, each.rank.rounds.index(each) - 1)].committed for each in tries)


def _is_the_same_step(pairs: list[tuple[Round, Round]]) -> bool:
    """The same ranks contributed, were summed in the same order, and neither try followed an abort."""
    orders = []
    for tries in zip(*pairs, strict=True):
        commit = tries[0].commit
        if commit is None or len(commit.rounds) != len(tries) or not all(each.own_gradient for each in tries):
            return False
        if not _follow_on(tries):
            return False
        orders.append([commit.members.index(each.rank.joined.replica_id) for each in tries])
    return orders[0] == orders[1]


def _cause(run: Timeline, pairs: list[tuple[Round, Round]]) -> str:
    for one, other in pairs:
        assert one.ended and other.ended and one.contribution and other.contribution
        if one.ended.learning_rates != other.ended.learning_rates:
            pair = learning_rate_pair(other.ended.learning_rates, one.ended.learning_rates)
            return f"its learning rate was different ({pair})"
        if (one.ended.batches, one.contribution.samples) != (other.ended.batches, other.contribution.samples):
            return f"{other.rank.label} was given another batch; is its place in the data saved?"
    for one, other in pairs:
        first, second = run.sharing.digests(one), run.sharing.digests(other)
        for place, part in enumerate(run.sharing.references[one.rank.joined.rank].parts):
            is_used = part.kind == "random state" and run.sharing.is_drawn_from(one.rank, place)
            if is_used and first.get(place) != second.get(place):
                return (
                    f"`{part.owner}` on {other.rank.label} was restored, and then drawn from before the step,"
                    " as by a data loader's new iterator"
                )
    return "all that the probe sees was restored, so the job has other state, such as a counter, that was not"
