"""A replica that fell behind took its state from a live peer, and took all of it."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from trainquake.history.events import LearningRates, StepEnded
from trainquake.history.model import Rank, Round
from trainquake.history.timeline import Timeline
from trainquake.host.plugins import check
from trainquake.host.protocol import is_service
from trainquake.judge.anomaly import Anomaly
from trainquake.judge.finding import Finding, failure, finding, first_of
from trainquake.judge.state.comparison import DRIVES_UPDATES, NUMBER, Difference, HeldState
from trainquake.judge.state.habits import habits_of
from trainquake.judge.state.pairings import healer_with_donor
from trainquake.judge.wording import learning_rate_pair, owners
from trainquake.stacks.torchft.wording import SENTENCES
from trainquake.words import counted, few

#: The steps after a heal over which the healer's learning rate must follow its donor's.
FOLLOWED_STEPS = 2


@dataclass
class _Notes:
    anomalies: list[Anomaly] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    heals: list[str] = field(default_factory=list)
    #: Heals that were right as far as they could be followed.
    cut_short: list[str] = field(default_factory=list)
    #: Labels of parts, in order.
    compared: dict[str, None] = field(default_factory=dict)
    unmatched: dict[str, None] = field(default_factory=dict)


@check("peer-heal", order=7, diagnosis_order=4, stack="torchft")
def peer_heal(run: Timeline) -> Finding:
    if run.plan.job.restart_policy.restarts_whole_job:
        return finding("skipped", "under checkpoint-restart state comes from disk by design")
    notes = _Notes()
    for rank in run.records.ranks:
        _unhealed_commits(run, rank, notes)
    for round_ in run.lineage.heals:
        _inspect_heal(run, round_, notes)
    for recovery in run.recoveries:
        injection = recovery.injection
        if recovery.status in ("never", "undecided") and not is_service(injection.component):
            rounds = (
                round_ for rank in run.records.first_ranks[injection.component] for round_ in rank.rounds
            )
            if not any(round_.healed and round_.healed.t > injection.start for round_ in rounds):
                notes.doubts.append(
                    f"replica {injection.component} had not healed from {injection.label} when the job ended"
                )
    # A fault may cut one heal short. Some heal must have been followed to its end.
    notes.doubts += [] if notes.heals else notes.cut_short
    notes.heals += notes.cut_short
    evidence = list(dict.fromkeys(notes.doubts + notes.heals))
    if notes.anomalies:
        return failure(run, notes.anomalies, evidence, sentences=SENTENCES, heals=len(notes.heals))
    if notes.doubts:
        return finding("inconclusive", first_of(notes.doubts), evidence, heals=len(notes.heals))
    if not notes.heals:
        return finding("skipped", "no replica fell behind and came back")
    summary = f"{counted(len(notes.heals), 'heal')} from a live peer, equal to what the donor sent"
    coverage = {
        "compared": notes.compared,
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
            notes.anomalies.append(
                Anomaly(
                    "no heal", commit.t, commit.step, rank.label, facts={"own": commit.step - 1, "held": held}
                )
            )
    if unhealed:
        facts = {"own": unhealed.started.step, "held": unhealed.started.max_step}
        notes.anomalies.append(Anomaly("no heal", unhealed.started.t, unhealed.step, rank.label, facts=facts))


def _inspect_heal(run: Timeline, round_: Round, notes: _Notes) -> None:
    healed, donor = round_.healed, run.lineage.peer_round(round_)
    assert healed is not None
    heal = f"{round_.rank.label} healed to step {round_.started.max_step}"
    if donor is None or (sent := donor.sent) is None:
        notes.doubts.append(f"{heal}, but its donor did not report what it sent")
        return
    heal += f" from replica {donor.rank.replica}"
    if healed.state is None or sent.state is None:
        notes.doubts.append(f"{heal}, but it trains no weights that the probe can read")
        return
    wrong = []
    if (pairing := healer_with_donor(run, round_)) and healed.held and sent.held:
        notes.compared |= dict.fromkeys(pairing.compared(but_for="random state"))
        notes.unmatched |= dict.fromkeys(sent.held.absent)
        has_dropped_some = not set(healed.held.absent) <= set(sent.held.absent)
        wrong = [
            each
            for each in pairing.differences()
            if _is_wrong(run, each, has_dropped_some) or _stays_behind(run, each, round_, donor)
        ]
    if not wrong and healed.state != sent.state:
        wrong = [Difference("", "", "parameters", "the state of its weights and optimizer", "", "")]
    # What was sent and dropped comes before what was never sent.
    wrong.sort(key=lambda difference: difference.cause != "not loaded")
    notes.anomalies += [
        each.anomaly("not healed", healed.t, round_.step, round_.rank.label, heal=heal, is_a_heal=True)
        for each in wrong
    ]
    if not wrong:
        _follow_learning_rate(run, round_, donor, heal, notes)


def _is_wrong(run: Timeline, difference: Difference, has_dropped_some: bool) -> bool:
    """The rest may be scratch, or each replica's own. `replica-agreement` follows that."""
    if difference.kind in ("parameters", "optimizer", "learning rate"):
        return True
    if difference.cause != "not loaded" or difference.kind in (NUMBER, "random state"):
        return False
    is_of_the_model = difference.owner in habits_of(run).models
    # A scratch copy may have the bits of something that was sent, without having been sent itself.
    was_sent = has_dropped_some or difference.is_in_the_state_dict
    return (
        difference.kind in DRIVES_UPDATES
        or is_of_the_model
        or (was_sent and habits_of(run).moves(difference.name) > 0.5)
    )


def _stays_behind(run: Timeline, difference: Difference, heal: Round, donor: Round) -> bool:
    """Of a scheduler that moves between syncs, which `replica-agreement` cannot follow.

    A trainer may set it from the step, and so catch up in the next round.
    """
    if run.sync == "ddp" or difference.kind != "scheduler":
        return False
    rounds = itertools.islice(zip(_from(heal), _from(donor), strict=False), 1, FOLLOWED_STEPS + 1)
    states = [[HeldState.after(run, each) for each in both] for both in rounds if both[0].key == both[1].key]
    return {
        mine.by_name().get(difference.name) != theirs.by_name().get(difference.name)
        for mine, theirs in states
        if mine and theirs
    } == {True}


def _follow_learning_rate(run: Timeline, round_: Round, donor: Round, heal: str, notes: _Notes) -> None:
    followed = 0
    for reference in _references(run, round_, donor):
        shared = 0
        for mine, theirs in _in_lockstep(round_, reference):
            if mine.learning_rates != theirs:
                rates = learning_rate_pair(mine.learning_rates, theirs)
                facts = {"heal": heal, "rates": rates, "what": _lost_scheduler(run, round_)}
                notes.anomalies.append(
                    Anomaly("learning rate after a heal", mine.t, mine.step, round_.rank.label, facts=facts)
                )
                return
            if (shared := shared + mine.committed) > FOLLOWED_STEPS:
                notes.heals.append(
                    f"{heal}; its learning rate followed the donor's for {FOLLOWED_STEPS} more steps"
                )
                return
        followed = max(followed, shared - 1)
    notes.cut_short.append(
        f"{heal}, but its learning rate could be followed for only {counted(followed, 'step')}"
    )


def _lost_scheduler(run: Timeline, heal: Round) -> str:
    pairing = healer_with_donor(run, heal)
    lost = [each.name for each in (pairing.differences() if pairing else ()) if each.kind == "scheduler"]
    return owners(lost[:1]) if lost else "what sets it"


def _references(run: Timeline, round_: Round, donor: Round) -> Iterator[Round]:
    """The donor. If it is lost, a replica that had the donor's learning rate does as well."""
    assert donor.sent is not None and donor.sent.state is not None
    yield donor
    for peer in run.lineage.rounds[round_.key]:
        stands_in = peer.rank.joined.rank == round_.rank.joined.rank and not peer.started.peer
        if (
            stands_in
            and peer is not donor
            and peer.ended
            and peer.ended.learning_rates == donor.sent.state.learning_rates
        ):
            yield peer


def _in_lockstep(round_: Round, reference: Round) -> Iterator[tuple[StepEnded, LearningRates]]:
    """The end of each of its steps, with the reference's learning rates, for as long as both keep step."""
    for mine, theirs in zip(_from(round_), _from(reference), strict=False):
        if mine.key != theirs.key or not (mine.ended and theirs.ended) or mine.committed != theirs.committed:
            return
        yield mine.ended, theirs.ended.learning_rates


def _from(round_: Round) -> Iterator[Round]:
    rounds = round_.rank.rounds
    start = bisect.bisect_left(rounds, round_.started.t, key=lambda each: each.started.t)
    return (rounds[index] for index in range(start, len(rounds)))
