"""For `replica-agreement`: the parts that the replicas held alike before the first fault stay alike."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from trainquake import words
from trainquake.history.events import Part
from trainquake.history.layouts import WIDTH, key_of, label
from trainquake.history.model import Commit, Round
from trainquake.history.timeline import Timeline
from trainquake.judge.state.transfers import transfer_of

#: The kinds that a sync mode itself makes equal, whatever the first steps show.
_SYNCED = {"ddp": ("parameters", "optimizer", "learning rate"), "diloco": ("outer optimizer",)}
#: Between syncs each replica moves these on by itself, and equally far only as long as none misses a round.
_LOCAL = ("parameters", "optimizer", "learning rate", "scheduler", "gradient scaler")


@dataclass
class PartDifference:
    step: int
    text: str


@dataclass
class PartComparison:
    #: For each part that came to differ, the first time.
    splits: list[PartDifference] = field(default_factory=list)
    #: Labels of parts, in order; and of the others, by the reason.
    compared: dict[str, None] = field(default_factory=dict)
    left_out: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))

    @property
    def first(self) -> PartDifference | None:
        return self.splits[0] if self.splits else None


def compare_parts(run: Timeline) -> PartComparison:
    found, shared = PartComparison(), defaultdict(list)
    for number, reference in run.sharing.references.items():
        for place, part in enumerate(reference.parts):
            if why := _why_not(run, number, place, part):
                found.left_out[why][label(part)] = None
            else:
                shared[number].append(place)
                found.compared[label(part)] = None
                if part.unreadable:
                    found.left_out["as far as their bits cannot be read"][label(part)] = None
    commits = [each for each in run.lineage.commits if len(each.committers) > 1]
    reported: set[tuple[int, int]] = set()
    for index, number, rounds in _disagreements(run, commits, shared):
        groups = {
            place: _groups(run, rounds, place) for place in shared[number] if (number, place) not in reported
        }
        lasting = [place for place, each in groups.items() if _counts(run, commits, index, place, each)]
        reported.update((number, place) for place in lasting)
        texts = [_describe(run, commits, index, place, groups[place]) for place in lasting]
        # What a heal got wrong comes before its effects.
        found.splits += [
            PartDifference(commits[index].step, text) for _, text in sorted(texts, key=lambda each: each[0])
        ]
    return found


def _why_not(run: Timeline, number: int, place: int, part: Part) -> str:
    if part.kind in _SYNCED.get(run.sync, ()):
        return ""
    if part.kind in ("random state", "statistics") or key_of(part) in run.sharing.changed_by_forward:
        return "since each replica's own passes move them"
    if run.sync != "ddp" and part.kind in _LOCAL:
        return "since each replica trains by itself between syncs"
    if (number, place) in run.sharing.unlike:
        return "since they differed before any fault"
    return (
        ""
        if (number, place) in run.sharing.alike
        else "since no step before the first fault shows them alike"
    )


def _disagreements(
    run: Timeline, commits: list[Commit], shared: dict[int, list[int]]
) -> Iterator[tuple[int, int, list[Round]]]:
    """Each commit's index, with a rank number whose shared parts may differ there, and its rounds."""
    pickers: dict[tuple[int, int], Callable[[str], object]] = {}
    for index, commit in enumerate(commits):
        first: dict[int, object] = {}
        odd = set()
        for round_ in commit.rounds:
            if (digest := round_.digest) is None or digest.layout is None:
                continue
            if (pick := pickers.get((digest.rank, digest.layout))) is None:
                places = run.sharing.references[digest.rank].places_in(run.records.layouts[digest.layout])
                starts = [WIDTH * places[place] for place in shared[digest.rank] if place in places]
                pick = operator.itemgetter(slice(0), *(slice(start, start + WIDTH) for start in starts))
                pickers[digest.rank, digest.layout] = pick
            if first.setdefault(digest.rank, picked := pick(digest.parts)) != picked:
                odd.add(digest.rank)
        for number in sorted(odd):
            yield index, number, _of_rank(commit, number)


def _of_rank(commit: Commit, number: int) -> list[Round]:
    return [each for each in commit.rounds if each.rank.joined.rank == number]


def _groups(run: Timeline, rounds: list[Round], place: int) -> list[list[Round]]:
    """The rounds that have each value. The largest group is first, or else the one healed longest ago."""
    groups = defaultdict(list)
    for round_ in rounds:
        if digest := run.sharing.digests(round_).get(place):
            groups[digest].append(round_)

    def last_heal(group: list[Round]) -> float:
        return min((heal.started.t if (heal := _last_heal(each)) else 0) for each in group)

    ordered = list(groups.values())
    return (
        sorted(ordered, key=lambda group: (-len(group), last_heal(group), group[0].rank.replica))
        if ordered[1:]
        else ordered
    )


def _last_heal(round_: Round) -> Round | None:
    heals = (each for each in reversed(round_.rank.behind) if each.healed)
    return next((each for each in heals if each.started.t <= round_.started.t), None)


def _counts(run: Timeline, commits: list[Commit], index: int, place: int, groups: list[list[Round]]) -> bool:
    if len(groups) < 2:
        return False
    number = groups[0][0].rank.joined.rank
    if run.sharing.references[number].parts[place].kind in _SYNCED.get(run.sync, ()):
        return True
    # Where no two agree, the part has only now come into use, and is each replica's own.
    if len(groups) > 2 and len(groups[0]) == 1:
        return False
    # Digests are taken before the trainer's own updates, which may rebuild a part that was not sent.
    odd = {each.rank for group in groups[1:] for each in group}
    for later in commits[index + 1 : index + 100]:
        again = _groups(run, _of_rank(later, number), place)
        if sum(map(len, again)) > 1 and any(each.rank in odd for group in again for each in group):
            return len(again) > 1
    return True


def _describe(
    run: Timeline, commits: list[Commit], index: int, place: int, groups: list[list[Round]]
) -> tuple[bool, str]:
    """Whether it is no heal's own doing, and the sentence."""
    odd, commit = groups[1][0], commits[index]
    number = odd.rank.joined.rank
    who = words.replicas(each.rank.replica for group in groups[1:] for each in group)
    who += f" rank {number}" if odd.rank.joined.ranks > 1 else ""
    heal = _last_heal(odd)
    since = (each for each in odd.rank.rounds if heal and heal.started.t <= each.started.t < odd.started.t)
    if heal and not any(each.committed for each in since) and (transfer := transfer_of(run, heal)):
        for wrong in (each for each in transfer.differences if each.place == place):
            when = f"from step {commit.step}, the first after its heal"
            return False, f"{wrong.what} on {who} differs {when}: {wrong.cause}"
    what = _itemized(run, commits[index : index + 100], place, odd, groups[0])
    after_a_resume = odd.rank.resumed and not heal and odd.rank.resumed.step + 1 == commit.step
    when = ", the first after its resume" if after_a_resume else run.since_fault(commit.t)
    return True, f"{what} on {who} differs from step {commit.step}{when}"


def _itemized(run: Timeline, commits: list[Commit], place: int, odd: Round, usual: list[Round]) -> str:
    """The controller asks for each tensor's digest once it has seen a difference, so they come later."""
    reference, others = run.sharing.references[odd.rank.joined.rank], {each.rank for each in usual}
    for commit in commits:
        found = {}
        for round_ in _of_rank(commit, odd.rank.joined.rank):
            layout = run.sharing.layout_of(round_)
            if layout and round_.digest and round_.digest.items and place in reference.places_in(layout):
                own = reference.places_in(layout)[place]
                found[round_.rank] = layout, own, layout.items(round_.digest.items, own)
        for other in others & found.keys() if odd.rank in found else ():
            layout, own, items = found[odd.rank]
            return layout.first_difference(own, items, found[other][2])
    return label(reference.parts[place])
