"""What was trained on, what twice, and what never: by recorded sample ids, or else by whole batches."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from trainquake.history.model import Commit, Rank, Round
from trainquake.history.timeline import Timeline
from trainquake.host.plugins import check
from trainquake.judge.data.epochs import ROUNDS_BEFORE_AN_EPOCH, after_a_restart
from trainquake.judge.finding import Finding, finding
from trainquake.words import counted

#: A healer takes its donor's position in the data, which may be this many of its own rounds back.
ROUNDS_A_HEAL_MAY_REPEAT = 2
_KINDS = ("trained", "repeated", "dropped")


@dataclass
class _Tally:
    run: Timeline
    #: What a round used, and what those are called.
    used: Callable[[Round], tuple[int, ...]]
    unit: str
    #: How many epochs have had each.
    trained: dict[int, int] = field(default_factory=dict)
    by_replica: dict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    by_fault: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    first_repeat: Round | None = None
    #: The first round of a rank that, just after its start or a heal, repeated more than a heal explains.
    went_back: Round | None = None
    #: Whether a rank that had neither restarted nor healed repeated an earlier step's.
    repeats_by_itself: bool = False
    #: A step at which the data began again, and may or may not have been at its end.
    doubtful: int | None = None
    epochs: int = 1

    def enter(self, kind: str, round_: Round, count: int) -> None:
        self.by_replica[round_.rank.replica][kind] += count
        if count and kind != "trained":
            injection = self.run.injection_before(
                (round_.ended or round_.started).t + self.run.usual_interval
            )
            self.by_fault[f"{injection.label} at step {injection.fired.step}" if injection else "no fault"][
                kind
            ] += count


@check("data-accounting", order=8)
def data_accounting(run: Timeline) -> Finding:
    rounds = [each for rank in run.records.ranks for each in rank.rounds]
    tally = (
        _Tally(run, _samples, "samples") if any(map(_samples, rounds)) else _Tally(run, _batches, "batches")
    )
    if not (with_data := list(filter(tally.used, rounds))):
        return finding(
            "skipped", "no model was seen to be called with a batch; call trainquake.record(samples=...)"
        )
    _enter_trained(tally)
    if tally.unit == "batches" and (why := _cannot_tell(tally, with_data)):
        return finding(
            "skipped", f"cannot tell one batch from another: {why}; call trainquake.record(samples=...)"
        )
    # What was still under way at the end is not dropped.
    dropped: set[int] = set()
    for round_ in with_data:
        used = round_.commit and round_.commit.survived and round_.own_gradient
        if not used and (round_.ended or round_.started).t < run.surviving[-1].t:
            unused = {each for each in tally.used(round_) if each not in tally.trained} - dropped
            tally.enter("dropped", round_, len(unused))
            dropped |= unused
    totals: dict[str, int] = {kind: sum(each[kind] for each in tally.by_replica.values()) for kind in _KINDS}
    evidence = [
        f"{run.plan.name_of(replica)}: {_told(counts)}"
        for replica, counts in sorted(tally.by_replica.items())
    ]
    evidence += [f"{fault}: {_told(counts)}" for fault, counts in tally.by_fault.items()]
    figures: dict[str, Any] = {
        **totals,
        "unit": tally.unit,
        "by_replica": {str(replica): dict(counts) for replica, counts in tally.by_replica.items()},
        "by_fault": {fault: dict(counts) for fault, counts in tally.by_fault.items()},
    }
    for problem in _over_budget(tally, totals, max(len(tally.used(each)) for each in with_data)):
        cause = "data position" * run.plan.job.terms.is_one_group
        return finding("fail", problem, evidence, cause=cause, **figures)
    if tally.doubtful is not None:
        summary = (
            f"the data began again at step {tally.doubtful}, with a restart, and the run is too short to show"
            " whether an epoch had ended there; run for twice as many steps"
        )
        return finding("inconclusive", summary, evidence, **figures)
    epochs = f", over {tally.epochs} epochs" * (tally.epochs > 1)
    blind = "; samples that come again in other batches are not seen" * (tally.unit == "batches")
    return finding("pass", f"{tally.unit}: {_told(totals)}{epochs}{blind}", evidence, **figures)


def _samples(round_: Round) -> tuple[int, ...]:
    return round_.contribution.samples if round_.contribution else ()


def _batches(round_: Round) -> tuple[int, ...]:
    return round_.ended.batches if round_.ended else ()


def _cannot_tell(tally: _Tally, with_data: list[Round]) -> str:
    if 2 * sum(bool(each.ended and each.ended.drawn) for each in with_data) > len(with_data):
        return "they are drawn at random"
    first = tally.first_repeat
    if tally.repeats_by_itself or (first and (first.started.t < tally.run.first_fault or first.step <= 2)):
        return "the same ones come again with no fault"
    return ""


def _told(counts: dict[str, int]) -> str:
    return ", ".join(
        f"{counts[kind]:,} {'trained on' if kind == 'trained' else kind}" for kind in _KINDS if kind in counts
    )


def _enter_trained(tally: _Tally) -> None:
    run, just_restarted, trained = tally.run, _just_restarted(tally.run), tally.trained
    kept = _kept_from_aborted_steps(tally)
    #: For each rank, the rounds up to its last in which it has been repeating.
    repeating: dict[Rank, list[Round]] = {}
    began, lengths = 0, list[int]()

    def parts_of(commit: Commit) -> list[tuple[Round, tuple[int, ...]]]:
        own = (each for each in commit.rounds if each.own_gradient)
        return [(each, kept.get(each, ()) + tally.used(each) if kept else tally.used(each)) for each in own]

    def all_of(commit: Commit) -> list[int]:
        return [sample for _, ids in parts_of(commit) for sample in ids]

    for index, commit in enumerate(run.surviving):
        parts = parts_of(commit)
        if run.plan.expect.max_repeated is None and index - began >= ROUNDS_BEFORE_AN_EPOCH:
            starters = [
                each
                for each, ids in parts
                if each.rank not in repeating and any(trained.get(sample) == tally.epochs for sample in ids)
            ]
            verdict = "epoch" if any(each not in just_restarted for each in starters) else "repeat"
            if starters and all(each in just_restarted for each, _ in parts):
                lost = (
                    each for each in run.lineage.commits if each.step == commit.step and not each.survived
                )
                first_try = [sample for each in list(lost)[:1] for sample in all_of(each)]
                steps = [all_of(each) for each in run.surviving[began : 2 * index - began + 2]]
                verdict = after_a_restart(steps, index - began, lengths, first_try)
            if verdict != "repeat":
                tally.doubtful = tally.doubtful or (commit.step if verdict == "unknown" else None)
                lengths.append(index - began)
                tally.epochs, began = tally.epochs + 1, index
        #: The replica that had each in this step.
        this_step: dict[int, int] = {}
        for round_, samples in parts:
            ids, replica = set(samples), round_.rank.replica
            if tally.unit == "batches":
                # Ranks that split a model between them are given the same batch.
                ids = {each for each in ids if this_step.get(each) != replica}
            repeats = {each for each in ids if each in this_step or trained.get(each) == tally.epochs}
            tally.enter("trained", round_, len(samples if tally.unit == "samples" else ids))
            tally.enter("repeated", round_, len(repeats))
            if repeats:
                (streak := repeating.setdefault(round_.rank, [])).append(round_)
                tally.first_repeat = tally.first_repeat or round_
                if not _restarted_or_healed(run, round_):
                    tally.repeats_by_itself |= not repeats <= this_step.keys()
                elif len(streak) > ROUNDS_A_HEAL_MAY_REPEAT and streak[0] in just_restarted:
                    tally.went_back = tally.went_back or streak[0]
            else:
                repeating.pop(round_.rank, None)
            for each in ids - repeats:
                trained[each] = trained.get(each, 0) + 1
            this_step |= dict.fromkeys(ids, replica)


def _restarted_or_healed(run: Timeline, round_: Round) -> bool:
    rank = round_.rank
    has_healed = any(each.healed and each.started.t < round_.started.t for each in rank.behind)
    return has_healed or rank.joined.t > run.lineage.commits[0].t


def _just_restarted(run: Timeline) -> set[Round]:
    """The rounds that closely followed their rank's start, or a heal."""
    found = set()
    for rank in run.records.ranks:
        quiet = 0
        for round_ in rank.rounds:
            quiet = 0 if round_.healed and round_.step > 1 else quiet + 1
            if quiet <= ROUNDS_BEFORE_AN_EPOCH:
                found.add(round_)
    return found


def _kept_from_aborted_steps(tally: _Tally) -> dict[Round, tuple[int, ...]]:
    """LocalSGD keeps what it learnt before an aborted sync, so the next round trains on that too."""
    found = {}
    for rank in tally.run.records.ranks if tally.run.sync == "local-sgd" else ():
        kept: tuple[int, ...] = ()
        for round_ in rank.rounds:
            found[round_] = kept
            kept = () if round_.committed or round_.healed else kept + tally.used(round_)
    return found


def _over_budget(tally: _Tally, totals: dict[str, int], largest_round: int) -> Iterator[str]:
    run, trained = tally.run, max(1, totals["trained"])
    expect, first = run.plan.expect, tally.first_repeat
    if expect.max_repeated is not None:
        too_many = totals["repeated"] > expect.max_repeated * trained
        why = f"max_repeated is {expect.max_repeated:.1%}"
    else:
        allowed = ROUNDS_A_HEAL_MAY_REPEAT * largest_round * len(run.lineage.heals)
        # Batches may also be picked at random from a few, which only their order can rule out.
        too_many = totals["repeated"] > allowed and tally.unit == "samples"
        why = f"at most {allowed:,} are expected after {counted(len(run.lineage.heals), 'heal')}"
        if tally.went_back and not too_many and (tally.unit == "batches" or run.sync == "ddp"):
            too_many, first = True, tally.went_back
            why = "it returned to earlier data after a restart or a heal: is its position saved and loaded?"
    if first is not None and too_many:
        who = first.rank.label if first.rank.start else f"replica {first.rank.replica}"
        start = f"from step {first.step} on {who}{run.since_fault(first.started.t)}"
        yield f"{totals['repeated']:,} of {trained:,} {tally.unit} were repeats, {start}; {why}"
    if expect.max_dropped is not None and totals["dropped"] > expect.max_dropped * trained:
        yield (
            f"{totals['dropped']:,} {tally.unit} were dropped and {trained:,} trained on;"
            f" max_dropped is {expect.max_dropped:.1%}"
        )
