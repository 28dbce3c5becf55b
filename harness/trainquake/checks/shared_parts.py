"""For `replica-agreement`: the parts that the replicas held alike before the first fault stay alike."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from trainquake import words
from trainquake.checks.transfers import transfer_of
from trainquake.history.events import Part
from trainquake.history.layouts import WIDTH, key_of, label
from trainquake.history.lineage import Commit
from trainquake.history.subjects import Round
from trainquake.history.timeline import Timeline

#: The kinds that a sync mode itself makes equal, whatever the first steps show.
_SYNCED = {"ddp": ("parameters", "optimizer", "learning rate"), "diloco": ("outer optimizer",)}
#: Between syncs each replica moves these on by itself, and equally far only as long as none misses a round.
_LOCAL = ("parameters", "optimizer", "learning rate", "scheduler", "gradient scaler")


@dataclass
class Split:
    step: int
    text: str


@dataclass
class Comparison:
    #: For each part that came to differ, the first time.
    splits: list[Split] = field(default_factory=list)
    #: Labels of parts, in order; and of the others, by the reason.
    compared: dict[str, None] = field(default_factory=dict)
    left_out: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))

    @property
    def first(self) -> Split | None:
        return self.splits[0] if self.splits else None


def compare_parts(run: Timeline) -> Comparison:
    found, shared = Comparison(), defaultdict(list)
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
        camps = {
            place: _camps(run, rounds, place) for place in shared[number] if (number, place) not in reported
        }
        lasting = [place for place, each in camps.items() if _counts(run, commits, index, place, each)]
        reported.update((number, place) for place in lasting)
        texts = [_describe(run, commits, index, place, camps[place]) for place in lasting]
        # What a heal got wrong comes before its effects.
        found.splits += [
            Split(commits[index].step, text) for _, text in sorted(texts, key=lambda each: each[0])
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
        for attempt in commit.rounds:
            if (digest := attempt.digest) is None or digest.layout is None:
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


def _camps(run: Timeline, rounds: list[Round], place: int) -> list[list[Round]]:
    """The rounds that have each value. First is the largest camp, or else the one that healed longest ago."""
    camps = defaultdict(list)
    for attempt in rounds:
        if digest := run.sharing.digests(attempt).get(place):
            camps[digest].append(attempt)

    def last_heal(camp: list[Round]) -> float:
        return min((heal.quorum.t if (heal := _last_heal(each)) else 0) for each in camp)

    ordered = list(camps.values())
    return (
        sorted(ordered, key=lambda camp: (-len(camp), last_heal(camp), camp[0].rank.replica))
        if ordered[1:]
        else ordered
    )


def _last_heal(attempt: Round) -> Round | None:
    heals = (each for each in reversed(attempt.rank.behind) if each.healed)
    return next((each for each in heals if each.quorum.t <= attempt.quorum.t), None)


def _counts(run: Timeline, commits: list[Commit], index: int, place: int, camps: list[list[Round]]) -> bool:
    if len(camps) < 2:
        return False
    number = camps[0][0].rank.joined.rank
    if run.sharing.references[number].parts[place].kind in _SYNCED.get(run.sync, ()):
        return True
    # Where no two agree, the part has only now come into use, and is each replica's own.
    if len(camps) > 2 and len(camps[0]) == 1:
        return False
    # Digests are taken before the trainer's own updates, which may rebuild a part that was not sent.
    odd = {each.rank for camp in camps[1:] for each in camp}
    for later in commits[index + 1 : index + 100]:
        again = _camps(run, _of_rank(later, number), place)
        if sum(map(len, again)) > 1 and any(each.rank in odd for camp in again for each in camp):
            return len(again) > 1
    return True


def _describe(
    run: Timeline, commits: list[Commit], index: int, place: int, camps: list[list[Round]]
) -> tuple[bool, str]:
    """Whether it is no heal's own doing, and the sentence."""
    odd, commit = camps[1][0], commits[index]
    number = odd.rank.joined.rank
    who = words.replicas(each.rank.replica for camp in camps[1:] for each in camp)
    who += f" rank {number}" if odd.rank.joined.ranks > 1 else ""
    heal = _last_heal(odd)
    since = (each for each in odd.rank.rounds if heal and heal.quorum.t <= each.quorum.t < odd.quorum.t)
    if heal and not any(each.committed for each in since) and (transfer := transfer_of(run, heal)):
        for wrong in (each for each in transfer.differences if each.place == place):
            when = f"from step {commit.step}, the first after its heal"
            return False, f"{wrong.what} on {who} differs {when}: {wrong.cause}"
    what = _itemized(run, commits[index : index + 100], place, odd, camps[0])
    after_a_resume = odd.rank.resumed and not heal and odd.rank.resumed.step + 1 == commit.step
    when = ", the first after its resume" if after_a_resume else run.since_fault(commit.t)
    return True, f"{what} on {who} differs from step {commit.step}{when}"


def _itemized(run: Timeline, commits: list[Commit], place: int, odd: Round, usual: list[Round]) -> str:
    """The controller asks for each tensor's digest once it has seen a difference, so they come later."""
    reference, others = run.sharing.references[odd.rank.joined.rank], {each.rank for each in usual}
    for commit in commits:
        found = {}
        for attempt in _of_rank(commit, odd.rank.joined.rank):
            layout = run.sharing.layout_of(attempt)
            if layout and attempt.digest and attempt.digest.items and place in reference.places_in(layout):
                own = reference.places_in(layout)[place]
                found[attempt.rank] = layout, own, layout.items(attempt.digest.items, own)
        for other in others & found.keys() if odd.rank in found else ():
            layout, own, items = found[odd.rank]
            return layout.first_difference(own, items, found[other][2])
    return label(reference.parts[place])
