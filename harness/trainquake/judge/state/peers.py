"""Pairs each rank with its peers at every commit, and follows each difference to see whether it lasts."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from trainquake.history.layouts import WIDTH, name_of
from trainquake.history.model import Commit, Round
from trainquake.history.timeline import Timeline
from trainquake.judge.state.habits import habits_of, values_at

#: The kinds that a sync mode itself makes equal, whatever the first steps show.
_SYNCED = {"ddp": ("parameters", "optimizer", "learning rate"), "diloco": ("outer optimizer",)}
#: Between syncs each replica moves these on by itself, and equally far only as long as none misses a round.
_LOCAL = ("parameters", "optimizer", "learning rate", "scheduler", "gradient scaler")
#: A difference is followed for this many commits.
_FOLLOWED = 200
_STEPS_TO_TELL = 3


@dataclass
class Split:
    """Ranks that held something alike, and have stopped doing so."""

    name: str
    commit: Commit
    #: Their rounds of that commit, and their values.
    odd: list[Round]
    usual: list[Round]
    odd_value: str
    usual_value: str
    #: Whether the sync itself should have made it equal.
    is_synced: bool
    #: At how many later commits they still differed.
    still_differs: int = 0
    #: The first of those steps at which the usual ranks had a new value.
    moved_at: int | None = None
    #: The commit at which they were alike again.
    closed: Commit | None = None


class Peers:
    def __init__(self, run: Timeline) -> None:
        self._run, self._habits = run, habits_of(run)
        ranks = {rank.label: rank for rank in run.records.ranks}
        # Under torchft, the ranks that have one number. Otherwise any ranks, which suits any parallelism.
        keys: dict[str, Hashable] = {
            label: None if rank.start else rank.joined.rank for label, rank in ranks.items()
        }
        everyone = defaultdict(set)
        for label, key in keys.items():
            everyone[key].add(label)
        is_data_parallel = all(
            rank.joined.ddp or not rank.start or (rank.joined.world == 1 and run.records.changes_ranks)
            for rank in ranks.values()
        )
        has_replicas = not any(rank.start for rank in ranks.values())
        #: Whether it is local SGD that the job has written by hand.
        self.averages_weights = has_replicas and run.sync == "ddp" and _has_local_optimizers(run)
        sync = "local-sgd" if self.averages_weights else run.sync
        synced = _SYNCED.get(sync, ()) if has_replicas else ("parameters",) * is_data_parallel
        self.synced = {name for name, kind in self._habits.kinds.items() if kind in synced}
        #: For each name, the groups of ranks that are to hold it alike; and the others, by the reason.
        self.groups: dict[str, list[set[str]]] = {}
        self.left_out: dict[str, list[str]] = defaultdict(list)
        for name in dict.fromkeys([*self._habits.kinds, *self._habits.names]):
            if name in self.synced:
                self.groups[name] = [group for group in everyone.values() if len(group) > 1]
            elif name in self._habits.own:
                self.left_out["since each rank's own passes move them"].append(name)
            elif sync != "ddp" and self._habits.kinds.get(name) in _LOCAL:
                self.left_out["since each replica trains by itself between syncs"].append(name)
            elif groups := self._habits.alike(name, keys):
                self.groups[name] = groups
            else:
                self.left_out["since no step before the first fault shows them alike"].append(name)
        self._keys = keys

    def splits(self) -> list[Split]:
        """In the order in which they began."""
        found: list[Split] = []
        still_open: dict[tuple[str, int], Split] = {}
        for commit in self._to_look_at(still_open):
            rounds = {round_.rank.label: round_ for round_ in commit.rounds}
            # Who holds what alike was learnt on the first number of ranks.
            is_resharded = commit.rounds[0].rank.joined.world != self._run.records.ranks[0].joined.world
            for name, values in values_at(self._run, commit).items():
                groups = () if is_resharded and name not in self.synced else self.groups.get(name, ())
                for number, group in enumerate(groups):
                    holders = defaultdict(list)
                    for label in sorted(group & values.keys()):
                        holders[values[label]].append(rounds[label])
                    if split := still_open.get((name, number)):
                        if _has_closed(split, commit, holders):
                            del still_open[name, number]
                    elif len(holders) > 1:
                        still_open[name, number] = split = self._split(name, commit, holders)
                        found.append(split)
        return found

    def _to_look_at(self, still_open: dict[tuple[str, int], Split]) -> Iterator[Commit]:
        """A large run has millions of rounds, nearly all of which can be seen at a glance to be alike."""
        pickers: dict[int, Callable[[str], object]] = {}
        for commit in self._run.lineage.commits:
            first: dict[Hashable, object] = {}
            is_alike = not any(split.still_differs < _FOLLOWED for split in still_open.values())
            for round_ in commit.rounds if is_alike else ():
                if (digest := round_.digest) is None or digest.layout is None:
                    continue
                if digest.layout not in pickers:
                    pickers[digest.layout] = self._picker(digest.layout)
                picked, key = pickers[digest.layout](digest.parts), None if round_.rank.start else digest.rank
                if digest.variables or first.setdefault(key, picked) != picked:
                    is_alike = False
                    break
            if not is_alike:
                yield commit

    def _picker(self, layout: int) -> Callable[[str], object]:
        parts = enumerate(self._run.records.layouts[layout].parts)
        starts = [WIDTH * index for index, part in parts if name_of(part) in self.groups]
        return operator.itemgetter(slice(0), *(slice(start, start + WIDTH) for start in starts))

    def _split(self, name: str, commit: Commit, holders: dict[str, list[Round]]) -> Split:
        """The usual ranks are the most, or else those that have been undisturbed for longest."""

        def disturbed(round_: Round) -> float:
            return (
                heal.started.t
                if (heal := last_heal(round_))
                else round_.rank.joined.t * bool(round_.rank.joined.attempt)
            )

        usual, *others = sorted(
            holders, key=lambda value: (-len(holders[value]), min(map(disturbed, holders[value])))
        )
        odd = [round_ for value in others for round_ in holders[value]]
        return Split(name, commit, odd, holders[usual], others[0], usual, name in self.synced)


def _has_local_optimizers(run: Timeline) -> bool:
    """Under DDP, optimizers that differ would make the weights differ."""
    early = (commit for commit in run.lineage.commits[:_STEPS_TO_TELL] if commit.t < run.first_fault)
    count = 0
    for commit in early:
        digests = (round_.digest for round_ in commit.rounds)
        states = [digest.state for digest in digests if digest and digest.state and digest.rank == 0]
        count += len({state.parameters for state in states}) == 1 < len({state.optimizer for state in states})
    return count == _STEPS_TO_TELL


def _has_closed(split: Split, commit: Commit, holders: dict[str, list[Round]]) -> bool:
    """An odd rank may be stopped or restarted. That the others then agree says nothing."""
    odd = {round_.rank for round_ in split.odd}
    own = {value for value, rounds in holders.items() if any(round_.rank in odd for round_ in rounds)}
    others = {value for value, rounds in holders.items() if any(round_.rank not in odd for round_ in rounds)}
    if own and others and own <= others:
        split.closed = commit
    elif own and others:
        split.still_differs += 1
        if split.moved_at is None and others != {split.usual_value}:
            split.moved_at = commit.step
    return split.closed is not None


def last_heal(round_: Round) -> Round | None:
    heals = (heal for heal in reversed(round_.rank.behind) if heal.healed)
    return next((heal for heal in heals if heal.started.t <= round_.started.t), None)
