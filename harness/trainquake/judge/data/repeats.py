"""Looks a run's samples up among its twin's. None may have been trained on more often than there.

The twin shows where an epoch ends, so nothing has to be guessed from the run that is under test.
"""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from trainquake.history.model import Round
from trainquake.history.outcomes import BATCHES, SAMPLES, outcome_of, views_of
from trainquake.history.references import Outcome
from trainquake.history.timeline import Timeline
from trainquake.host.protocol import INDICES, LOADED, TARGETS
from trainquake.judge.anomaly import Anomaly
from trainquake.judge.data.allowance import Allowance
from trainquake.judge.data.coverage import coverage
from trainquake.judge.data.lenses import Lens, Views, lenses_of
from trainquake.judge.data.streams import streams_of
from trainquake.judge.state.comparison import HeldState
from trainquake.judge.state.habits import habits_of
from trainquake.words import counted

#: A healer takes its donor's position in the data, which may be this many of its own rounds back.
ROUNDS_A_HEAL_MAY_REPEAT = 2
#: Where the twin has no whole epoch, the job may draw with replacement, and repeat this many by chance.
_BY_CHANCE = {"batches": 2, "samples": 8}
_WENT_BACK = "it returned to earlier data after a restart or a heal: is its position saved and loaded?"


#: Not the indices, which begin again with each shard of the data too.
_BATCHES_BEFORE_NOISE = (Lens(LOADED, "batches"), Lens(TARGETS, "batches"))


@dataclass
class Tally:
    lens: Lens
    trained: int = 0
    #: Each round that had too many, with their count, and with its count in all.
    repeats: list[tuple[Round, int, int]] = field(default_factory=list)
    #: The steps at which the twin began its second epoch, its third, and so on.
    epochs: Sequence[int] = ()
    #: Whether the twin has had some of them again by chance.
    repeats_by_chance: bool = False
    #: Another replica or rank that had the first repeat in the very same step.
    shared_with: str = ""
    #: The step that first had what came again first.
    went_back_to: int = 0

    @property
    def has_epochs(self) -> bool:
        return bool(self.epochs)

    @property
    def repeated(self) -> int:
        return sum(count for _, count, _ in self.repeats)


def trained_on(run: Timeline) -> Iterator[tuple[int, list[tuple[Round, list[Views]]]]]:
    """Each surviving step, with the rounds whose gradients are in it, and the samples of each."""
    kept: dict[Round, list[Views]] = {}
    # LocalSGD keeps what it learnt before an aborted sync, so the next round trains on that too.
    for rank in run.records.ranks if run.sync == "local-sgd" else ():
        for earlier, later in itertools.pairwise(rank.rounds):
            if not (earlier.committed or earlier.healed):
                kept[later] = [*kept.get(earlier, ()), views_of(earlier)]
    for commit in run.surviving:
        rounds = (round_ for round_ in commit.rounds if round_.own_gradient)
        yield commit.step, [(round_, [*kept.get(round_, ()), views_of(round_)]) for round_ in rounds]


def _given_the_same_batch(run: Timeline, lens: Lens) -> dict[str, object]:
    """The same for ranks that split a model between them, as the first step shows."""
    if lens.view == SAMPLES:
        # Two replicas that record the same ids do repeat each other.
        return {rank.label: rank.replica for rank in run.records.ranks}
    rounds = run.surviving[0].rounds if run.surviving else ()
    return {each.rank.label: tuple(lens.ids(views_of(each), each.rank.label)) for each in rounds}


def _replays_of_noise(run: Timeline) -> set[Round]:
    """The rounds that drew an earlier step's random numbers, and whose samples another lens would know.

    That is a loader's, or the inputs' if every generator has gone back, since those then come again too.
    """
    habits, found, first_step = habits_of(run), set[Round](), dict[tuple[str, str], int]()
    generators = [
        name for name, kind in habits.kinds.items() if kind == "random state" and habits.moves(name)
    ]
    for commit in run.lineage.commits if generators else ():
        for round_ in commit.rounds:
            values = held.by_name() if (held := HeldState.after(run, round_)) else {}
            went_back = [
                first_step.setdefault((name, values[name]), commit.step) < commit.step
                and habits.moves(name) > 0.5
                for name in values.keys() & generators
            ]
            if any(went_back) and (all(went_back) or INDICES in views_of(round_)):
                found.add(round_)
    return found


def tally(run: Timeline, lens: Lens, twin: Outcome | None) -> Tally | None:
    """With no twin, each may come once. None if that lens cannot tell one sample from another."""
    allowance, counts = Allowance(lens, twin), Counter[object]()
    if not allowance.is_telling:
        return None
    found = Tally(lens, epochs=allowance.epochs, repeats_by_chance=allowance.repeats_by_chance)
    aborted = sorted(run.lineage.aborted_steps)
    first_seen: dict[object, int] = {}
    groups = _given_the_same_batch(run, lens)
    contents = Allowance(Lens(BATCHES, "batches"), twin) if lens.view == INDICES else None
    # Targets that never come again with no fault may be noise, as a diffusion model's are.
    may_be_noise = lens.view == TARGETS and twin is not None and not allowance.epochs
    replays = _replays_of_noise(run) if may_be_noise else set()
    # A job may make a few more steps before it is stopped, and a new epoch may begin in those.
    is_cut_short = twin is not None and not twin.ended_by_itself and bool(run.records.ranks[0].start)
    for step, rounds in trained_on(run):
        if twin and is_cut_short and step > twin.last_step:
            break
        # Each aborted step may have used up a batch.
        furthest, in_this_step = step + bisect.bisect_right(aborted, step), set()
        holders, earlier_repeats = defaultdict(list), len(found.repeats)
        for round_, own in rounds:
            ids = [each for views in own for each in lens.ids(views, round_.rank.label)]
            key = groups.get(round_.rank.label, round_.rank.label), *ids
            if not ids or key in in_this_step:
                continue
            in_this_step.add(key)
            found.trained += len(ids)
            counts.update(ids)
            first_seen.setdefault(ids[0], step)
            holders[tuple(ids)].append(round_)
            if round_ in replays:
                continue
            # A data set may map the same indices to later samples after a resume.
            if contents and any(batch in contents for batch in own[-1].get(BATCHES, ())):
                continue
            if repeats := sum(
                counts[each] > 1 and counts[each] > allowance.of(each, furthest) for each in set(ids)
            ):
                found.went_back_to = found.went_back_to or first_seen[ids[0]]
                found.repeats.append((round_, repeats, len(ids)))
        for alike in holders.values() if found.repeats and not earlier_repeats else ():
            if alike[1:] and alike[-1] is found.repeats[0][0]:
                found.shared_with = alike[0].rank.label
    return found if found.trained else None


def tallies_of(run: Timeline, twin: Outcome | None) -> list[Tally]:
    """By each lens that can tell one sample from another."""
    tallies = [found for lens in lenses_of(run) if (found := tally(run, lens, twin))]
    streams = (tally(run, each, twin) for lens in lenses_of(run) if twin for each in streams_of(lens, twin))
    tallies += [found for found in streams if found and not found.repeats_by_chance]
    if any(found.has_epochs and found.lens in _BATCHES_BEFORE_NOISE for found in tallies):
        # Each epoch has the same batches, so what never comes again in the twin has noise in it.
        return [found for found in tallies if found.has_epochs]
    return tallies


def wants_a_twin(run: Timeline) -> bool:
    """Whether any samples have come again since a fault, so that it matters where an epoch ends."""
    if run.plan.expect.max_repeated is not None:
        return False
    if run.records.changes_ranks:
        return True
    tallies = (tally(run, lens, None) for lens in lenses_of(run))
    return any(
        own and own.repeats and own.repeats[-1][0].started.t > run.first_fault and _too_many(run, own, True)
        for own in tallies
    )


def repeated_data(run: Timeline) -> list[Anomaly]:
    twin, budget = run.references.twin, run.plan.expect.max_repeated
    if budget is not None:
        found = next((own for lens in lenses_of(run) if (own := tally(run, lens, None))), None)
        is_over = found is not None and found.repeated > budget * found.trained
        return [_anomaly(found, f"max_repeated is {budget:.1%}")] if found and is_over else []
    if twin is None or twin.problem:
        return []
    if run.records.changes_ranks:
        return [own.anomaly for own in coverage(run, twin) if own.anomaly][:1]
    if _has_the_twins_order(run, twin):
        return []
    for found in tallies_of(run, twin):
        if reason := _too_many(run, found, found.has_epochs):
            return [_anomaly(found, reason)]
    return list(itertools.islice(_uneven_epochs(outcome_of(run), twin), 1))


def _has_the_twins_order(run: Timeline, twin: Outcome) -> bool:
    """Whether a job with no torchft that repeats its bits has had the twin's batches, one after the other.

    It may have put them in other steps, or gone on beyond the twin's end. resume-parity then says that.
    """

    def batches(outcome: Outcome, rank: str) -> list[int]:
        steps = (ranks[rank] for ranks in outcome.steps.values() if rank in ranks)
        return [batch for digests in steps for batch in digests.views.get(BATCHES, ())]

    own = outcome_of(run)
    resumed = min(own.disturbed_after, default=0)
    ranks, twins = own.steps.get(resumed, {}), twin.steps.get(resumed, {})
    is_judged = run.records.ranks[0].start and "resume-parity" not in run.plan.expect.skip
    if not (
        is_judged
        and ranks
        and all(rank in twins and ranks[rank].state == twins[rank].state for rank in ranks)
    ):
        return False
    pairs = [(batches(own, rank), batches(twin, rank)) for rank in ranks]
    is_long_enough = twin.ended_by_itself or all(len(mine) <= len(theirs) for mine, theirs in pairs)
    return is_long_enough and all(
        mine and mine[: len(theirs)] == theirs[: len(mine)] for mine, theirs in pairs
    )


def _too_many(run: Timeline, found: Tally, has_epochs: bool) -> str:
    """Why those are more than is allowed, or nothing."""
    # A rank that reads no data, as a pipeline's later stages, has no allowance to lend.
    ranks = {round_.rank.joined.rank for round_, _, _ in found.repeats}
    heals = sum(heal.rank.joined.rank in ranks for heal in run.lineage.heals)
    largest = max((size for _, _, size in found.repeats), default=0)
    if found.repeated <= (0 if has_epochs else _BY_CHANCE[found.lens.unit]):
        return ""
    whole = {round_ for round_, count, size in found.repeats if count == size}
    streaks = (
        len(list(streak))
        for rank in {round_.rank for round_ in whole}
        for is_repeated, streak in itertools.groupby(
            (each for each in rank.rounds if each.own_gradient and each.committed), whole.__contains__
        )
        if is_repeated
    )
    is_a_streak = max(streaks, default=0) > ROUNDS_A_HEAL_MAY_REPEAT
    if found.repeats_by_chance and not is_a_streak:
        return ""
    if not heals or (is_a_streak and run.sync == "ddp"):
        return _WENT_BACK
    allowed = ROUNDS_A_HEAL_MAY_REPEAT * largest * heals
    if found.repeated <= allowed:
        return ""
    return f"at most {allowed:,} are expected after {counted(heals, 'heal')}: {_WENT_BACK}"


def _anomaly(found: Tally, reason: str) -> Anomaly:
    first = found.repeats[0][0]
    who = first.rank.label if first.rank.start else f"replica {first.rank.replica}"
    if found.shared_with:
        reason = (
            f"it had the same batch as {found.shared_with}: has it loaded another's shard or random state?"
        )
    facts = {
        "count": found.repeated,
        "total": found.trained,
        "unit": found.lens.unit,
        "reason": reason,
        "went_back_to": 0 if found.shared_with else found.went_back_to,
    }
    return Anomaly("repeated data", first.started.t, first.step, who, facts=facts)


def _uneven_epochs(own: Outcome, twin: Outcome) -> Iterator[Anomaly]:
    """Labels cannot tell samples apart, but each epoch has each label equally often."""

    def sums(outcome: Outcome, last: int) -> list[int]:
        steps = (outcome.steps.get(step, {}).values() for step in range(1, last + 1))
        return list(
            itertools.accumulate(
                (sum(sum(each.views.get(TARGETS, ())) for each in ranks) for ranks in steps), initial=0
            )
        )

    # A rank may die between its contribution and its report.
    lacking = (step for step, ranks in twin.steps.items() if ranks.keys() != own.steps.get(step, {}).keys())
    whole_until = min(own.regular_until, next(lacking, twin.last_step + 1) - 1)
    right, mine = sums(twin, twin.last_step), sums(own, whole_until)
    labels = {
        row for ranks in twin.steps.values() for each in ranks.values() for row in each.views.get(TARGETS, ())
    }
    for length in range(1, twin.last_step // 2 + 1):
        ends = range(length, twin.last_step + 1, length)
        if all(right[end] - right[end - length] == right[length] for end in ends):
            # With few labels and few epochs, that may be chance.
            if length > 2 and (len(ends) - 1) * (len(labels) - 1) >= 8:
                uneven = (
                    end for end in ends if end < len(mine) and mine[end] - mine[end - length] != right[length]
                )
                yield from (Anomaly("uneven epoch", step=end) for end in uneven)
            return
