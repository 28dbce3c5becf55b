"""The truth about a torchft job, from the records that its replicas wrote in the run that was judged."""

from __future__ import annotations

import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from trainers.trainer import GeneratorBug, Trainer, Truth

#: Rounding is a thousand times less, and any mutation a thousand times more.
_TOLERANCE = 1e-4
_ROUNDS_REPEATED_PER_HEAL = 2


@dataclass
class _Round:
    """One replica's attempt at a step."""

    is_first: bool = False
    healed: bool = False
    samples: list[tuple[float, ...]] = field(default_factory=list)
    #: The gradient of one parameter: from each backward pass, and after the reduction.
    own: list[list[float]] = field(default_factory=list)
    applied: list[float] = field(default_factory=list)
    step: int = 0
    committed: bool = False
    contributed: bool = False
    participants: int = 0
    #: Digests of what shapes the training or is shipped, at the round's end.
    state: dict[str, str] = field(default_factory=dict)


def torchft_truth(trainer: Trainer, run_dir: Path) -> Truth:
    replicas = [list(_read(path)) for path in sorted(run_dir.glob("record-*.log"))]
    rounds = list(itertools.chain(*replicas))
    steps: dict[int, list[_Round]] = defaultdict(list)
    for attempt in sorted(rounds, key=lambda attempt: attempt.step):
        if attempt.committed:
            steps[attempt.step].append(attempt)
    if not steps:
        raise GeneratorBug("it committed no step")
    mistakes = [*_disagreements(steps), *_repeats(rounds)]
    if trainer.sync == "ddp":
        mistakes = [*_changes_on_abort(replicas), *_wrong_gradients(steps), *mistakes]
    if mistakes:
        return Truth("fail", mistakes[0])
    aborts = len({attempt.step for attempt in rounds if not attempt.committed})
    short = sum(attempts[0].participants < len(replicas) for attempts in steps.values())
    heals = sum(attempt.healed for attempt in rounds)
    return Truth(
        "pass", f"all holds; aborted steps: {aborts}, steps short of a replica: {short}, heals: {heals}"
    )


def _read(path: Path) -> Iterator[_Round]:
    current = _Round()
    # The last line may have been cut short.
    for line in map(json.loads, path.read_text().split("\n")[:-1]):
        if "started" in line:
            current = _Round(is_first=True)
        elif "samples" in line:
            current.samples += map(tuple, line["samples"])
        elif "own" in line:
            current.own.append(line["own"])
        else:
            vars(current).update(line)
        if "step" in line:
            yield current
            current = _Round()


def _changes_on_abort(replicas: list[list[_Round]]) -> Iterator[str]:
    """With no such change, the schedule follows the committed steps."""
    for rounds in replicas:
        for before, attempt in itertools.pairwise(rounds):
            if not (attempt.committed or attempt.healed or attempt.is_first):
                for name in _differing(before, attempt):
                    yield f"`{name}` changes in the aborted step {attempt.step + 1}"


def _wrong_gradients(steps: dict[int, list[_Round]]) -> Iterator[str]:
    for step, attempts in steps.items():
        contributors = [attempt for attempt in attempts if attempt.contributed]
        # A replica may contribute, and then fail to commit.
        if len(contributors) != attempts[0].participants:
            continue
        passes = [gradient for attempt in contributors for gradient in attempt.own]
        mean = [sum(column) / len(contributors) for column in zip(*passes, strict=True)]
        size = max(math.hypot(*gradient) for gradient in passes)
        if not all(math.dist(attempt.applied, mean) <= _TOLERANCE * size for attempt in attempts):
            yield f"the gradient of step {step} is not the mean of its contributors' own"


def _disagreements(steps: dict[int, list[_Round]]) -> Iterator[str]:
    for step, (first, *others) in steps.items():
        for other in others:
            for name in _differing(first, other):
                yield f"the replicas disagree on `{name}` after step {step}"


def _repeats(rounds: list[_Round]) -> Iterator[str]:
    trained = [attempt for attempt in rounds if attempt.committed and attempt.contributed]
    counts = Counter(sample for attempt in trained for sample in attempt.samples)
    repeated, heals = counts.total() - len(counts), sum(attempt.healed for attempt in rounds)
    if repeated > _ROUNDS_REPEATED_PER_HEAL * heals * len(trained[0].samples):
        yield f"{repeated} samples are repeated"


def _differing(one: _Round, other: _Round) -> list[str]:
    return [name for name in one.state if one.state[name] != other.state[name]]
