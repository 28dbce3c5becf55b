"""Sorts what replicas stop holding alike, or change at an abort, into what is wrong and what is suspect.

A loop's counter and a scratch copy differ after any heal, and so does a lost counter that drives a schedule.
Only an experiment can tell them apart.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field

from trainquake import words
from trainquake.history.model import Commit, Round
from trainquake.history.timeline import Timeline
from trainquake.host.protocol.settings import Plant
from trainquake.judge import wording
from trainquake.judge.anomaly import Anomaly
from trainquake.judge.state.comparison import (
    DRIVES_UPDATES,
    LIKE_WEIGHTS,
    NUMBER,
    Difference,
    HeldState,
    Pairing,
    as_number,
    distance,
    kind_of,
)
from trainquake.judge.state.habits import Habits, habits_of
from trainquake.judge.state.pairings import around_aborts, healer_with_donor
from trainquake.judge.state.peers import Peers, Split, last_heal

_COPIES = ("other parameters", "copy", LIKE_WEIGHTS)
#: The controller asks for each tensor's digest once it has seen a difference. They come within this many
#: steps.
_ITEMIZED_WITHIN = 100


@dataclass
class Suspect:
    anomaly: Anomaly
    #: What makes it just as wrong in a run with no fault.
    plant: Plant
    #: Of a counter that differs between replicas, how far it is behind the others'.
    count: int = 0


@dataclass
class StateFindings:
    peers: Peers
    anomalies: list[Anomaly] = field(default_factory=list)
    suspects: dict[str, Suspect] = field(default_factory=dict)


@functools.lru_cache(maxsize=2)
def examine(run: Timeline) -> StateFindings:
    found, habits = StateFindings(Peers(run)), habits_of(run)
    reported = set()
    splits = found.peers.splits()
    # From here on any copy of the weights differs too, as an effect.
    diverged = min(
        (split.commit.step for split in splits if split.is_synced and not split.closed), default=math.inf
    )
    for split in splits:
        kind = habits.kinds.get(split.name) or kind_of(split.usual_value)
        # A trainer may work something out anew after the digest of the step in which it has healed.
        lasts = split.is_synced or split.closed is None or split.still_differs > 0
        if not lasts or split.name in reported:
            continue
        is_an_effect = kind in _COPIES and split.commit.step >= diverged
        if _is_surely_wrong(split, kind, habits, diverged) and not is_an_effect:
            reported.add(split.name)
            found.anomalies.append(_disagreement(run, split, kind))
        elif _may_matter(run, split, kind, habits):
            plant = _plant(split.odd[0], split.commit.step, split.name, split.odd_value, split.usual_value)
            count = distance(split.odd_value, split.usual_value) if kind == NUMBER else 0
            found.suspects.setdefault(split.name, Suspect(_disagreement(run, split, kind), plant, count))
    for rank in () if found.peers.averages_weights else run.records.ranks:
        found.anomalies += [
            Anomaly("update after an aborted step", t, step, rank.label, facts={"what": _optimizer(habits)})
            for t, step in rank.stray_updates
        ]
        for aborted, since_the_abort, in_the_next_round in around_aborts(run, rank):
            _examine_abort(aborted, since_the_abort, in_the_next_round, habits, found)
    return found


def idle_counters(run: Timeline) -> dict[str, int]:
    """Those that differ between replicas, and have been shown to change nothing within this run."""
    suspects, effects = examine(run).suspects.items(), run.references.effects
    return {
        name: suspect.count for name, suspect in suspects if suspect.count and effects.get(name) == "none"
    }


def _is_surely_wrong(split: Split, kind: str, habits: Habits, diverged: float) -> bool:
    if split.is_synced or kind in ("parameters", "learning rate", *DRIVES_UPDATES):
        return True
    if split.odd[0].rank.start:
        # The outcome of a job that resumes shows whether the rest matters.
        return False
    if split.name in habits.kinds and wording.owner_of(split.name) in habits.models:
        return _is_shared(split)
    # An average carries its error on. A scratch copy is alike again once it has been overwritten, unless
    # the weights have diverged by then.
    moves_often = habits.moves(split.name) > 0.5
    is_carried = split.moved_at is not None and (split.moved_at < diverged or moves_often)
    is_unfollowed = not split.still_differs and moves_often
    moves_alike = habits.moves(split.name) > 0 or len(split.usual) > 1
    return kind in _COPIES and moves_alike and split.closed is None and (is_carried or is_unfollowed)


def _may_matter(run: Timeline, split: Split, kind: str, habits: Habits) -> bool:
    if split.odd[0].rank.start or split.commit.t < run.first_fault or not _is_shared(split) or split.closed:
        return False
    if kind != NUMBER or habits.moves(split.name):
        return True
    # A number that had never moved is a setting, unless the others have changed it while the odd one was
    # away.
    return any(split.usual_value != habits.last_value(split.name, round_.rank) for round_ in split.usual)


def _optimizer(habits: Habits) -> str:
    names = [name for name, kind in habits.kinds.items() if kind == "optimizer"]
    return wording.owners(names) if len(names) == 1 else "its optimizer"


def _is_shared(split: Split) -> bool:
    """Where no two of three agree, it has only now come into use, and is each replica's own."""
    return len(split.usual) > 1 or len(split.odd) == 1


def _examine_abort(
    aborted: Round, since_the_abort: Pairing, in_the_next_round: Pairing, habits: Habits, found: StateFindings
) -> None:
    of_the_passes = {difference.name for difference in in_the_next_round.differences()}
    for difference in since_the_abort.differences():
        name, kind = difference.name, difference.kind
        if name not in found.peers.groups:
            continue
        difference.cause = ""
        anomaly = difference.anomaly(
            "changed by an abort", (aborted.ended or aborted.started).t, aborted.step, aborted.rank.label
        )
        # A gradient's buffer has the weights' shapes too, but each round makes it anew.
        is_carried = name in in_the_next_round.others[0].by_name() and name not in of_the_passes
        is_an_average = kind in _COPIES and is_carried
        if kind in ("parameters", "optimizer", "scheduler", "learning rate") or is_an_average:
            found.anomalies.append(anomaly)
        elif kind == NUMBER and habits.moves(name) and aborted.step > 1:
            plant = _plant(aborted, aborted.step - 1, name, difference.own, difference.other)
            found.suspects.setdefault(name, Suspect(anomaly, plant))


def _plant(round_: Round, step: int, name: str, wrong: str, right: str) -> Plant:
    numbers = [
        as_number(value) if kind_of(value) == NUMBER and " (" not in name else None
        for value in (wrong, right)
    ]
    change = None if numbers[0] is None or numbers[1] is None else numbers[0] - numbers[1]
    if change is not None and not math.isfinite(change):
        # JSON has no infinity, which is where a best score begins.
        change = math.copysign(1e30, change)
    return Plant(round_.rank.replica, round_.rank.joined.rank, step, {name: change})


def _disagreement(run: Timeline, split: Split, kind: str) -> Anomaly:
    odd, step = split.odd[0], split.commit.step
    difference, after = _at_the_heal(run, odd, split), ", the first after its heal"
    if difference is None:
        difference, after = _itemized(run, split, kind), ""
    if not after and odd.rank.resumed and odd.rank.resumed.step + 1 == step and not last_heal(odd):
        after = ", the first after its resume"
    peers = f"from {who(split.usual)}, " if odd.rank.start else ""
    when = f"{peers}{'at' if split.closed else 'from'} step {step}{after or run.since_fault(split.commit.t)}"
    return difference.anomaly(
        "disagreement",
        split.commit.t,
        step,
        who(split.odd),
        when=when,
        is_a_heal=True,
        lasts=not split.closed,
    )


def _at_the_heal(run: Timeline, odd: Round, split: Split) -> Difference | None:
    """If it has differed since that rank's last heal, which then shows the cause."""
    heal = last_heal(odd)
    if heal is None or any(
        round_.committed and heal.started.t <= round_.started.t < odd.started.t for round_ in odd.rank.rounds
    ):
        return None
    pairing = healer_with_donor(run, heal)
    return (
        next((each for each in pairing.differences() if each.name == split.name), None) if pairing else None
    )


def _itemized(run: Timeline, split: Split, kind: str) -> Difference:
    commits, ranks = run.lineage.commits, (split.odd[0].rank, split.usual[0].rank)
    later: list[Commit] = commits[commits.index(split.commit) :][:_ITEMIZED_WITHIN]
    for commit in later if " (" in split.name else ():
        odd, usual = (
            HeldState.after(run, next((each for each in commit.rounds if each.rank is rank), None))
            for rank in ranks
        )
        if odd and usual and odd.items and usual.items:
            for difference in Pairing(odd, [usual]).differences():
                if difference.name == split.name:
                    difference.cause = ""
                    return difference
    owner = wording.owner_of(split.name)
    what = wording.label(owner, kind if " (" in split.name else "")
    return Difference(split.name, owner, kind, what, split.odd_value, split.usual_value)


def who(rounds: list[Round]) -> str:
    ranks = [round_.rank for round_ in rounds]
    if ranks[0].start:
        return (
            f"rank{'s' if ranks[1:] else ''}"
            f" {words.listed(sorted(rank.joined.global_rank or 0 for rank in ranks))}"
        )
    return words.replicas(rank.replica for rank in ranks) + (
        f" rank {ranks[0].joined.rank}" if ranks[0].joined.ranks > 1 else ""
    )
