"""What was equal on all replicas or ranks stays equal, and an aborted step changes none of it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from trainquake.history.events import State
from trainquake.history.model import Commit, Round
from trainquake.history.timeline import Timeline
from trainquake.host.plugins import check
from trainquake.judge import wording
from trainquake.judge.anomaly import Anomaly
from trainquake.judge.finding import Finding, failure, finding
from trainquake.judge.state.habits import habits_of
from trainquake.judge.state.optimizer_resets import optimizer_resets
from trainquake.judge.state.suspects import StateFindings, examine, who
from trainquake.words import counted, few, listed, replicas

_COMPARED = {
    "ddp": "parameters, optimizer state and learning rate",
    "diloco": "synced fragments and outer optimizer state",
    "local-sgd": "parameters",
}
#: What differs first is the cause of what differs with it, and the weights are an effect of all else.
_EFFECTS = ("learning rate", "optimizer", "parameters")
_MOST_SPLITS = 200


@check("replica-agreement", order=5, diagnosis_order=5)
def replica_agreement(run: Timeline) -> Finding:
    found = examine(run)
    compared, splits = _compare_synced(run, found.peers.averages_weights)
    warnings, anomalies = [], list(found.anomalies)
    for name, suspect in found.suspects.items():
        if (effect := run.references.effects.get(name, "unknown")) == "outcome":
            anomalies.append(suspect.anomaly)
        elif run.references.acts_later.get(name):
            anomalies.append(replace(suspect.anomaly, facts=suspect.anomaly.facts | {"acts_later": True}))
        elif effect == "unknown":
            how = (
                "changes at an abort"
                if suspect.anomaly.kind == "changed by an abort"
                else "differs between replicas"
            )
            warnings.append(
                Anomaly(
                    "effect unknown", part=name, facts={"what": suspect.anomaly.facts["what"], "how": how}
                )
            )
    anomalies += _never_synced(run, splits[0]) if splits else []
    # Where replicas differ first, that is the cause.
    first_difference = min((anomaly.step for anomaly in anomalies + splits), default=math.inf)
    anomalies += [reset for reset in optimizer_resets(run) if reset.step < first_difference]
    if anomalies or splits:
        return _failed(run, anomalies, splits, found).warning_of(run, warnings)
    if len({rank.label for rank in run.records.ranks}) < 2 and run.plan.job.replicas == 1:
        return finding(
            "skipped", f"the job has only one {'rank' if run.records.ranks[0].start else 'replica'}"
        )
    if missing := list(dict.fromkeys(_missing(run))):
        return finding("inconclusive", missing[0], missing)
    if run.records.ranks[0].start:
        return _of_ranks(run, found)
    if run.plan.job.replicas == 1:
        return finding("skipped", "the job has only one replica")
    if not compared:
        return finding("inconclusive", "no two replicas committed a step together")
    is_sampled = any(
        round_.digest and round_.digest.sampled_out for commit in run.surviving for round_ in commit.rounds
    )
    synced = _COMPARED["local-sgd" if found.peers.averages_weights else run.sync]
    summary = f"equal {synced} at all {counted(compared, 'shared commit')}"
    return _passed(run, summary + (" that were sampled" if is_sampled else ""), found).warning_of(
        run, warnings
    )


def _failed(run: Timeline, parts: list[Anomaly], splits: list[Anomaly], found: StateFindings) -> Finding:
    """The summary has the first part that differs, and then the first difference in all that is synced."""
    first_split = splits[0].step if splits else math.inf
    parts = sorted(parts, key=_causes_first)
    causes = [part for part in parts[:1] if part.step <= first_split]
    # Ranks have no sync mode, so their parts say it all.
    leading = causes + splits[:1] if not (causes and run.records.ranks[0].start) else causes
    failed = failure(run, [*leading, *parts, *splits], _proofs(run, found))
    failed.summary = wording.joined(wording.say(run, anomaly) for anomaly in leading)
    return failed


def _never_synced(run: Timeline, split: Anomaly) -> list[Anomaly]:
    ranks = [(rank.label, rank.ready.never_synced) for rank in run.records.ranks if rank.ready]
    # Such weights part at the first sync. A later split has another cause.
    return [
        Anomaly("never synced", split.t, split.step, label, facts={"tensors": counted(count, "tensor")})
        for label, count in ranks
        if count and split.step <= run.lineage.commits[0].step + 1
    ][:1]


def _causes_first(anomaly: Anomaly) -> tuple[int, bool, bool, int]:
    effect = _EFFECTS.index(anomaly.part_kind) if anomaly.part_kind in _EFFECTS else -1
    has_no_cause = not anomaly.cause and anomaly.kind == "disagreement"
    return anomaly.step, has_no_cause, not anomaly.facts.get("lasts", True), effect


def _of_ranks(run: Timeline, found: StateFindings) -> Finding:
    if found.peers.groups:
        return _passed(run, f"the ranks agree at all {counted(len(run.lineage.commits), 'step')}", found)
    if run.lineage.commits[0].t < run.first_fault:
        return finding("skipped", "no two ranks hold the same state")
    return finding("inconclusive", "no step before the first fault shows which ranks hold the same state")


def _passed(run: Timeline, summary: str, found: StateFindings) -> Finding:
    labels = habits_of(run).labels

    def named(names: Iterable[str]) -> str:
        return few([labels.get(name, f"`{name}`") for name in names], 30)

    parts = [name for name in found.peers.groups if name in labels]
    evidence = [f"compared: {named(parts)}"] if parts else []
    if variables := [name for name in found.peers.groups if name not in labels]:
        # Most are settings, which never move.
        variables.sort(key=lambda name: not habits_of(run).moves(name))
        evidence.append(f"variables compared: {named(variables)}")
    evidence += [f"not compared, {why}: {named(names)}" for why, names in found.peers.left_out.items()]
    passed = finding(
        "pass",
        summary + (f"; compared {wording.owners(parts)}" if parts else ""),
        [*evidence, *_proofs(run, found)],
    )
    if idle := [name for name in found.suspects if run.references.effects.get(name) == "none"]:
        passed.not_checked.append(wording.may_act_later(idle))
    return passed


def _proofs(run: Timeline, found: StateFindings) -> Iterator[str]:
    said = {
        "none": "changed nothing",
        "data": "changed only the batches, which data-accounting judges",
        "noise": "changed only the noise",
        "outcome": "changed the job's outcome",
    }
    acts_later = run.references.acts_later
    for name in found.suspects:
        if (effect := run.references.effects.get(name, "")) in said and not acts_later.get(name):
            yield f"making `{wording.owner_of(name)}` just as wrong in a run with no fault {said[effect]}"


def _compare_synced(run: Timeline, only_weights: bool) -> tuple[int, list[Anomaly]]:
    """At how many commits two replicas reported what they sync, and where that differed."""
    compared, split_commits = list[Commit](), list[Commit]()
    for commit in () if run.records.ranks[0].start else run.lineage.commits:
        first: dict[int, State] = {}
        count, is_alike = 0, True
        for round_ in commit.rounds:
            if (digest := round_.digest) is not None and (state := digest.state) is not None:
                count, state = count + 1, State(state.parameters, "") if only_weights else state
                if (other := first.setdefault(digest.rank, state)) is not state and other != state:
                    is_alike = False
        if count > len(first):
            compared.append(commit)
        if not is_alike:
            split_commits.append(commit)
    splits: list[Anomaly] = []
    for commit in split_commits[:_MOST_SPLITS]:
        lasts = not splits and _lasts(split_commits[-1], compared)
        splits += _splits(commit, _states(commit), lasts)
    at_exit = {
        round_: State(event.state.parameters, "") if only_weights else event.state
        for rank in run.records.ranks
        for round_, event in rank.holdings
        if round_ and event.state and event.step == run.last_step and (rank.joined.ddp or not rank.start)
    }
    return len(compared), splits or list(_splits(run.surviving[-1], at_exit, False))


def _states(commit: Commit) -> dict[Round, State]:
    return {round_: round_.digest.state for round_ in commit.rounds if round_.digest and round_.digest.state}


def _groups(states: dict[Round, State]) -> Iterator[list[list[Round]]]:
    """For each set of peers that disagree, those that hold each state, the most first."""
    holders: dict[int, dict[State, list[Round]]] = defaultdict(lambda: defaultdict(list))
    for round_, state in states.items():
        holders[0 if round_.rank.start else round_.rank.joined.rank][state].append(round_)
    for groups in (groups.values() for groups in holders.values() if len(groups) > 1):
        yield sorted(groups, key=lambda group: (-len(group), min(round_.rank.replica for round_ in group)))


def _lasts(last_split: Commit, compared: list[Commit]) -> bool:
    """The job may be stopped before an odd replica's last digest. That the others then agree says nothing."""
    odd = {round_.rank for _, *others in _groups(_states(last_split)) for group in others for round_ in group}
    return all(
        any(round_.digest is None and round_.rank in odd for round_ in later.rounds)
        for later in compared[compared.index(last_split) + 1 :]
    )


def _splits(commit: Commit, states: dict[Round, State], lasts: bool) -> Iterator[Anomaly]:
    for usual, *others in _groups(states):
        odd, rank = [round_ for group in others for round_ in group], usual[0].rank
        own, right = states[odd[0]], states[usual[0]]
        facts = {
            "verb": "differ" if odd[1:] else "differs",
            "others": who(usual) if rank.start else listed(sorted(round_.rank.replica for round_ in usual)),
            "when": f"from step {commit.step} on" if lasts else f"at step {commit.step}",
            "rank": f", on rank {rank.joined.rank}" if rank.joined.ranks > 1 and not rank.start else "",
            "what": wording.differences(own, right),
        }
        kind = "parameters" if own.parameters != right.parameters else "optimizer"
        kind = "learning rate" if own.learning_rates != right.learning_rates else kind
        named = who(odd) if rank.start else replicas(round_.rank.replica for round_ in odd)
        yield Anomaly("replicas differ", commit.t, commit.step, named, part_kind=kind, facts=facts)


def _missing(run: Timeline) -> Iterator[str]:
    """A rank may end before its last update, or before its device has the digest of the one before."""
    cut_off = 1 if run.plan.profile.device == "cpu" else 2
    last_committers = {round_.rank for round_ in run.surviving[-1].rounds}
    for rank in run.records.ranks:
        last = None
        for round_ in rank.rounds:
            if (digest := round_.digest) is not None:
                last = digest
                if digest.state is None and not digest.sampled_out:
                    yield f"{rank.label} trains no weights that the probe can read"
            elif round_.commit and round_.committed and round_ not in rank.rounds[-cut_off:]:
                yield (
                    f"{rank.label if rank.start else f'replica {rank.replica}'} gave no digest for step"
                    f" {round_.step}"
                )
        has_an_exit = any(event.state for _, event in rank.holdings)
        if last and last.sampled_out and rank in last_committers and not has_an_exit:
            yield f"the last steps of {rank.label} have no digest; set job.digest_every = 1"
