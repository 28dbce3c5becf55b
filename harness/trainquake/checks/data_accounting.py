"""Where sample ids are recorded: what was trained on, what twice, and what never."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from trainquake.checks.finding import Finding, finding
from trainquake.history.records import Round
from trainquake.history.timeline import Timeline
from trainquake.words import counted

#: A healer takes its donor's position in the data, which may be this many of its own rounds back.
ROUNDS_A_HEAL_MAY_REPEAT = 2
_KINDS = ("trained", "repeated", "dropped")


@dataclass
class _Books:
    run: Timeline
    trained: set[int] = field(default_factory=set)
    by_replica: dict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    by_fault: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    first_repeat: Round | None = None
    #: When the job began to repeat samples with no fault to explain it.
    next_epoch: float = math.inf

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
    epochs = "; it began another epoch, from which on repeats are not counted" * (books.next_epoch < math.inf)
    return finding("pass", f"samples: {_told(totals)}{epochs}", evidence, **figures)


def _samples(attempt: Round) -> list[int]:
    return attempt.contribution.samples if attempt.contribution else []


def _told(counts: dict[str, int]) -> str:
    return ", ".join(
        f"{counts[kind]:,} {'trained on' if kind == 'trained' else kind}" for kind in _KINDS if kind in counts
    )


def _enter_trained(books: _Books) -> None:
    run = books.run
    #: For each rank's life: its last round that was trained on, and whether that had repeats.
    last: dict[int, tuple[Round, bool]] = {}
    before = {
        id(b): a for rank in run.records.ranks for a, b in zip(rank.rounds, rank.rounds[1:], strict=False)
    }
    for commit in run.surviving:
        this_step: set[int] = set()
        for attempt in (each for each in commit.rounds if each.own_gradient):
            samples, earlier = list(_samples(attempt)), before.get(id(attempt))
            kept = earlier
            # LocalSGD keeps what it learnt before a refused sync.
            while run.sync == "local-sgd" and kept and not kept.committed and not kept.healed:
                samples, kept = samples + _samples(kept), before.get(id(kept))
            ids = set(samples)
            again, twins = len(ids & books.trained), len((ids & this_step) - books.trained)
            previous, was_repeating = last.get(id(attempt.rank), (None, False))
            if (
                again
                and not was_repeating
                and previous is not None
                and previous is earlier
                and previous.committed
            ):
                books.next_epoch = min(books.next_epoch, commit.t)
            last[id(attempt.rank)] = attempt, bool(again)
            repeats = twins + again * (commit.t < books.next_epoch)
            books.enter("trained", attempt, len(samples))
            books.enter("repeated", attempt, repeats)
            books.first_repeat = books.first_repeat or (attempt if repeats else None)
            this_step |= ids
        books.trained |= this_step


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
