"""No sample is skipped or repeated when the number of ranks changes, and with it perhaps a step's size.

Steps no longer line up with the twin's, so samples are followed by epochs: none may come again while others
have yet to come. Padding may repeat a few, and a last batch that is not full may be dropped.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from trainquake.history.outcomes import outcome_of
from trainquake.history.references import Outcome
from trainquake.history.timeline import Timeline
from trainquake.judge.anomaly import Anomaly
from trainquake.judge.data.lenses import Lens, lenses_of, once_for_each_step
from trainquake.words import counted

#: The samples of this many steps after the resume are looked up in the twin's order.
_STEPS_LOOKED_UP = 3
#: If the twin has whole epochs, a lens has to know this share of the later samples from it.
_KNOWN = 0.75
#: This many samples do not come in an earlier order by chance.
_TOO_MANY_FOR_CHANCE = 12

#: Each step's ids, of all ranks.
_Stream = dict[int, list[object]]


class _NewEpoch(NamedTuple):
    """Samples have begun to come again."""

    step: int
    #: How many of the twin's had not come by then.
    missing: int
    #: The same before this step, if the last step was short and so has ended the epoch. Otherwise 0.
    missing_at_its_end: int


@dataclass
class SampleCoverage:
    lens: Lens
    trained: int
    anomaly: Anomaly | None


def coverage(run: Timeline, twin: Outcome) -> list[SampleCoverage]:
    """By each lens that can tell. Whole batches serve only where single samples cannot be told apart."""
    lenses = [lens for lens in lenses_of(run) if not lens.is_per_rank]
    found = [own for lens in lenses if (own := _by_a_lens(run, twin, lens))]
    return [own for own in found if own.lens.unit == "samples"] or found


def are_samples_recognised(run: Timeline, twin: Outcome) -> bool:
    """Whether the twin has most samples of some step on the new ranks."""
    own = outcome_of(run)
    # A start's first step may have a warm-up's batch, which is the same in any run.
    first = min(own.regular_until + 2, own.last_step)
    for lens in (lens for lens in lenses_of(run) if not lens.is_per_rank):
        known = {each for ids in _stream(twin, lens).values() for each in ids}
        later = (ids for step, ids in _stream(own, lens).items() if step >= first)
        if any(2 * len(known.intersection(ids)) > len(set(ids)) for ids in later):
            return True
    return False


def _by_a_lens(run: Timeline, twin: Outcome, lens: Lens) -> SampleCoverage | None:
    right, own = _stream(twin, lens), _stream(outcome_of(run), lens)
    known, resumed = {each for ids in right.values() for each in ids}, outcome_of(run).regular_until
    later = {step: ids for step, ids in own.items() if step > resumed}
    after = [each for ids in later.values() for each in ids]
    if not (known and after):
        return None
    padding = max(rank.joined.world for rank in run.records.ranks) - 1
    size, own_size = (max(map(len, stream.values())) for stream in (right, later))
    epochs = list(_new_epochs(right, known, padding, size - 1))
    is_drawn_at_random = any(epoch.missing >= size for epoch in epochs)
    is_recognised = lens.unit == "samples" and sum(each in known for each in after) >= _KNOWN * len(after)
    if is_drawn_at_random or (epochs and not is_recognised):
        return None
    may_drop_a_batch = own_size != size or any(epoch.missing for epoch in epochs)
    # A start's first pass may come before its model is watched.
    unseen = own_size - len(next(iter(later.values())))
    allowed = padding + unseen + (max(size, own_size) - 1 if may_drop_a_batch else 0)
    # With no whole epoch to go by, a few may come again by chance.
    repeats = padding if epochs else max(padding, own_size // 2, 2)
    # A job whose steps are full but for an epoch's last has dropped nothing.
    is_regular = all(4 * len(_short_steps(stream)) <= len(stream) for stream in (right, later))
    ends = _short_steps(later) - {min(later)} if epochs and is_regular else set()
    anomalies = (
        _anomaly(
            "uneven on other ranks",
            run,
            epoch.step,
            count=max(epoch.missing, epoch.missing_at_its_end),
            total=len(known),
            unit=lens.unit,
        )
        for epoch in _new_epochs(own, known, repeats, allowed, ends)
        if epoch.step > resumed and (epoch.missing > allowed or epoch.missing_at_its_end > padding + unseen)
    )
    anomaly = next(anomalies, None)
    if anomaly is None or anomaly.step > resumed + _STEPS_LOOKED_UP:
        skipped = _skipped(right, later, resumed) if lens.unit == "samples" else 0
        if skipped > allowed:
            anomaly = _anomaly("skipped on other ranks", run, resumed + 1, count=skipped)
        elif lens.unit == "samples" and (step := _went_back_to(right, later, resumed, len(known))):
            anomaly = _anomaly("went back on other ranks", run, resumed + 1, earlier=step)
    return SampleCoverage(lens, sum(map(len, own.values())), anomaly)


def _stream(outcome: Outcome, lens: Lens) -> _Stream:
    return {
        step: once_for_each_step({rank: lens.ids(digests.views, rank) for rank, digests in ranks.items()})
        for step, ranks in outcome.steps.items()
    }


def _short_steps(stream: _Stream) -> set[int]:
    size = max(map(len, stream.values()))
    return {step for step, ids in stream.items() if len(ids) < size}


def _new_epochs(
    stream: _Stream, known: set[object], repeats: int, may_miss: int, ends: Collection[int] = ()
) -> Iterator[_NewEpoch]:
    """An epoch ends when more than `repeats` ids have come again. It may lack `may_miss` and be whole."""
    seen, near_its_end, repeated = set[object](), set[object](), 0
    # Also has those of the steps at the last boundary, which may be of either epoch.
    covered = set[object]()
    for step, ids in stream.items():
        at_its_end = max(0, len(known) - len(covered)) if step - 1 in ends and seen else 0
        repeated += sum(each in seen and each in known for each in ids)
        seen.update(ids)
        covered.update(ids)
        # An id that the twin lacks has taken the place of one that it has.
        missing = max(0, len(known) - len(covered))
        if missing <= may_miss:
            near_its_end.update(ids)
        if repeated > repeats or (repeated and missing <= may_miss):
            yield _NewEpoch(step, missing, at_its_end)
            seen, covered, near_its_end, repeated = set(), near_its_end | set(ids), set(), 0


def _skipped(right: _Stream, later: _Stream, resumed: int) -> int:
    """How many samples the job has passed over, if it goes on in the twin's order."""
    first = {each for ids in itertools.islice(later.values(), _STEPS_LOOKED_UP) for each in ids}
    ahead = [ids for step, ids in right.items() if step > resumed]
    passed_over = list(itertools.takewhile(lambda ids: not first.issuperset(ids), ahead))
    in_order = itertools.takewhile(first.issuperset, ahead[len(passed_over) :])
    if 2 * sum(map(len, in_order)) < len(first):
        return 0
    return sum(each not in first for ids in passed_over for each in ids)


def _went_back_to(right: _Stream, later: _Stream, resumed: int, samples: int) -> int:
    """The twin's earlier step whose order the job goes on in, as when it makes an epoch twice. Or 0."""
    first = set[object]()
    # Most of the samples would include any step's by chance.
    for ids in itertools.takewhile(lambda ids: 2 * len(first.union(ids)) <= samples, later.values()):
        first.update(ids)

    def goes_on_from(start: int) -> bool:
        in_order = itertools.takewhile(
            first.issuperset, (ids for step, ids in right.items() if step >= start)
        )
        return len({each for ids in in_order for each in ids}) >= max(
            _KNOWN * len(first), _TOO_MANY_FOR_CHANCE
        )

    if resumed + 1 not in right or first.issuperset(right[resumed + 1]):
        return 0
    return next((step for step in right if step <= resumed and goes_on_from(step)), 0)


def _anomaly(kind: str, run: Timeline, step: int, **facts: object) -> Anomaly:
    commit = next(commit for commit in run.surviving if commit.step == step)
    rank = commit.rounds[0].rank
    ranks = f"{run.records.ranks[0].joined.world} to {counted(rank.joined.world, 'rank')}"
    return Anomaly(kind, commit.t, step, facts=facts | {"ranks": ranks})
