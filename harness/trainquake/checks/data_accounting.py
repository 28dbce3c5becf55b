"""What was trained on, what twice, and what never: by recorded sample ids, or else by whole batches."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from trainquake.checks.epochs import ROUNDS_BEFORE_AN_EPOCH, after_a_restart
from trainquake.checks.finding import Finding, finding
from trainquake.history.lineage import Commit
from trainquake.history.subjects import Rank, Round
from trainquake.history.timeline import Timeline
from trainquake.words import counted

#: A healer takes its donor's position in the data, which may be this many of its own rounds back.
ROUNDS_A_HEAL_MAY_REPEAT = 2
_KINDS = ("trained", "repeated", "dropped")


@dataclass
class _Books:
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

    def enter(self, kind: str, attempt: Round, count: int) -> None:
        self.by_replica[attempt.rank.replica][kind] += count
        if count and kind != "trained":
            hit = self.run.hit_before((attempt.vote or attempt.quorum).t + self.run.usual_interval)
            self.by_fault[f"{hit.label} at step {hit.fired.step}" if hit else "no fault"][kind] += count


def check(run: Timeline) -> Finding:
    rounds = [each for rank in run.records.ranks for each in rank.rounds]
    books = (
        _Books(run, _samples, "samples") if any(map(_samples, rounds)) else _Books(run, _batches, "batches")
    )
    if not (attempts := list(filter(books.used, rounds))):
        return finding(
            "skipped", "no model was seen to be called with a batch; call trainquake.record(samples=...)"
        )
    _enter_trained(books)
    if books.unit == "batches" and (why := _cannot_tell(books, attempts)):
        return finding(
            "skipped", f"cannot tell one batch from another: {why}; call trainquake.record(samples=...)"
        )
    # What was still under way at the end is not dropped.
    dropped: set[int] = set()
    for attempt in attempts:
        used = attempt.commit and attempt.commit.survived and attempt.own_gradient
        if not used and (attempt.vote or attempt.quorum).t < run.surviving[-1].t:
            unused = {each for each in books.used(attempt) if each not in books.trained} - dropped
            books.enter("dropped", attempt, len(unused))
            dropped |= unused
    totals: dict[str, int] = {kind: sum(each[kind] for each in books.by_replica.values()) for kind in _KINDS}
    evidence = [f"replica {replica}: {_told(counts)}" for replica, counts in sorted(books.by_replica.items())]
    evidence += [f"{fault}: {_told(counts)}" for fault, counts in books.by_fault.items()]
    figures = {
        **totals,
        "unit": books.unit,
        "by_replica": {str(replica): dict(counts) for replica, counts in books.by_replica.items()},
        "by_fault": {fault: dict(counts) for fault, counts in books.by_fault.items()},
    }
    for problem in _over_budget(books, totals, max(len(books.used(each)) for each in attempts)):
        return finding("fail", problem, evidence, **figures)
    if books.doubtful is not None:
        summary = (
            f"the data began again at step {books.doubtful}, with a restart, and the run is too short to show"
            " whether an epoch had ended there; run for twice as many steps"
        )
        return finding("inconclusive", summary, evidence, **figures)
    epochs = f", over {books.epochs} epochs" * (books.epochs > 1)
    blind = "; samples that come again in other batches are not seen" * (books.unit == "batches")
    return finding("pass", f"{books.unit}: {_told(totals)}{epochs}{blind}", evidence, **figures)


def _samples(attempt: Round) -> tuple[int, ...]:
    return attempt.contribution.samples if attempt.contribution else ()


def _batches(attempt: Round) -> tuple[int, ...]:
    return attempt.vote.batches if attempt.vote else ()


def _cannot_tell(books: _Books, attempts: list[Round]) -> str:
    if 2 * sum(bool(each.vote and each.vote.drawn) for each in attempts) > len(attempts):
        return "they are drawn at random"
    first = books.first_repeat
    if books.repeats_by_itself or (first and (first.quorum.t < books.run.first_fault or first.step <= 2)):
        return "the same ones come again with no fault"
    return ""


def _told(counts: dict[str, int]) -> str:
    return ", ".join(
        f"{counts[kind]:,} {'trained on' if kind == 'trained' else kind}" for kind in _KINDS if kind in counts
    )


def _enter_trained(books: _Books) -> None:
    run, unsteady, trained = books.run, _unsteady(books.run), books.trained
    kept = _kept_from_refusals(books)
    #: For each rank, the rounds up to its last in which it has been repeating.
    repeating: dict[Rank, list[Round]] = {}
    began, lengths = 0, list[int]()

    def parts_of(commit: Commit) -> list[tuple[Round, tuple[int, ...]]]:
        own = (each for each in commit.rounds if each.own_gradient)
        return [(each, kept.get(each, ()) + books.used(each) if kept else books.used(each)) for each in own]

    def all_of(commit: Commit) -> list[int]:
        return [sample for _, ids in parts_of(commit) for sample in ids]

    for index, commit in enumerate(run.surviving):
        parts = parts_of(commit)
        if run.plan.expect.max_repeated is None and index - began >= ROUNDS_BEFORE_AN_EPOCH:
            starters = [
                each
                for each, ids in parts
                if each.rank not in repeating and any(trained.get(sample) == books.epochs for sample in ids)
            ]
            verdict = "epoch" if any(each not in unsteady for each in starters) else "repeat"
            if starters and all(each in unsteady for each, _ in parts):
                lost = (
                    each for each in run.lineage.commits if each.step == commit.step and not each.survived
                )
                first_try = [sample for each in list(lost)[:1] for sample in all_of(each)]
                steps = [all_of(each) for each in run.surviving[began : 2 * index - began + 2]]
                verdict = after_a_restart(steps, index - began, lengths, first_try)
            if verdict != "repeat":
                books.doubtful = books.doubtful or (commit.step if verdict == "unknown" else None)
                lengths.append(index - began)
                books.epochs, began = books.epochs + 1, index
        #: The replica that had each in this step.
        this_step: dict[int, int] = {}
        for attempt, samples in parts:
            ids, replica = set(samples), attempt.rank.replica
            if books.unit == "batches":
                # Ranks that split a model between them are given the same batch.
                ids = {each for each in ids if this_step.get(each) != replica}
            repeats = {each for each in ids if each in this_step or trained.get(each) == books.epochs}
            books.enter("trained", attempt, len(samples if books.unit == "samples" else ids))
            books.enter("repeated", attempt, len(repeats))
            if repeats:
                (streak := repeating.setdefault(attempt.rank, [])).append(attempt)
                books.first_repeat = books.first_repeat or attempt
                if not _was_set_back(run, attempt):
                    books.repeats_by_itself |= not repeats <= this_step.keys()
                elif len(streak) > ROUNDS_A_HEAL_MAY_REPEAT and streak[0] in unsteady:
                    books.went_back = books.went_back or streak[0]
            else:
                repeating.pop(attempt.rank, None)
            for each in ids - repeats:
                trained[each] = trained.get(each, 0) + 1
            this_step |= dict.fromkeys(ids, replica)


def _was_set_back(run: Timeline, attempt: Round) -> bool:
    rank = attempt.rank
    has_healed = any(each.healed and each.quorum.t < attempt.quorum.t for each in rank.behind)
    return has_healed or rank.joined.t > run.lineage.commits[0].t


def _unsteady(run: Timeline) -> set[Round]:
    """The rounds that closely followed their rank's start, or a heal."""
    found = set()
    for rank in run.records.ranks:
        quiet = 0
        for attempt in rank.rounds:
            quiet = 0 if attempt.healed and attempt.step > 1 else quiet + 1
            if quiet <= ROUNDS_BEFORE_AN_EPOCH:
                found.add(attempt)
    return found


def _kept_from_refusals(books: _Books) -> dict[Round, tuple[int, ...]]:
    """LocalSGD keeps what it learnt before a refused sync, so the next round trains on that too."""
    found = {}
    for rank in books.run.records.ranks if books.run.sync == "local-sgd" else ():
        kept: tuple[int, ...] = ()
        for attempt in rank.rounds:
            found[attempt] = kept
            kept = () if attempt.committed or attempt.healed else kept + books.used(attempt)
    return found


def _over_budget(books: _Books, totals: dict[str, int], largest_round: int) -> Iterator[str]:
    run, trained = books.run, max(1, totals["trained"])
    expect, first = run.plan.expect, books.first_repeat
    if expect.max_repeated is not None:
        too_many = totals["repeated"] > expect.max_repeated * trained
        why = f"max_repeated is {expect.max_repeated:.1%}"
    else:
        allowed = ROUNDS_A_HEAL_MAY_REPEAT * largest_round * len(run.lineage.heals)
        # Batches may also be picked at random from a few, which only their order can rule out.
        too_many = totals["repeated"] > allowed and books.unit == "samples"
        why = f"{counted(len(run.lineage.heals), 'heal')} can explain {allowed:,}"
        if books.went_back and not too_many and (books.unit == "batches" or run.sync == "ddp"):
            too_many, first = True, books.went_back
            why = "it returned to earlier data after a restart or a heal: is its position saved and loaded?"
    if first is not None and too_many:
        start = f"from step {first.step} on replica {first.rank.replica}{run.since_fault(first.quorum.t)}"
        yield f"{totals['repeated']:,} of {trained:,} {books.unit} were repeats, {start}; {why}"
    if expect.max_dropped is not None and totals["dropped"] > expect.max_dropped * trained:
        yield (
            f"{totals['dropped']:,} {books.unit} were dropped and {trained:,} trained on;"
            f" max_dropped is {expect.max_dropped:.1%}"
        )
