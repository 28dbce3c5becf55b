"""The read-only view of a run that users' own checks get."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from types import MappingProxyType

from trainquake.history.model import Commit, Round
from trainquake.history.recoveries import Recovery
from trainquake.history.timeline import Timeline


@dataclass(frozen=True)
class RankStep:
    """One rank's part in a step.

    Attributes:
        replica: The number of its replica.
        rank: Its number within that replica.
        attempt: How many times its replica had been restarted.
        loss: Its own loss, or None if none was seen.
        metrics: The last value that it recorded in this step under each name.
        samples: The sample ids that it recorded.
        learning_rates: That of each parameter group of its optimizers. None stands for NaN or infinity.
        weights: A digest of its parameters after the step, which is equal for equal bits; or None.
        healed: Whether it took its state from a peer in this step.
    """

    replica: int
    rank: int
    attempt: int
    loss: float | None
    metrics: Mapping[str, float]
    samples: tuple[int, ...]
    learning_rates: tuple[float | None, ...]
    weights: str | None
    healed: bool


@dataclass(frozen=True)
class Step:
    """A step that was committed, and that the final weights descend from.

    Attributes:
        number: Counted from 1.
        time: When it was committed, in seconds since the run began.
        loss: The mean over the replicas that contributed, or None if no loss was seen.
        held_out: The mean held-out loss that was recorded after it, or None.
        metrics: The mean of each metric, over the ranks that recorded it in this step.
        replicas: Those whose own gradients are in it.
        ranks: Each rank that finished it. One that ended before it had recorded its metrics is left out.
    """

    number: int
    time: float
    loss: float | None
    held_out: float | None
    metrics: Mapping[str, float]
    replicas: tuple[int, ...]
    ranks: tuple[RankStep, ...]


@dataclass(frozen=True)
class LandedFault:
    """A fault that landed on one victim. Times are in seconds since the run began.

    Attributes:
        kind: Such as "kill".
        victim: Such as "replica:2" or "lighthouse".
        replica: The victim's number, or None for a service.
        step: The step that the job was working on.
        start: When it landed.
        end: When it was over, or None if it outlasted the run.
        recovered: When the victim had contributed to a step again, or None.
        proof: What shows that it landed.
    """

    kind: str
    victim: str
    replica: int | None
    step: int
    start: float
    end: float | None
    recovered: float | None
    proof: str


@dataclass(frozen=True)
class Checkpoint:
    """A save or a resume.

    Attributes:
        replica: The number of the replica that made it.
        rank: The rank within that replica.
        step: How many steps the checkpoint has.
        time: In seconds since the run began.
    """

    replica: int
    rank: int
    step: int
    time: float


@dataclass(frozen=True)
class History:
    """What happened in a run. Your own checks get one, and cannot change it.

    Attributes:
        name: The scenario's name.
        seed: The run's seed.
        replicas: How many the job has.
        seconds: How long it ran.
        steps: Each `Step` that the final weights descend from, in order. Work that was lost is left out.
        faults: Each `LandedFault`, in order.
        saves: A `Checkpoint` for each time that a rank wrote its state to a file.
        resumes: A `Checkpoint` for each time that a rank started from one.
    """

    name: str
    seed: int
    replicas: int
    seconds: float
    steps: tuple[Step, ...]
    faults: tuple[LandedFault, ...]
    saves: tuple[Checkpoint, ...]
    resumes: tuple[Checkpoint, ...]


def history_of(run: Timeline) -> History:
    ranks = run.records.ranks
    steps = [_step(commit, run.records.metric_names.keys()) for commit in run.surviving]
    # The job was stopped before it could record all that belongs to its very last step.
    while steps and not steps[-1].ranks:
        steps.pop()
    return History(
        name=run.plan.name,
        seed=run.plan.seed,
        replicas=run.plan.job.replicas,
        seconds=run.end,
        steps=tuple(steps),
        faults=tuple(map(_fault, run.recoveries)),
        saves=tuple(
            Checkpoint(each.replica, each.rank, each.step, each.t)
            for each in sorted(
                (save for rank in ranks for save in rank.saves if save.file), key=lambda save: save.t
            )
        ),
        resumes=tuple(
            Checkpoint(each.replica, each.rank, each.step, each.t) for rank in ranks if (each := rank.resumed)
        ),
    )


def metric_series(run: Timeline) -> dict[str, dict[int, float]]:
    """For each metric, its mean at each surviving step that has it."""
    found: dict[str, dict[int, float]] = defaultdict(dict)
    for commit in run.surviving if run.records.metric_names else ():
        for name, value in _mean_metrics(commit).items():
            found[name][commit.step] = value
    return dict(found)


def _mean_metrics(commit: Commit) -> dict[str, float]:
    values = defaultdict(list)
    for round_ in commit.rounds:
        for name, value in (round_.metrics or {}).items() if round_.committed else ():
            values[name].append(value)
    return {name: sum(each) / len(each) for name, each in values.items()}


def _step(commit: Commit, metrics: Set[str]) -> Step:
    ranks = sorted(
        map(_rank_step, _finished(commit.rounds, metrics)), key=lambda each: (each.replica, each.rank)
    )
    return Step(
        commit.step,
        commit.t,
        commit.loss,
        commit.held_out,
        MappingProxyType(_mean_metrics(commit)),
        tuple(sorted(commit.contributors)),
        tuple(ranks),
    )


def _finished(rounds: Iterable[Round], metrics: Set[str]) -> Iterable[Round]:
    for each in rounds:
        went_on = each is not each.rank.rounds[-1] or (each.rank.ended and each.rank.ended.clean)
        if each.committed and (went_on or metrics <= (each.metrics or {}).keys()):
            yield each


def _rank_step(round_: Round) -> RankStep:
    joined, ended, digest = round_.rank.joined, round_.ended, round_.digest
    assert ended is not None
    return RankStep(
        joined.replica,
        joined.rank,
        joined.attempt,
        ended.loss if ended.finite else float("nan"),
        MappingProxyType(dict(round_.metrics or {})),
        round_.contribution.samples if round_.contribution else (),
        ended.learning_rates,
        digest.state.parameters if digest and digest.state else None,
        round_.healed is not None and round_.started.max_step > 0,
    )


def _fault(recovery: Recovery) -> LandedFault:
    each = recovery.injection
    assert each.landed is not None
    return LandedFault(
        each.fault.kind,
        each.victim,
        each.component if isinstance(each.component, int) else None,
        each.fired.step,
        each.start,
        each.ended.t if each.ended else None,
        recovery.until if recovery.until < float("inf") else None,
        each.landed.proof,
    )
