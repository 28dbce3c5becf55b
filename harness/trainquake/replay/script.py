"""What a replay is told of a run: who sent what in each round, and what the cluster then held."""

from __future__ import annotations

from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from trainquake.history.subjects import Round as Attempt
    from trainquake.history.timeline import Timeline


class Part(msgspec.Struct):
    """One replica's part in a round. It says nothing of what torchft divided by."""

    #: torchft's id of the replica, which is new after each restart.
    life: str
    #: For each update, each rank's sample ids.
    batches: list[list[list[int]]]
    #: Whether what it sent was its own or its donor's, and not zeros.
    counts: bool
    donor: str | None
    committed: bool


class Round(msgspec.Struct):
    step: int
    parts: list[Part]
    #: Only for a round on the surviving lineage.
    sketch: dict[str, list[float]] | None = None
    weights: str | None = None


class Subject(msgspec.Struct):
    """What is replayed."""

    function: str
    #: What that is called with.
    argument: int | dict[str, object]
    sync: str


class Script(msgspec.Struct):
    subject: Subject
    rounds: list[Round]


class Incomplete(Exception):
    pass


def rounds_of(run: Timeline, folder: Path, settled_only: bool = False) -> list[Round]:
    """Under DDP the surviving commits. Otherwise every round, since each replica also trains by itself."""
    from trainquake.history.store import weights_path

    if run.surviving[0].step != 1:
        raise Incomplete(f"the job began at step {run.surviving[0].step}, from state that no replay has")
    found = []
    for attempts in [commit.rounds for commit in run.surviving] if run.sync == "ddp" else _all_rounds(run):
        if settled_only and not all(_is_settled(attempt, run.end) for attempt in attempts):
            break
        key = attempts[0].key
        lives = defaultdict(list)
        for attempt in attempts:
            lives[attempt.rank.joined.replica_id].append(attempt)
        found.append(made := Round(key[2], [part for ranks in lives.values() if (part := _part(ranks))]))
        if (
            any(part.donor not in {None, *(each.life for each in made.parts)} for part in made.parts)
            and run.sync != "ddp"
        ):
            raise Incomplete(f"a donor at step {key[2]} did not report what it had trained on")
        commit = run.lineage.by_key.get(key)
        if commit is None or not commit.survived or not any(attempt.committed for attempt in attempts):
            continue
        if len(made.parts) < len(commit.members):
            raise Incomplete(f"a member of step {commit.step} did not report what it contributed")
        if any(part.counts and not (part.batches and all(map(all, part.batches))) for part in made.parts):
            raise Incomplete(f"step {commit.step} has no sample ids; call trainquake.record(samples=...)")
        made.sketch = next(
            (each.digest.sketch for each in attempts if each.digest and each.digest.sketch), None
        )
        paths = (weights_path(folder, each.rank.replica, key[0], key[2]) for each in attempts if each.digest)
        made.weights = next((str(path) for path in paths if path.exists()), None)
    return found


def _is_settled(attempt: Attempt, now: float) -> bool:
    """Whether its rank has said all that it will, and the other members have had time to."""
    rank = attempt.rank
    return attempt.quorum.t < now - 0.5 and (rank.ended is not None or attempt is not rank.rounds[-1])


def _all_rounds(run: Timeline) -> list[list[Attempt]]:
    groups = defaultdict(list)
    for rank in run.records.ranks:
        # A restarted lighthouse can give a refused round's key again.
        later = Counter(attempt.key for attempt in rank.rounds)
        for attempt in rank.rounds:
            later[attempt.key] -= 1
            if attempt.quorum.t <= run.end:
                groups[attempt.key, later[attempt.key]].append(attempt)
    return sorted(groups.values(), key=lambda attempts: min(attempt.quorum.t for attempt in attempts))


def _part(ranks: list[Attempt]) -> Part | None:
    first = min(ranks, key=lambda attempt: attempt.rank.joined.rank)
    # A donor may die after it has sent its state, and before it contributes.
    sent = [
        told
        for attempt in ranks
        if (
            told := attempt.contribution
            or (attempt.sent if attempt.sent and attempt.sent.batch_ends else None)
        )
    ]
    if len(sent) < first.rank.joined.ranks:
        return None
    by_rank = []
    for each in sent:
        ends = each.batch_ends or [len(each.samples)]
        by_rank.append([list(each.samples[start:end]) for start, end in zip([0, *ends], ends, strict=False)])
    return Part(
        first.rank.joined.replica_id,
        [list(batch) for batch in zip(*by_rank, strict=False)],
        all(attempt.contribution and attempt.contribution.counts for attempt in ranks),
        first.quorum.donor if first.healed else None,
        any(attempt.committed for attempt in ranks),
    )
