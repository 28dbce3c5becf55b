"""The gradient that reaches each update is the mean of the contributors' own gradients of that round.

It needs no replay and no baseline. Under DiLoCo and LocalSGD the same holds for what they sync.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from trainquake.history.model import Commit, Round
from trainquake.history.timeline import Timeline
from trainquake.host.plugins import check
from trainquake.host.protocol import APPLIED, MADE, RECEIVED, REDUCED, SENT, STALE
from trainquake.judge.anomaly import Anomaly
from trainquake.judge.finding import Finding, failure, finding
from trainquake.words import counted

_FLOAT32 = 2.0**-23
#: The error that is allowed, in roundings of the coarsest type, for the square root of each contributor.
_ROUNDINGS = 8
#: Sketches are sent with nine digits, and a sum of micro-batches has rounding errors of its own.
_LEAST_TOLERANCE = 2e-5
#: Of the steps.
_RARE = 0.25


class _Relation(NamedTuple):
    source: str
    result: str
    #: Whose sources are averaged: the contributors' ranks of one number, all their ranks, or the rank alone.
    over: str = "counterparts"
    #: Whether what an optimizer has already taken is added to each source.
    with_stale: bool = False


#: Each that holds with no fault has to go on holding. The first two span the whole round.
_RELATIONS = (
    _Relation(MADE, APPLIED),
    _Relation(MADE, APPLIED, "all ranks"),
    _Relation(MADE, REDUCED),
    _Relation(MADE, REDUCED, "all ranks"),
    _Relation(SENT, RECEIVED),
    _Relation(REDUCED, APPLIED, "itself"),
)
_STAGES = {
    APPLIED: "gradient that was applied",
    REDUCED: "reduced gradient",
    RECEIVED: "gradient after the allreduce",
}
_SOURCES = {
    MADE: "the contributors' own",
    SENT: "what the contributors sent",
    REDUCED: "the reduced gradient",
}


class _AgainstTheMean(NamedTuple):
    """One rank's result in one step, as a multiple of the mean."""

    commit: Commit
    round: Round
    contributors: int
    factor: float
    #: What is left over when that multiple is taken away, as a share of the contributors' own size.
    error: float
    tolerance: float
    #: By how much the factor may be off, given that tolerance.
    slack: float

    @property
    def is_parallel(self) -> bool:
        return self.error <= self.tolerance

    def has_factor(self, factor: float) -> bool:
        return self.is_parallel and abs(self.factor - factor) <= self.slack * abs(factor)


@dataclass
class _Verdict:
    failures: list[Anomaly] = field(default_factory=list)
    warnings: list[Anomaly] = field(default_factory=list)
    steps: set[Commit] = field(default_factory=set)
    #: Whether the job scales some steps by itself, as by its own clipping, so that only their direction is
    #: known.
    scales_by_itself: bool = False
    tolerance: float = 0.0
    #: What the job divides the mean by in every step.
    divisor: int = 1


@check("gradient-mean", order=12, diagnosis_order=5, stack="torchft")
def gradient_mean(run: Timeline) -> Finding:
    if not any(round_.gradients for commit in run.surviving[:50] for round_ in commit.rounds):
        return finding("skipped", "the run recorded no gradients")
    held = {relation: verdict for relation in _RELATIONS if (verdict := _judge(run, relation))}
    for relation in [relation for relation in held if relation.over == "all ranks"]:
        # With one rank in a replica these are the same. With more, both hold only by chance.
        held.pop(relation._replace(over="counterparts"), None)
    warnings = [warning for verdict in held.values() for warning in verdict.warnings][:1]
    if failed := list(filter(None, [_applied_again(run), *(verdict.failures for verdict in held.values())])):
        first = min(failed, key=lambda failures: failures[0].step)
        return failure(run, first).warning_of(run, warnings)
    between_replicas = [relation for relation in held if relation.over != "itself"]
    if not between_replicas:
        passed_over = finding(
            "skipped",
            (
                "the gradient is not the mean of the contributors' own even with no fault, as when it is"
                " weighted or compressed"
            ),
        )
        passed_over.not_checked.append("the gradient, which is no plain mean")
        return passed_over
    best, verdict = between_replicas[0], held[between_replicas[0]]
    summary = (
        f"in {counted(len(verdict.steps), 'step')} the {_STAGES[best.result]} was the mean of"
        f" {_SOURCES[best.source]}{_over(verdict.divisor)},"
        f" to within {verdict.tolerance:.0e} of their size"
    )
    passed = finding("pass", summary, steps=len(verdict.steps), tolerance=verdict.tolerance)
    passed.compared["updates"] = "by relations"
    if best.source == SENT:
        passed.figures["only_the_allreduce"] = True
        passed.not_checked.append("the gradient from the backward pass to the allreduce")
    elif any(round_.gradients and round_.gradients.shards > 1 for round_ in run.surviving[-1].rounds):
        passed.not_checked.append("FSDP's own reduction inside a replica")
    if verdict.divisor > 1:
        passed.not_checked.append(f"whether the job means to divide each gradient by {verdict.divisor}")
    if run.recoveries and len({_summands(commit) for commit in verdict.steps if commit.step > 1}) == 1:
        passed.not_checked.append("a step with fewer contributors")
    if verdict.scales_by_itself:
        passed.not_checked.append("the size of the gradients that the job scales by hand")
    return passed.warning_of(run, warnings)


def _applied_again(run: Timeline) -> list[Anomaly]:
    """A job that never zeroes a gradient follows no relation, so it would pass for one that weights it."""
    found = []
    for commit in run.lineage.commits:
        if not any(
            round_.gradients and any(round_.gradients.sketches.get(STALE, ())) for round_ in commit.rounds
        ):
            continue
        relations = [relation for relation in _RELATIONS if relation[:2] == (MADE, APPLIED)]
        plain = [each for relation in relations for each in _readings(commit, relation)]
        stale = [
            each for relation in relations for each in _readings(commit, relation._replace(with_stale=True))
        ]
        unexplained = {each.round for each in plain} - {each.round for each in plain if each.is_parallel}
        found += [
            Anomaly("gradient applied again", commit.t, commit.step, each.round.rank.label)
            for each in stale
            if each.is_parallel and each.round in unexplained
        ][:1]
    return found


def _summands(commit: Commit) -> int:
    """Under a synchronous quorum, a replica that heals in that step is one too."""
    return sum(bool(round_.contribution and round_.contribution.counts) for round_ in commit.rounds)


def _judge(run: Timeline, relation: _Relation) -> _Verdict | None:
    """None if the job does not follow that relation, even with no fault."""
    readings = [reading for commit in run.lineage.commits for reading in _readings(commit, relation)]
    # torchft's copy of the weights at step 0 spoils the first step, with no fault: see `first-step-scale`.
    copied = [
        each
        for each in readings
        if each.commit.step == 1 and any(own.started.peer for own in each.commit.rounds)
    ]
    readings = [reading for reading in readings if reading not in copied] if copied else readings
    fault_free = [reading for reading in readings if reading.commit.t < run.first_fault]
    if not readings or not (
        all(each.is_parallel for each in fault_free or readings[:1]) or _is_usual(readings)
    ):
        return None
    fault_free = [reading for reading in fault_free if reading.is_parallel]
    found = _Verdict(tolerance=max(reading.tolerance for reading in readings))
    usual = _usual_factor(fault_free) or _unclipped_factor(fault_free) or _unclipped_factor(readings) or 1.0
    ranks = len({rank.label for rank in run.records.ranks})
    # A job may divide by a count of its own, such as of its micro-batches or its tokens.
    is_a_count = usual <= 1 and abs(usual * round(1 / usual) - 1) <= min(each.slack for each in readings)
    if not is_a_count and relation.source == SENT:
        # It asks for a sum, and divides that itself.
        return None
    if not is_a_count and relation.result == REDUCED:
        return None
    found.divisor = round(1 / usual) if is_a_count else 1
    found.warnings = [_anomaly(reading, relation, 1.0) for reading in copied if not reading.has_factor(usual)]
    for reading in readings:
        found.steps.add(reading.commit)
        if is_a_count and reading.has_factor(usual):
            continue
        if is_a_count and _is_clipped(reading, usual, ranks):
            found.scales_by_itself = True
        elif not found.failures or found.failures[-1].step != reading.commit.step:
            found.failures.append(_anomaly(reading, relation, usual if is_a_count else 1.0))
    return found


def _is_usual(readings: Sequence[_AgainstTheMean]) -> bool:
    """A job that weights or compresses its gradient does so in most steps. A rare lapse is a mistake."""
    lapses = {reading.commit for reading in readings if not reading.is_parallel}
    return len(lapses) <= _RARE * len({reading.commit for reading in readings}) and readings[-1].is_parallel


def _usual_factor(readings: Sequence[_AgainstTheMean]) -> float | None:
    """The one that every step has, if there is one."""
    if len({reading.commit for reading in readings}) < 2 or all(
        reading.has_factor(1) for reading in readings
    ):
        return 1.0
    factor = statistics.median(reading.factor for reading in readings)
    return factor if factor > 0 and all(reading.has_factor(factor) for reading in readings) else None


def _unclipped_factor(readings: Sequence[_AgainstTheMean]) -> float | None:
    """Where the job clips by hand, the largest, if that is the mean over a round's micro-batches."""
    largest = max(readings, key=lambda reading: reading.factor)
    passes = len(largest.round.ended.batches) if largest.round.ended else 0
    return next((1 / count for count in range(1, max(1, passes) + 1) if largest.has_factor(1 / count)), None)


def _is_clipped(reading: _AgainstTheMean, usual: float, ranks: int) -> bool:
    """Clipping by hand shrinks a gradient by any factor. A wrong divisor is a ratio of counts of ranks."""
    share = reading.factor / usual
    nearest = float(Fraction(share).limit_denominator(ranks + 1))
    return reading.is_parallel and 0 < share < 1 and not reading.has_factor(usual * nearest)


def _readings(commit: Commit, relation: _Relation) -> Iterator[_AgainstTheMean]:
    def key(round_: Round) -> object:
        return {"counterparts": round_.rank.joined.rank, "all ranks": None, "itself": round_}[relation.over]

    sources: dict[object, list[Sequence[float] | None]] = defaultdict(list)
    rounding = max([_FLOAT32, *(round_.gradients.rounding for round_ in commit.rounds if round_.gradients)])
    for round_ in commit.rounds:
        if round_.contribution and round_.contribution.counts:
            sources[key(round_)].append(_source(round_, relation))
    # A rank that has died since its allreduce has reported nothing.
    has_everyone = len({round_.rank.joined.replica_id for round_ in commit.rounds}) == len(commit.members)
    for round_ in commit.rounds if has_everyone else ():
        result = round_.gradients.sketches.get(relation.result) if round_.gradients else None
        own = [sketch for sketch in sources.get(key(round_), ()) if sketch]
        if not result or not own or len(own) < len(sources[key(round_)]):
            continue
        size, *mean = (statistics.fmean(column) for column in zip(*own, strict=True))
        tolerance = max(_LEAST_TOLERANCE, _ROUNDINGS * rounding * math.sqrt(len(own)))
        if (length := math.hypot(*mean)) <= 4 * tolerance * size:
            continue
        factor = sum(one * other for one, other in zip(result[1:], mean, strict=True)) / length**2
        rest = math.dist(result[1:], [factor * value for value in mean])
        error = rest / (size * max(abs(factor), 1e-30))
        yield _AgainstTheMean(
            commit, round_, len(commit.contributors), factor, error, tolerance, tolerance * size / length
        )


def _source(round_: Round, relation: _Relation) -> Sequence[float] | None:
    sketches = round_.gradients.sketches if round_.gradients else {}
    source = sketches.get(relation.source)
    if source and relation.with_stale and STALE in sketches:
        return [own + stale for own, stale in zip(source, sketches[STALE], strict=True)]
    return source


def _anomaly(reading: _AgainstTheMean, relation: _Relation, usual: float) -> Anomaly:
    facts = {
        "stage": _STAGES[relation.result],
        "source": _SOURCES[relation.source] + _over(round(1 / usual)),
        "factor": reading.factor / usual,
        "error": min(reading.error, 1.0),
        "contributors": counted(reading.contributors, "replica"),
    }
    kind = "gradient scale" if reading.is_parallel else "other gradient"
    return Anomaly(kind, reading.commit.t, reading.commit.step, reading.round.rank.label, facts=facts)


def _over(divisor: int) -> str:
    return f" divided by {divisor} (its divisor with no fault)" if divisor > 1 else ""
