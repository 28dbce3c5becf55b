"""Who is compared with whom, when state has gone through a file or from one rank to another."""

from __future__ import annotations

from collections.abc import Iterator

from trainquake.history.model import Rank, Round
from trainquake.history.resumes import Resume
from trainquake.history.timeline import Timeline
from trainquake.judge.state.comparison import HeldState, Pairing


def healer_with_donor(run: Timeline, heal: Round) -> Pairing | None:
    """None if one of the two did not report its state."""
    donor = run.lineage.peer_round(heal)
    if not (heal.healed and heal.healed.held and donor and donor.sent and donor.sent.held):
        return None
    return Pairing(HeldState.of(run, heal.healed.held), [HeldState.of(run, donor.sent.held)])


def load_with_save(run: Timeline, resume: Resume) -> Pairing:
    """A save shows every part as it is meant to come back. So do the commits on either side, between them."""
    rank, step = resume.rank, resume.event.step
    if resume.is_resharded:
        return Pairing(HeldState.of(run, resume.event.held), list(_of_every_rank(run, resume)))
    own: list[tuple[bool, HeldState]] = []
    others: list[tuple[bool, HeldState]] = []
    for writer, save in resume.saves:
        # Under torchft one replica may save for all, each of its ranks for its counterparts.
        is_counterpart = writer.label == rank.label or (
            not rank.start and writer.joined.rank == rank.joined.rank
        )
        (own if is_counterpart else others).append((writer.label != rank.label, HeldState.of(run, save.held)))
    commits = (HeldState.after(run, resume.own(at)) for at in (step, step + 1))
    saves = [state for _, state in sorted(own, key=lambda pair: pair[0])]
    went_on = [after for _, after in around_saves(run, rank.label, step)]
    return Pairing(
        HeldState.of(run, resume.event.held),
        [*saves, *filter(None, commits)],
        [*went_on, *(state for _, state in others)],
    )


def _of_every_rank(run: Timeline, resume: Resume) -> Iterator[HeldState]:
    step = resume.event.step
    yield from (HeldState.of(run, save.held) for _, save in resume.saves)
    rounds = (round_ for at in (step, step + 1) if at in resume.before for round_ in resume.before[at].rounds)
    yield from filter(None, (HeldState.after(run, round_) for round_ in rounds))
    yield from (after for rank in resume.ranks_before for _, after in around_saves(run, rank.label, step))


def around_saves(run: Timeline, label: str, step: int | None = None) -> Iterator[tuple[HeldState, HeldState]]:
    """What that rank held at each save, or at those of one step, and as its next step began."""
    for rank in (rank for rank in run.records.ranks if rank.label == label):
        saves = {save.step: save for save in rank.saves if step in (None, save.step)}
        for _, event in rank.holdings:
            if event.moment == "after a save" and event.held and event.step in saves:
                yield HeldState.of(run, saves[event.step].held), HeldState.of(run, event.held)


def around_aborts(run: Timeline, rank: Rank) -> Iterator[tuple[Round, Pairing, Pairing]]:
    """Each aborted round, and the next vote paired with the abort and with the start between them."""
    readings = [
        (round_, event) for round_, event in rank.holdings if event.held and event.moment != "after a save"
    ]
    for (aborted, abort), (_, start), (following, vote) in zip(
        readings, readings[1:], readings[2:], strict=False
    ):
        moments = abort.moment, start.moment, vote.moment
        if (
            moments == ("abort", "next round", "next vote")
            and aborted
            and following
            and not following.started.peer
        ):
            before, begun, after = (
                HeldState.of(run, event.held) for event in (abort, start, vote) if event.held
            )
            if not aborted.started.peer and following.started.max_step == aborted.started.max_step:
                yield aborted, Pairing(after, [before]), Pairing(after, [begun])
