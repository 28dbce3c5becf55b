"""Takes a run's outcome from its history."""

from __future__ import annotations

import functools
import math
from collections import defaultdict

from trainquake.history.checkpoints import final_names
from trainquake.history.events import Saved
from trainquake.history.layouts import digest_at, name_of
from trainquake.history.model import Commit, Rank, Round
from trainquake.history.references import Outcome, SaveDigests, StepDigests
from trainquake.history.timeline import Timeline
from trainquake.host.protocol import INDICES, LOADED

#: The views of a round's samples, besides those in `host/protocol`.
SAMPLES, BATCHES = "samples", "batches"


@functools.lru_cache(maxsize=2)
def outcome_of(run: Timeline) -> Outcome:
    ranks, ending = run.records.ranks, run.records.ending
    resumed = {
        round_.rank.resumed.step
        for commit in run.surviving
        for round_ in commit.rounds
        if round_.rank.resumed and round_ is round_.rank.rounds[0] and not round_.started.peer
    }
    left = run.records.files_left
    has_sound_files = not any(fault.needs == "storage" for _, fault in run.plan.kinds())
    broke_down = ending.detail if ending and ending.reason in ("job-died", "stalled") else ""
    return Outcome(
        steps={
            commit.step: {
                round_.rank.label: _digests(run, round_) for round_ in commit.rounds if round_.ended
            }
            for commit in run.surviving
        },
        saves=_saves(run),
        at_exit={
            rank.label: event.state
            for rank in ranks
            for _, event in rank.holdings
            if event.state and event.step == run.last_step
        },
        files=left.files if left and run.ended_by_itself and has_sound_files else None,
        ended_by_itself=run.ended_by_itself,
        disturbed_after=sorted(resumed | {plant.step for plant in run.plan.experiment.plants}),
        regular_until=_regular_until(run),
        sums_in_any_order=any(rank.joined.ddp and rank.joined.world > 2 for rank in ranks),
        problem=next(iter(run.gaps), broke_down),
    )


def views_of(round_: Round) -> dict[str, tuple[int, ...]]:
    if round_.contribution and round_.contribution.samples:
        return {SAMPLES: round_.contribution.samples}
    if round_.ended is None:
        return {}
    return ({BATCHES: round_.ended.batches} if round_.ended.batches else {}) | (round_.ended.views or {})


def _digests(run: Timeline, round_: Round) -> StepDigests:
    ended, digest = round_.ended, round_.digest
    assert ended is not None
    found = StepDigests(ended.learning_rates, ended.loss, views_of(round_), digest.state if digest else None)
    if digest and digest.layout is not None:
        parts = enumerate(run.records.layouts[digest.layout].parts)
        found.parts = {name_of(part): digest_at(digest.parts, index) for index, part in parts}
    return found


def _saves(run: Timeline) -> dict[int, dict[str, SaveDigests]]:
    found: dict[int, dict[str, SaveDigests]] = defaultdict(dict)
    final_name = final_names(run.records)
    for rank in run.records.ranks:
        steps = {round_.step for round_ in rank.rounds if round_.commit and round_.commit.survived}
        for save in (save for save in rank.saves if save.step in steps):
            name = _name(rank, save)
            # One name may be a staging file for several things.
            while name in found[save.step]:
                name += "'"
            found[save.step][name] = SaveDigests(final_name(save), save.tensors, save.numbers)
    return dict(found)


def _name(rank: Rank, save: Saved) -> str:
    """By what is in it, since a file's name may be random, or be that of a staging file."""
    return f"{rank.label}: {' '.join(sorted(save.tensors)[:3])}"


def _regular_until(run: Timeline) -> int:
    def order(commit: Commit) -> list[int]:
        replicas = {round_.rank.joined.replica_id: round_.rank.replica for round_ in commit.rounds}
        return [replicas.get(member, -1) for member in commit.members] if run.plan.job.replicas > 2 else []

    aborted = {
        later
        for rank in run.records.ranks
        for earlier, later in zip(rank.rounds, rank.rounds[1:], strict=False)
        if not earlier.committed
    }
    for commit in run.surviving:
        is_whole = len(commit.contributors) == run.plan.job.replicas and aborted.isdisjoint(commit.rounds)
        is_resharded = commit.rounds[0].rank.joined.world != run.records.ranks[0].joined.world
        if not is_whole or is_resharded or order(commit) != order(run.surviving[0]):
            return commit.step - 1
    return run.last_step


def are_samples_known(own: Outcome, other: Outcome, until: float = math.inf) -> bool:
    """Whether a batch after a resume has ids, or consists of what `other` trained on up to that step."""
    known: dict[str, set[int]] = defaultdict(set)
    for digests in (each for step, ranks in other.steps.items() if step <= until for each in ranks.values()):
        for view, ids in digests.views.items():
            known[view].update(ids)
    return any(
        view in (SAMPLES, LOADED, INDICES) or (len(set(ids)) > 1 and known[view].issuperset(ids))
        for step, ranks in own.steps.items()
        if step > min(own.disturbed_after, default=0)
        for digests in ranks.values()
        for view, ids in digests.views.items()
    )
