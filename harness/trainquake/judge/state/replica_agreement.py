"""What was equal on all replicas or ranks stays equal, and an aborted step changes none of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from trainquake.history.events import State
from trainquake.history.model import Commit, Round
from trainquake.history.timeline import Timeline
from trainquake.host.plugins import check
from trainquake.judge import wording
from trainquake.judge.anomaly import Anomaly
from trainquake.judge.finding import Finding, failure, finding
from trainquake.judge.state.suspects import StateFindings, examine, who
from trainquake.words import counted, few

_COMPARED = {
    "ddp": "parameters, optimizer state and learning rate",
    "diloco": "synced fragments and outer optimizer state",
    "local-sgd": "parameters",
}
#: What differs first is the cause of what differs with it, and the weights are an effect of all else.
_EFFECTS = ("learning rate", "optimizer", "parameters")


@check("replica-agreement", order=5, diagnosis_order=5)
def replica_agreement(run: Timeline) -> Finding:
    found, (compared, splits) = examine(run), _compare_synced(run)
    warnings, anomalies = [], list(found.anomalies)
    for name, suspect in found.suspects.items():
        if (effect := run.references.effects.get(name, "unknown")) == "outcome":
            anomalies.append(suspect.anomaly)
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
    # The parts say more than this one digest of all that is synced.
    anomalies += [split for split in splits[:1] if all(other.step > split.step for other in anomalies)]
    if anomalies:
        anomalies.sort(key=_causes_first)
        return failure(run, anomalies, _proofs(run, found)).warning_of(run, warnings)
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
    summary = f"equal {_COMPARED[run.sync]} at all {counted(compared, 'shared commit')}"
    return _passed(run, summary + (" that were sampled" if is_sampled else ""), found).warning_of(
        run, warnings
    )


def _causes_first(anomaly: Anomaly) -> tuple[int, bool, int]:
    effect = _EFFECTS.index(anomaly.part_kind) if anomaly.part_kind in _EFFECTS else -1
    return anomaly.step, not anomaly.cause and anomaly.kind == "disagreement", effect


def _of_ranks(run: Timeline, found: StateFindings) -> Finding:
    if found.peers.groups:
        return _passed(run, f"the ranks agree at all {counted(len(run.lineage.commits), 'step')}", found)
    if run.lineage.commits[0].t < run.first_fault:
        return finding("skipped", "no two ranks hold the same state")
    return finding("inconclusive", "no step before the first fault shows which ranks hold the same state")


def _passed(run: Timeline, summary: str, found: StateFindings) -> Finding:
    parts = {name: None for name in found.peers.groups if " (" in name}
    evidence = [f"compared: {', '.join(parts)}"] if parts else []
    if variables := [
        name for name in found.peers.groups if name not in parts and not run.records.ranks[0].start
    ]:
        evidence.append(f"variables compared: {few(variables, 30)}")
    evidence += [f"not compared, {why}: {few(names, 30)}" for why, names in found.peers.left_out.items()]
    return finding(
        "pass",
        summary + (f"; compared {wording.owners(parts)}" if parts else ""),
        [*evidence, *_proofs(run, found)],
    )


def _proofs(run: Timeline, found: StateFindings) -> Iterator[str]:
    said = {
        "none": "changed nothing",
        "data": "changed only the batches, which data-accounting judges",
        "noise": "changed only the noise",
        "outcome": "changed the job's outcome",
    }
    for name in found.suspects:
        if (effect := run.references.effects.get(name, "")) in said:
            yield f"making `{wording.owner_of(name)}` just as wrong in a run with no fault {said[effect]}"


def _compare_synced(run: Timeline) -> tuple[int, list[Anomaly]]:
    """At how many commits two replicas reported what they sync, and where that differed."""
    compared, splits = 0, list[Anomaly]()
    for commit in () if run.records.ranks[0].start else run.lineage.commits:
        first: dict[int, State] = {}
        count, is_alike = 0, True
        for round_ in commit.rounds:
            if (digest := round_.digest) is not None and (state := digest.state) is not None:
                count += 1
                if (other := first.setdefault(digest.rank, state)) is not state and other != state:
                    is_alike = False
        compared += count > len(first)
        if not is_alike and not splits:
            splits += _splits(
                commit,
                {each: each.digest.state for each in commit.rounds if each.digest and each.digest.state},
            )
    at_exit = {
        round_: event.state
        for rank in run.records.ranks
        for round_, event in rank.holdings
        if round_ and event.state and event.step == run.last_step and (rank.joined.ddp or not rank.start)
    }
    return compared, splits + list(_splits(run.surviving[-1], at_exit))


def _splits(commit: Commit, states: dict[Round, State]) -> Iterator[Anomaly]:
    holders: dict[int, dict[State, list[Round]]] = defaultdict(lambda: defaultdict(list))
    for round_, state in states.items():
        holders[0 if round_.rank.start else round_.rank.joined.rank][state].append(round_)
    for groups in (groups for groups in holders.values() if len(groups) > 1):
        usual, odd, *rest = sorted(
            groups, key=lambda state: (-len(groups[state]), groups[state][0].rank.replica)
        )
        kind, rates = "parameters" if odd.parameters != usual.parameters else "optimizer", ""
        if odd.learning_rates != usual.learning_rates:
            kind, rates = (
                "learning rate",
                f" ({wording.learning_rate_pair(odd.learning_rates, usual.learning_rates)})",
            )
        what = {"parameters": "the state of the parameters", "optimizer": "the optimizer state"}.get(
            kind, "the learning rate"
        )
        facts = {"what": what, "others": who(groups[usual]), "when": f"at step {commit.step}", "rates": rates}
        rounds = [round_ for state in (odd, *rest) for round_ in groups[state]]
        yield Anomaly("disagreement", commit.t, commit.step, who(rounds), part_kind=kind, facts=facts)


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
                yield f"{rank.label} gave no digest for step {round_.step}"
        has_an_exit = any(event.state for _, event in rank.holdings)
        if last and last.sampled_out and rank in last_committers and not has_an_exit:
            yield f"the last steps of {rank.label} have no digest; set job.digest_every = 1"
