"""Rank by rank, replicas that commit a step together hold the same state."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from trainquake import words
from trainquake.history.events import State
from trainquake.history.model import Commit, Round
from trainquake.history.timeline import Timeline
from trainquake.host.plugins import check
from trainquake.judge.finding import Finding, finding, first_of
from trainquake.judge.state.rank_agreement import rank_agreement
from trainquake.judge.state.shared_parts import compare_parts
from trainquake.judge.states import differences, owners
from trainquake.words import counted, listed

_STRAY_UPDATE = "update after an aborted step"
_COMPARED = {
    "ddp": "parameters, optimizer state and learning rate",
    "diloco": "synced fragments and outer optimizer state",
    "local-sgd": "parameters",
}


@dataclass
class _Split:
    commit: Commit
    rank: int
    #: The replicas that hold each state, the largest group first.
    groups: list[tuple[State, list[int]]]


@check("replica-agreement", order=5, diagnosis_order=5)
def replica_agreement(run: Timeline) -> Finding:
    if run.plan.job.terms.is_one_group:
        return rank_agreement(run)
    splits, compared, missing = [], [], []
    for commit in run.lineage.commits:
        if _all_alike(commit):
            compared.append(commit)
            continue
        states: dict[int, dict[State, list[int]]] = defaultdict(lambda: defaultdict(list))
        for round_ in commit.rounds:
            rank = round_.rank
            if round_.digest is not None and round_.digest.state is not None:
                states[rank.joined.rank][round_.digest.state].append(rank.replica)
            elif round_.digest is not None and round_.digest.sampled_out:
                continue
            elif round_.digest is not None:
                missing.append(f"replica {rank.replica} has no torch.optim.Optimizer to read its state from")
            elif round_.committed and not _cut_off(run, round_):
                missing.append(f"replica {rank.replica} gave no digest for step {commit.step}")
        if any(sum(map(len, groups.values())) > 1 for groups in states.values()):
            compared.append(commit)
        for number, groups in sorted(states.items()):
            if len(groups) > 1:
                ordered = sorted(groups.items(), key=lambda group: (-len(group[1]), min(group[1])))
                splits.append(_Split(commit, number, ordered))
    strays = sorted((t, step, rank.replica) for rank in run.records.ranks for t, step in rank.stray_updates)
    strayed = [
        f"replica {who} stepped its optimizer after step {step} was aborted" for _, step, who in strays
    ]
    parts = compare_parts(run)
    if splits:
        lasting = _lasts(splits[-1], compared)
        evidence = strayed[:5] + [_describe(run, split, f"at step {split.commit.step}") for split in splits]
        step = splits[0].commit.step
        when = f"from step {step} on" if lasting else f"at step {step}"
        causes = [parts.first.text] if parts.first and parts.first.step <= step else []
        summary = "; ".join([*strayed[:1], *causes, _describe(run, splits[0], when)])
        first = parts.first.step if parts.first and causes else step
        evidence[:0] = [each.text for each in parts.splits]
        rates_differ = len({state.learning_rates for state, _ in splits[0].groups}) > 1
        cause = "learning rate" if rates_differ else _STRAY_UPDATE * bool(strayed)
        return finding("fail", summary, evidence, cause=cause, first_bad_step=first)
    if parts.first:
        evidence = [each.text for each in parts.splits]
        return finding("fail", parts.first.text, evidence, first_bad_step=parts.first.step)
    if strayed:
        return finding("fail", first_of(strayed), strayed, cause=_STRAY_UPDATE, first_bad_step=strays[0][1])
    if run.plan.job.replicas == 1:
        return finding("skipped", "the job has only one replica")
    if missing:
        return finding("inconclusive", missing[0], dict.fromkeys(missing))
    if not compared:
        return finding("inconclusive", "no two replicas committed a step together")
    sampled = any(
        each.digest and each.digest.sampled_out for commit in run.surviving for each in commit.rounds
    )
    summary = f"equal {_COMPARED[run.sync]} at all {counted(len(compared), 'shared commit')}"
    summary += " that were sampled" * sampled
    if parts.compared:
        summary += f"; compared {owners(parts.compared)}"
    evidence = [f"compared: {', '.join(parts.compared)}"] * bool(parts.compared)
    evidence += [f"not compared, {why}: {', '.join(labels)}" for why, labels in parts.left_out.items()]
    if run.records.layouts:
        evidence.append("not seen: state in the trainer's own objects, such as counters and data positions")
    return finding("pass", summary, evidence)


def _cut_off(run: Timeline, round_: Round) -> bool:
    """A rank may end before its last update, or before its device has the digest of the one before."""
    return round_ in round_.rank.rounds[-1 if run.plan.profile.device == "cpu" else -2 :]


def _all_alike(commit: Commit) -> bool:
    """The usual case, quickly: several replicas, each with a digest, and no two that differ."""
    first: dict[int, State] = {}
    for round_ in commit.rounds:
        digest = round_.digest
        if digest is None or (state := digest.state) is None:
            return False
        if (other := first.setdefault(digest.rank, state)) is not state and other != state:
            return False
    return len(commit.rounds) > len(first)


def _lasts(split: _Split, compared: list[Commit]) -> bool:
    """The job may be stopped before an odd replica's last digest. That the others agree then says nothing."""
    odd = {(replica, split.rank) for _, replicas in split.groups[1:] for replica in replicas}
    return all(
        any(
            each.digest is None and (each.rank.replica, each.rank.joined.rank) in odd for each in later.rounds
        )
        for later in compared[compared.index(split.commit) + 1 :]
    )


def _describe(run: Timeline, split: _Split, when: str) -> str:
    (usual, majority), *others = split.groups
    odd = [replica for _, replicas in others for replica in replicas]
    verb = "differs" if len(odd) == 1 else "differ"
    rank = f" on rank {split.rank}" if split.commit.rounds[0].rank.joined.ranks > 1 else ""
    return (
        f"{words.replicas(odd)} {verb} from {listed(sorted(majority))} {when}{rank},"
        f" in {differences(others[0][0], usual)}{run.since_fault(split.commit.t)}"
    )
