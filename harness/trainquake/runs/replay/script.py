"""What a replay is told of a run: who sent what in each round, and what the cluster then held."""

from __future__ import annotations

from collections import Counter, defaultdict
from pathlib import Path

import msgspec

from trainquake.history.model import Round
from trainquake.history.store import weights_path
from trainquake.history.timeline import Timeline


class ReplicaShare(msgspec.Struct):
    """One replica's part in a round. It says nothing of what the job divided by."""

    #: The id of the replica, which is new after each restart.
    replica_id: str
    #: For each update, each rank's sample ids.
    batches: list[list[list[int]]]
    #: Whether what it sent was its own or its donor's, and not zeros.
    counts: bool
    donor: str | None
    committed: bool


class ScriptRound(msgspec.Struct):
    step: int
    parts: list[ReplicaShare]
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
    rounds: list[ScriptRound]


class Incomplete(Exception):
    pass


def rounds_of(run: Timeline, folder: Path, settled_only: bool = False) -> list[ScriptRound]:
    """Under DDP the surviving commits. Otherwise every round, since each replica also trains by itself."""
    if run.surviving[0].step != 1:
        raise Incomplete(f"the job began at step {run.surviving[0].step}, from state that no replay has")
    found = []
    for rounds in [commit.rounds for commit in run.surviving] if run.sync == "ddp" else _all_rounds(run):
        if settled_only and not all(_is_settled(round_, run.end) for round_ in rounds):
            break
        key = rounds[0].key
        replicas = defaultdict(list)
        for round_ in rounds:
            replicas[round_.rank.joined.replica_id].append(round_)
        found.append(
            made := ScriptRound(key[2], [part for ranks in replicas.values() if (part := _part(ranks))])
        )
        if (
            any(part.donor not in {None, *(each.replica_id for each in made.parts)} for part in made.parts)
            and run.sync != "ddp"
        ):
            raise Incomplete(f"a donor at step {key[2]} did not report what it had trained on")
        commit = run.lineage.by_key.get(key)
        if commit is None or not commit.survived or not any(round_.committed for round_ in rounds):
            continue
        if len(made.parts) < len(commit.members):
            raise Incomplete(f"a member of step {commit.step} did not report what it contributed")
        if any(part.counts and not (part.batches and all(map(all, part.batches))) for part in made.parts):
            raise Incomplete(f"step {commit.step} has no sample ids; call trainquake.record(samples=...)")
        made.sketch = next(
            (each.digest.sketch for each in rounds if each.digest and each.digest.sketch), None
        )
        paths = (weights_path(folder, each.rank.replica, key[0], key[2]) for each in rounds if each.digest)
        made.weights = next((str(path) for path in paths if path.exists()), None)
    return found


def _is_settled(round_: Round, now: float) -> bool:
    """Whether its rank has said all that it will, and the other members have had time to."""
    rank = round_.rank
    return round_.started.t < now - 0.5 and (rank.ended is not None or round_ is not rank.rounds[-1])


def _all_rounds(run: Timeline) -> list[list[Round]]:
    groups = defaultdict(list)
    for rank in run.records.ranks:
        # A restarted service can give an aborted round's key again.
        later = Counter(round_.key for round_ in rank.rounds)
        for round_ in rank.rounds:
            later[round_.key] -= 1
            if round_.started.t <= run.end:
                groups[round_.key, later[round_.key]].append(round_)
    return sorted(groups.values(), key=lambda rounds: min(round_.started.t for round_ in rounds))


def _part(ranks: list[Round]) -> ReplicaShare | None:
    first = min(ranks, key=lambda round_: round_.rank.joined.rank)
    # A donor may die after it has sent its state, and before it contributes.
    sent = [
        told
        for round_ in ranks
        if (told := round_.contribution or (round_.sent if round_.sent and round_.sent.batch_ends else None))
    ]
    if len(sent) < first.rank.joined.ranks:
        return None
    by_rank = []
    for each in sent:
        ends = each.batch_ends or [len(each.samples)]
        by_rank.append([list(each.samples[start:end]) for start, end in zip([0, *ends], ends, strict=False)])
    return ReplicaShare(
        first.rank.joined.replica_id,
        [list(batch) for batch in zip(*by_rank, strict=False)],
        all(round_.contribution and round_.contribution.counts for round_ in ranks),
        first.started.peer if first.healed else None,
        any(round_.committed for round_ in ranks),
    )
