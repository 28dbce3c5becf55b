"""A replica that fell behind took its state from a live peer, and took all of it."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, field

from trainquake.checks.finding import Finding, finding, first_of
from trainquake.checks.states import differences, rate_pair
from trainquake.history.records import Rank, Round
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


def check(run: Timeline) -> Finding:
    notes = _Notes()
    for rank in run.records.ranks:
        _unhealed_commits(run, rank, notes)
        for attempt in rank.rounds:
            # torchft's init_sync also heals at step 0, where nobody is behind.
            if attempt.healed and attempt.quorum.max_step > 0 and attempt.healed.t <= run.end:
                _inspect_heal(run, attempt, notes)
    for recovery in run.recoveries:
        hit = recovery.hit
        if recovery.status in ("never", "undecided") and hit.replica != LIGHTHOUSE:
            attempts = (attempt for rank in run.records.leaders[hit.replica] for attempt in rank.rounds)
            if not any(attempt.healed and attempt.healed.t > hit.start for attempt in attempts):
                notes.doubts.append(
                    f"replica {hit.replica} had not healed from {hit.label} when the job ended"
                )
    evidence = notes.problems + notes.doubts + notes.heals
    if notes.problems:
        return finding("fail", first_of(notes.problems), evidence, heals=len(notes.heals))
    if notes.doubts:
        return finding("inconclusive", first_of(notes.doubts), evidence, heals=len(notes.heals))
    if not notes.heals:
        return finding("skipped", "no replica fell behind and came back")
    summary = f"{counted(len(notes.heals), 'heal')} from a live peer, equal to what the donor sent"
    return finding("pass", summary, evidence, heals=len(notes.heals))


def _who(rank: Rank) -> str:
    return f"replica {rank.replica}" + (f" rank {rank.joined.rank}" if rank.joined.ranks > 1 else "")


def _unhealed_commits(run: Timeline, rank: Rank, notes: _Notes) -> None:
    first = True
    for attempt in rank.rounds:
        commit = run.lineage.by_key.get(attempt.key)
        if commit is None or not attempt.committed:
            continue
        if attempt.quorum.step < attempt.quorum.max_step and not attempt.healed:
            behind = f"step {attempt.quorum.step} while a peer held step {attempt.quorum.max_step}"
            notes.problems.append(f"{_who(rank)} went on from {behind}, without healing")
            return
        if first and rank in commit.fresh:
            # Only a step that its whole quorum committed is sure to have had a holder.
            earlier = (each for each in run.lineage.commits if each.t < rank.joined.t)
            held = max(
                (each.step for each in earlier if len(each.committers) == len(each.members)), default=0
            )
            if held >= commit.step:
                notes.problems.append(
                    f"{_who(rank)} restarted from step {commit.step - 1}, and not from a peer's step {held}"
                )
        first = False


def _inspect_heal(run: Timeline, attempt: Round, notes: _Notes) -> None:
    assert attempt.healed is not None
    donor = run.lineage.donor_round(attempt)
    heal = f"{_who(attempt.rank)} healed to step {attempt.quorum.max_step}"
    if donor is None or donor.sent is None:
        notes.doubts.append(f"{heal}, but its donor did not report what it sent")
        return
    heal += f" from replica {donor.rank.replica}"
    if attempt.healed.state is None or donor.sent.state is None:
        notes.doubts.append(f"{heal}, but there is no torch.optim.Optimizer to read the state from")
    elif differing := differences(attempt.healed.state, donor.sent.state):
        notes.problems.append(f"{heal}, but differs from what was sent in {differing}")
    else:
        _follow_rate(run, attempt, donor, heal, notes)


def _follow_rate(run: Timeline, attempt: Round, donor: Round, heal: str, notes: _Notes) -> None:
    own, theirs = _from(attempt), _from(donor)
    followed = 0
    for mine, other in zip(own, theirs, strict=False):
        # Once they have been in different rounds, their schedules may part for good reasons.
        if (
            mine.key != other.key
            or mine.vote is None
            or other.vote is None
            or mine.committed != other.committed
        ):
            break
        if mine.vote.rates != other.vote.rates:
            rates = rate_pair(mine.vote.rates, other.vote.rates)
            notes.problems.append(
                f"{heal}, but at step {mine.step} its learning rate left the donor's ({rates}):"
                " is the scheduler in the state dict?"
            )
            return
        followed += mine.committed
        if followed > FOLLOWED_STEPS:
            break
    if (
        followed <= FOLLOWED_STEPS
        and run.last_step <= attempt.step + FOLLOWED_STEPS
        and _lasted(run, attempt, donor)
    ):
        notes.doubts.append(f"{heal}, but the job ended before its learning rate could be followed")
    else:
        notes.heals.append(
            f"{heal}; its rate followed the donor's for {counted(max(followed - 1, 0), 'more step')}"
        )


def _from(attempt: Round) -> list[Round]:
    rounds = attempt.rank.rounds
    start = bisect.bisect_left(rounds, attempt.quorum.t, key=lambda each: each.quorum.t)
    return rounds[start : start + 100]


def _lasted(run: Timeline, *attempts: Round) -> bool:
    """Whether it was the job's end, and not another fault, that cut the comparison short."""
    pair = {attempt.rank.replica for attempt in attempts}
    return not any(each.hit.replica in pair and each.hit.start > attempts[0].began for each in run.recoveries)
