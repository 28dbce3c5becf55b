"""Where sample ids are recorded: what was trained on, what twice, and what never."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from trainquake.checks.finding import Finding, finding
from trainquake.history.subjects import Round
from trainquake.history.timeline import Timeline
from trainquake.words import counted

#: A healer takes its donor's position in the data, which may be this many of its own rounds back.
ROUNDS_A_HEAL_MAY_REPEAT = 2
#: A new epoch is believed only of a rank that has been undisturbed for this many rounds, and no sooner
#: than this many steps after the last.
_ROUNDS_BEFORE_AN_EPOCH = 4
_KINDS = ("trained", "repeated", "dropped")


@dataclass
class _Books:
    run: Timeline
    #: How many epochs have had each sample.
    trained: Counter[int] = field(default_factory=Counter)
    by_replica: dict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    by_fault: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    first_repeat: Round | None = None
    epochs: int = 1

    def enter(self, kind: str, attempt: Round, count: int) -> None:
        self.by_replica[attempt.rank.replica][kind] += count
        if count and kind != "trained":
            hit = self.run.hit_before((attempt.vote or attempt.quorum).t + self.run.usual_interval)
            self.by_fault[f"{hit.label} at step {hit.fired.step}" if hit else "no fault"][kind] += count


def check(run: Timeline) -> Finding:
    attempts = [
        each
        for rank in run.records.ranks
        for each in rank.rounds
        if each.contribution and each.contribution.samples
    ]
    if not attempts:
        return finding("skipped", "no sample ids were recorded; call trainquake.record(samples=...)")
    books = _Books(run)
    _enter_trained(books)
    # What was still under way at the end is not dropped.
    settled = (each for each in attempts if (each.vote or each.quorum).t < run.surviving[-1].t)
    seen = set(books.trained)
    for attempt in settled:
        unused = set(_samples(attempt)) - seen
        books.enter("dropped", attempt, len(unused))
        seen |= unused
    totals: dict[str, int] = {kind: sum(each[kind] for each in books.by_replica.values()) for kind in _KINDS}
    evidence = [f"replica {replica}: {_told(counts)}" for replica, counts in sorted(books.by_replica.items())]
    evidence += [f"{fault}: {_told(counts)}" for fault, counts in books.by_fault.items()]
    figures = {
        **totals,
        "by_replica": {str(replica): dict(counts) for replica, counts in books.by_replica.items()},
        "by_fault": {fault: dict(counts) for fault, counts in books.by_fault.items()},
    }
    for problem in _over_budget(books, totals, max(len(_samples(each)) for each in attempts)):
        return finding("fail", problem, evidence, **figures)
    epochs = f", over {books.epochs} epochs" * (books.epochs > 1)
    return finding("pass", f"samples: {_told(totals)}{epochs}", evidence, **figures)


def _samples(attempt: Round) -> tuple[int, ...]:
    return attempt.contribution.samples if attempt.contribution else ()


def _told(counts: dict[str, int]) -> str:
    return ", ".join(
        f"{counts[kind]:,} {'trained on' if kind == 'trained' else kind}" for kind in _KINDS if kind in counts
    )


def _enter_trained(books: _Books) -> None:
    run, steady, batches = books.run, _steady(books.run), _batches(books.run)
    #: The lives of ranks whose last batch had repeats in it.
    repeating: set[int] = set()
    epoch_began = 0
    for commit in run.surviving:
        parts = [(each, batches.get(id(each), ())) for each in commit.rounds if each.own_gradient]
        if run.plan.expect.max_repeated is None and commit.step - epoch_began > _ROUNDS_BEFORE_AN_EPOCH:
            fresh = (ids for each, ids in parts if id(each) in steady and id(each.rank) not in repeating)
            if any(books.trained[sample] == books.epochs for ids in fresh for sample in ids):
                books.epochs, epoch_began = books.epochs + 1, commit.step - 1
        this_step: set[int] = set()
        for attempt, samples in parts:
            ids = set(samples)
            repeats = {each for each in ids if each in this_step or books.trained[each] == books.epochs}
            (repeating.add if repeats else repeating.discard)(id(attempt.rank))
            books.enter("trained", attempt, len(samples))
            books.enter("repeated", attempt, len(repeats))
            books.first_repeat = books.first_repeat or (attempt if repeats else None)
            books.trained.update(ids - repeats)
            this_step |= ids


def _steady(run: Timeline) -> set[int]:
    """The rounds that did not closely follow their rank's start, or a heal."""
    found = set()
    for rank in run.records.ranks:
        quiet = 0
        for attempt in rank.rounds:
            quiet = 0 if attempt.healed and attempt.step > 1 else quiet + 1
            if quiet > _ROUNDS_BEFORE_AN_EPOCH:
                found.add(id(attempt))
    return found


def _batches(run: Timeline) -> dict[int, tuple[int, ...]]:
    """The samples that each round would have trained on."""
    found = {}
    for rank in run.records.ranks:
        kept: tuple[int, ...] = ()
        for attempt in rank.rounds:
            found[id(attempt)] = samples = kept + _samples(attempt)
            # LocalSGD keeps what it learnt before a refused sync.
            kept = samples if run.sync == "local-sgd" and not (attempt.committed or attempt.healed) else ()
    return found


def _over_budget(books: _Books, totals: dict[str, int], largest_round: int) -> Iterator[str]:
    run, trained = books.run, max(1, totals["trained"])
    expect = run.plan.expect
    if expect.max_repeated is not None:
        allowed, why = expect.max_repeated * trained, f"max_repeated is {expect.max_repeated:.1%}"
    else:
        allowed = ROUNDS_A_HEAL_MAY_REPEAT * largest_round * len(run.lineage.heals)
        why = f"{counted(len(run.lineage.heals), 'heal')} can explain {allowed:,}"
    if (first := books.first_repeat) is not None and totals["repeated"] > allowed:
        start = f"from step {first.step} on replica {first.rank.replica}{run.since_fault(first.quorum.t)}"
        yield f"{totals['repeated']:,} of {trained:,} samples were repeats, {start}; {why}"
    if expect.max_dropped is not None and totals["dropped"] > expect.max_dropped * trained:
        yield (
            f"{totals['dropped']:,} samples were dropped and {trained:,} trained on;"
            f" max_dropped is {expect.max_dropped:.1%}"
        )
