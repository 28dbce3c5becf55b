"""What was trained on, what twice, and what never."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from trainquake.history.model import Round
from trainquake.history.outcomes import BATCHES, SAMPLES, outcome_of, views_of
from trainquake.history.references import Outcome
from trainquake.history.timeline import Timeline
from trainquake.host.plugins import check
from trainquake.host.protocol import INDICES
from trainquake.judge.anomaly import Anomaly
from trainquake.judge.data.coverage import are_samples_recognised, coverage
from trainquake.judge.data.lenses import Lens
from trainquake.judge.data.repeats import (
    Tally,
    repeated_data,
    tallies_of,
    trained_on,
    wants_a_twin,
)
from trainquake.judge.finding import Finding, failure, finding

_KINDS = {"trained": "trained on", "repeated": "repeated", "dropped": "dropped"}
_STEPS_THAT_SHOW_A_SHARD = 3
_ADVICE = "call trainquake.record(samples=...)"


@check("data-accounting", order=8)
def data_accounting(run: Timeline) -> Finding:
    if not any(views_of(round_) for commit in run.surviving for round_ in commit.rounds):
        return finding("skipped", f"no model was seen to be called with a batch; {_ADVICE}")
    twin = run.references.twin if run.plan.expect.max_repeated is None else None
    if (twin is None or twin.problem) and wants_a_twin(run):
        why = twin.problem if twin else run.references.problem or "it was not made"
        what = "the number of ranks changed" if run.records.changes_ranks else "samples came again"
        return finding(
            "inconclusive", f"{what}, and no fault-free run shows whether an epoch had ended: {why}"
        )
    if twin and run.records.changes_ranks:
        return _on_other_ranks(run, twin)
    tallies = tallies_of(run, twin)
    anomalies = repeated_data(run) or list(_same_batches_from_the_start(run))
    if not tallies and not anomalies:
        return finding(
            "skipped",
            f"cannot tell one batch from another: the same ones come again with no fault; {_ADVICE}",
        )
    main = tallies[0] if tallies else Tally(Lens(SAMPLES, "samples"))
    if twin is None and run.plan.expect.max_repeated is None:
        anomalies += _shared_shards(run, main)
        # With no twin, what came again before any fault is a new epoch.
        main.repeats = [
            repeat for repeat in main.repeats if anomalies or repeat[0].started.t > run.first_fault
        ]
    by_replica, by_fault = _accounts(run, main)
    totals = {kind: sum(counts[kind] for counts in by_replica.values()) for kind in _KINDS}
    evidence = [
        f"{run.plan.name_of(replica)}: {_told(counts)}" for replica, counts in sorted(by_replica.items())
    ]
    evidence += [f"{fault}: {_told(counts)}" for fault, counts in by_fault.items()]
    figures: dict[str, Any] = {
        **totals,
        "unit": main.lens.unit,
        "by_replica": {str(replica): dict(counts) for replica, counts in by_replica.items()},
        "by_fault": {fault: dict(counts) for fault, counts in by_fault.items()},
    }
    if (budget := run.plan.expect.max_dropped) is not None and totals["dropped"] > budget * max(
        1, totals["trained"]
    ):
        facts = {
            "count": totals["dropped"],
            "total": totals["trained"],
            "unit": main.lens.unit,
            "budget": budget,
        }
        anomalies.append(Anomaly("dropped data", run.end, facts=facts))
    if anomalies:
        return failure(run, anomalies, evidence, **figures)
    passed = finding("pass", f"{main.lens.unit}: {_told(totals)}", evidence, **figures)
    passed.compared["data"] = "by relations"
    return passed


def _on_other_ranks(run: Timeline, twin: Outcome) -> Finding:
    unknown = f"cannot tell which samples another number of ranks has trained on; {_ADVICE}"
    if run.last_step > outcome_of(run).regular_until and not are_samples_recognised(run, twin):
        return finding("inconclusive", unknown)
    if not (covered := coverage(run, twin)):
        # They are drawn at random, so none can be skipped.
        return finding("skipped", unknown)
    figures: dict[str, Any] = {"trained": covered[0].trained, "unit": covered[0].lens.unit}
    if anomalies := repeated_data(run):
        return failure(run, anomalies, **figures)
    summary = "{unit}: {trained:,} trained on, and none skipped or repeated beyond the ranks' padding"
    passed = finding("pass", summary.format(**figures), **figures)
    passed.compared["data"] = "by relations"
    return passed


def _shared_shards(run: Timeline, found: Tally) -> Iterator[Anomaly]:
    """No epoch explains two replicas that record the same ids in one step."""
    for step, rounds in trained_on(run) if found.lens.view == SAMPLES and found.repeats else ():
        owners: dict[tuple[int, ...], int] = {}
        for round_, views in rounds:
            ids, replica = views[-1].get(SAMPLES), round_.rank.replica
            if ids and not round_.healed and owners.setdefault(ids, replica) != replica and run.sync == "ddp":
                facts = {
                    "count": found.repeated,
                    "total": found.trained,
                    "unit": "samples",
                    "reason": f"it has the same shard as replica {owners[ids]}",
                }
                yield Anomaly("repeated data", round_.started.t, step, f"replica {replica}", facts=facts)
                return


def _same_batches_from_the_start(run: Timeline) -> Iterator[Anomaly]:
    """Tensor-parallel ranks share a batch. Replicas may not, nor the ranks that FSDP averages over."""
    first = run.surviving[:_STEPS_THAT_SHOW_A_SHARD]
    if run.plan.expect.max_repeated is not None or not run.plan.job.terms.membership_timeouts:
        return
    streams: dict[tuple[int, int], list[object]] = defaultdict(list)
    for round_ in (round_ for commit in first for round_ in commit.rounds):
        if BATCHES in (views := views_of(round_)):
            # Indices may be into each replica's own shard.
            contents = tuple(sorted(item for item in views.items() if item[0] != INDICES))
            streams[round_.rank.joined.rank, round_.rank.replica].append(contents)
    owners: dict[object, int] = {}
    for (rank, replica), stream in sorted(streams.items()):
        owner = owners.setdefault((rank, *stream), replica)
        if owner != replica and len(set(stream)) == _STEPS_THAT_SHOW_A_SHARD:
            facts = {"other": owner, "steps": len(stream)}
            yield Anomaly("same shard", first[0].t, first[0].step, f"replica {replica}", facts=facts)
            return
    shards = (
        max((each.gradients.shards for each in first[0].rounds if each.gradients), default=1) if first else 1
    )
    for replica in sorted({replica for _, replica in streams}):
        own = [tuple(stream) for (_, of), stream in streams.items() if of == replica]
        if len(set(own)) < shards <= len(own) and all(
            len(set(each)) == _STEPS_THAT_SHOW_A_SHARD for each in own
        ):
            facts = {"shards": shards, "steps": _STEPS_THAT_SHOW_A_SHARD}
            yield Anomaly(
                "same shard in a replica", first[0].t, first[0].step, f"replica {replica}", facts=facts
            )
            return


def _accounts(run: Timeline, found: Tally) -> tuple[dict[int, Counter[str]], dict[str, Counter[str]]]:
    by_replica: dict[int, Counter[str]] = defaultdict(Counter)
    by_fault: dict[str, Counter[str]] = defaultdict(Counter)

    def enter(kind: str, round_: Round, count: int) -> None:
        by_replica[round_.rank.replica][kind] += count
        if count:
            injection = run.injection_before((round_.ended or round_.started).t + run.usual_interval)
            fault = f"{injection.label} at step {injection.fired.step}" if injection else "no fault"
            by_fault[fault][kind] += count

    trained: set[object] = set()
    for _, rounds in trained_on(run):
        for round_, own in rounds:
            ids = [each for views in own for each in found.lens.ids(views, round_.rank.label)]
            by_replica[round_.rank.replica].update(trained=len(ids), repeated=0)
            trained.update(ids)
    for round_, count, _ in found.repeats:
        enter("repeated", round_, count)
    for round_ in (round_ for rank in run.records.ranks for round_ in rank.rounds):
        is_used = round_.commit and round_.commit.survived and round_.own_gradient
        # What was still under way at the end is not dropped.
        if not is_used and (round_.ended or round_.started).t < run.surviving[-1].t:
            dropped = set(found.lens.ids(views_of(round_), round_.rank.label)) - trained
            enter("dropped", round_, len(dropped))
            trained |= dropped
    return by_replica, by_fault


def _told(counts: dict[str, int]) -> str:
    return ", ".join(f"{counts[kind]:,} {said}" for kind, said in _KINDS.items() if kind in counts)
