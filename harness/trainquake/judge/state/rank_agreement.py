"""`replica-agreement` of a job that is one group: ranks that hold the same part of the model go on doing so.

Which ranks those are is learnt from the steps before the first fault, so it holds for any mix of data, tensor
and pipeline parallelism. Under DDP all hold the same parameters, whatever those steps show.
"""

from __future__ import annotations

from collections import defaultdict

from trainquake.history.events import Part
from trainquake.history.layouts import digest_at, key_of, label
from trainquake.history.model import Commit
from trainquake.history.timeline import Timeline
from trainquake.judge.finding import Finding, finding
from trainquake.judge.states import few, owners
from trainquake.words import counted, listed

#: Each rank's own passes move these.
_OWN = ("random state", "statistics")


def rank_agreement(run: Timeline) -> Finding:
    if max(rank.joined.world for rank in run.records.ranks) < 2:
        return finding("skipped", "the job has only one rank")
    steps = [(commit, _digests(run, commit)) for commit in run.lineage.commits]
    groups = _alike(
        [digests for commit, digests in steps if commit.t < run.first_fault], run.records.ranks[0].joined.ddp
    )
    compared: dict[Commit, None] = {}
    for commit, digests in steps:
        for name, own in groups.items():
            for group in own:
                holders = defaultdict(list)
                for rank in sorted(group & digests[name].keys()):
                    holders[digests[name][rank][1]].append(rank)
                if sum(map(len, holders.values())) > 1:
                    compared[commit] = None
                if len(holders) > 1:
                    usual, *others = sorted(holders.values(), key=len, reverse=True)
                    odd = [rank for each in others for rank in each]
                    summary = (
                        f"{name} on {_ranks(odd)} differs from {_ranks(usual)}, from step {commit.step}"
                        f"{run.since_fault(commit.t)}"
                    )
                    return finding("fail", summary, cause=name, first_bad_step=commit.step)
    if not any(commit.t < run.first_fault and len(digests) for commit, digests in steps) and not compared:
        return finding("inconclusive", "no step before the first fault shows which ranks hold the same state")
    if not compared:
        return finding("skipped", "no two ranks hold the same state")
    left_out = dict.fromkeys(name for _, digests in steps for name in digests if name not in groups)
    evidence = [f"compared: {', '.join(groups)}"]
    evidence += [f"not compared, since each rank has its own: {few(left_out, 30)}"] * bool(left_out)
    return finding(
        "pass",
        f"the ranks agree at all {counted(len(compared), 'step')}; compared {owners(groups)}",
        evidence,
    )


#: By the label of a part, and then by rank.
_Digests = dict[str, dict[int, tuple[Part, str]]]


def _digests(run: Timeline, commit: Commit) -> _Digests:
    found: _Digests = defaultdict(dict)
    for round_ in commit.rounds:
        if (layout := run.sharing.layout_of(round_)) and round_.digest:
            for place, part in enumerate(layout.parts):
                if (
                    part.items
                    and part.kind not in _OWN
                    and key_of(part) not in run.sharing.changed_by_forward
                ):
                    found[label(part)][round_.rank.joined.global_rank or 0] = (
                        part,
                        digest_at(round_.digest.parts, place),
                    )
    return found


def _alike(steps: list[_Digests], is_ddp: bool) -> dict[str, list[set[int]]]:
    """For each part, the groups of two or more ranks that had the same digests at all those steps."""
    found = {}
    for name in dict.fromkeys(name for digests in steps for name in digests):
        held = [digests[name] for digests in steps if name in digests]
        ranks = {rank for each in held for rank in each}
        groups = defaultdict(set)
        for rank in ranks:
            whole = [each[rank] for each in held if len(each) == len(ranks)]
            is_synced = is_ddp and any(part.kind == "parameters" for part, _ in whole)
            groups[() if is_synced else tuple(digest for _, digest in whole) or rank].add(rank)
        if shared := [group for group in groups.values() if len(group) > 1]:
            found[name] = shared
    return found


def _ranks(numbers: list[int]) -> str:
    return f"rank{'s' * (len(numbers) > 1)} {listed(numbers)}"
