"""A replica that fell behind took its state from a live peer, and took all of it."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from trainquake.checks.finding import Finding, finding, first_of
from trainquake.checks.states import differences, few, owners, rate_pair
from trainquake.checks.transfers import transfer_of
from trainquake.history.events import Rates, Vote
from trainquake.history.subjects import Rank, Round
from trainquake.history.timeline import Timeline
from trainquake.wire import LIGHTHOUSE
from trainquake.words import counted

#: The steps after a heal over which the healer's learning rate must follow its donor's.
FOLLOWED_STEPS = 2


@dataclass
class _Notes:
    problems: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    heals: list[str] = field(default_factory=list)
    #: Heals that were right as far as they could be followed.
    cut_short: list[str] = field(default_factory=list)
    #: Labels of parts, in order.
    compared: dict[str, None] = field(default_factory=dict)
    not_sent: dict[str, None] = field(default_factory=dict)
    unmatched: dict[str, None] = field(default_factory=dict)


def check(run: Timeline) -> Finding:
    if run.plan.job.orchestrator == "checkpoint-restart":
        return finding("skipped", "under checkpoint-restart state comes from disk by design")
    notes = _Notes()
    for rank in run.records.ranks:
        _unhealed_commits(run, rank, notes)
    for attempt in run.lineage.heals:
        _inspect_heal(run, attempt, notes)
    for recovery in run.recoveries:
        hit = recovery.hit
        if recovery.status in ("never", "undecided") and hit.replica != LIGHTHOUSE:
            attempts = (attempt for rank in run.records.leaders[hit.replica] for attempt in rank.rounds)
            if not any(attempt.healed and attempt.healed.t > hit.start for attempt in attempts):
                notes.doubts.append(
                    f"replica {hit.replica} had not healed from {hit.label} when the job ended"
                )
    # A fault may cut one heal short. Some heal must have been followed to its end.
    notes.doubts += [] if notes.heals else notes.cut_short
    notes.heals += notes.cut_short
    evidence = list(dict.fromkeys(notes.problems + notes.doubts + notes.heals))
    if notes.problems:
        return finding("fail", first_of(notes.problems), evidence, heals=len(notes.heals))
    if notes.doubts:
        return finding("inconclusive", first_of(notes.doubts), evidence, heals=len(notes.heals))
    if not notes.heals:
        return finding("skipped", "no replica fell behind and came back")
    summary = f"{counted(len(notes.heals), 'heal')} from a live peer, equal to what the donor sent"
    coverage = {
        "compared": notes.compared,
        "not sent, or sent in a form that was not recognised": notes.not_sent,
        "sent, but not found in the trainer, so not compared": [f"`{key}`" for key in notes.unmatched],
    }
    evidence[:0] = [f"{what}: {', '.join(labels)}" for what, labels in coverage.items() if labels]
    if notes.compared:
        summary += f" in {owners(notes.compared)}"
    if notes.unmatched:
        summary += f"; could not compare {few([f'`{key}`' for key in notes.unmatched])}"
    return finding("pass", summary, evidence, heals=len(notes.heals))


def _unhealed_commits(run: Timeline, rank: Rank, notes: _Notes) -> None:
    first = next((each for each in rank.rounds if each.commit and each.committed), None)
    unhealed = next(
        (each for each in rank.behind if each.commit and each.committed and not each.healed), None
    )
    if first and first is not unhealed and (commit := first.commit) and rank in commit.fresh:
        # Only a step that its whole quorum committed is sure to have had a holder.
        earlier = itertools.takewhile(lambda each: each.t < rank.joined.t, run.lineage.commits)
        held = max((each.step for each in earlier if len(each.committers) == len(each.members)), default=0)
        if held >= commit.step:
            notes.problems.append(
                f"{rank.label} restarted from step {commit.step - 1}, and not from a peer's step {held}"
            )
    if unhealed:
        behind = f"step {unhealed.quorum.step} while a peer held step {unhealed.quorum.max_step}"
        notes.problems.append(f"{rank.label} went on from {behind}, without healing")


def _inspect_heal(run: Timeline, attempt: Round, notes: _Notes) -> None:
    assert attempt.healed is not None
    donor = run.lineage.donor_round(attempt)
    heal = f"{attempt.rank.label} healed to step {attempt.quorum.max_step}"
    if donor is None or donor.sent is None:
        notes.doubts.append(f"{heal}, but its donor did not report what it sent")
        return
    heal += f" from replica {donor.rank.replica}"
    transfer = transfer_of(run, attempt)
    wrong = transfer.describe() if transfer else ""
    if transfer:
        notes.compared |= transfer.compared
        notes.not_sent |= transfer.not_sent
        notes.unmatched |= dict.fromkeys(transfer.unmatched)
    if attempt.healed.state is None or donor.sent.state is None:
        notes.doubts.append(f"{heal}, but there is no torch.optim.Optimizer to read the state from")
    elif differing := differences(attempt.healed.state, donor.sent.state):
        notes.problems.append(
            f"{heal}, but differs from what was sent in {differing}" + (wrong and f": {wrong}")
        )
    elif transfer and transfer.not_loaded:
        notes.problems.append(f"{heal}, but {wrong}")
    else:
        _follow_rate(run, attempt, donor, heal, notes)


def _follow_rate(run: Timeline, attempt: Round, donor: Round, heal: str, notes: _Notes) -> None:
    followed = 0
    for guide in _guides(run, attempt, donor):
        shared = 0
        for mine, theirs in _in_lockstep(attempt, guide):
            if mine.rates != theirs:
                notes.problems.append(
                    f"{heal}, but at step {mine.step} its learning rate left the donor's"
                    f" ({rate_pair(mine.rates, theirs)}): is the scheduler in the state dict?"
                )
                return
            if (shared := shared + mine.committed) > FOLLOWED_STEPS:
                notes.heals.append(f"{heal}; its rate followed the donor's for {FOLLOWED_STEPS} more steps")
                return
        followed = max(followed, shared - 1)
    notes.cut_short.append(
        f"{heal}, but its learning rate could be followed for only {counted(followed, 'step')}"
    )


def _guides(run: Timeline, attempt: Round, donor: Round) -> Iterator[Round]:
    """The donor. If it is lost, a replica that had the donor's rate does as well."""
    assert donor.sent is not None and donor.sent.state is not None
    yield donor
    for peer in run.lineage.rounds[attempt.key]:
        stands_in = peer.rank.joined.rank == attempt.rank.joined.rank and not peer.quorum.donor
        if stands_in and peer is not donor and peer.vote and peer.vote.rates == donor.sent.state.rates:
            yield peer


def _in_lockstep(attempt: Round, guide: Round) -> Iterator[tuple[Vote, Rates]]:
    """A rank's votes from this round on, with the guide's rates. Once their rounds differ, so may these."""
    for mine, theirs in zip(_from(attempt), _from(guide), strict=False):
        if mine.key != theirs.key or not (mine.vote and theirs.vote) or mine.committed != theirs.committed:
            return
        yield mine.vote, theirs.vote.rates


def _from(attempt: Round) -> Iterator[Round]:
    rounds = attempt.rank.rounds
    start = bisect.bisect_left(rounds, attempt.quorum.t, key=lambda each: each.quorum.t)
    return (rounds[index] for index in range(start, len(rounds)))
