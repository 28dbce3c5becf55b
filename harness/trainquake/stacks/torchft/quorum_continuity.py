"""The job keeps its committed progress, keeps its quorum, and does not stall."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from trainquake import words
from trainquake.history.checkpoints import last_complete
from trainquake.history.heals import repeats_between, slowest_heal
from trainquake.history.model import Commit, Rank, Round
from trainquake.history.stalls import Stall, stalls
from trainquake.history.timeline import Timeline
from trainquake.host.plugins import check
from trainquake.judge.anomaly import Anomaly
from trainquake.judge.finding import Finding, failure, finding
from trainquake.scenario.faults.network import NetworkFault
from trainquake.stacks.torchft.wording import SENTENCES
from trainquake.words import counted, seconds

#: A fault may cost a replica a few rounds, but not this many in a row that its peers commit.
_TRIES = 5


def replicas_left_out(run: Timeline) -> Finding | None:
    """However short the run, a replica that never commits or never finishes did not train with the others."""
    problems = []
    for replica in range(run.plan.job.replicas):
        ranks_so_far = run.records.first_ranks[replica]
        rounds = [each for rank in ranks_so_far for each in rank.rounds if each.started.t <= run.end]
        # For a victim, only the rounds since its last fault count.
        free = max(
            (
                injection.end
                for injection in run.records.injections.values()
                if injection.component == replica
            ),
            default=None,
        )
        tries = sum(each.started.t > (free or 0) for each in rounds)
        had_its_chance = tries > _TRIES if free is not None else len(run.surviving) > _TRIES
        if had_its_chance and not any(each.committed for each in rounds):
            facts = {"steps": run.last_step, "quorums": counted(len(rounds), "quorum")}
            problems.append(Anomaly("never committed", run.end, who=f"replica {replica}", facts=facts))
        elif len(last := rounds[-_TRIES:]) == _TRIES and all(_aborted_alone(each, free) for each in last):
            since = max((each.step for each in rounds if each.committed), default=0)
            problems.append(
                Anomaly(
                    "stopped committing", last[0].started.t, who=f"replica {replica}", facts={"last": since}
                )
            )
        elif (
            ranks_so_far
            and ranks_so_far[-1].is_left_waiting(run.plan)
            and _others_finished(run, ranks_so_far[-1])
        ):
            facts = {"wanted": ranks_so_far[-1].step}
            problems.append(Anomaly("left waiting", run.end, who=f"replica {replica}", facts=facts))
    return failure(run, problems, sentences=SENTENCES) if problems else None


@check("quorum-continuity", order=2, diagnosis_order=2, stack="torchft", never_skipped=replicas_left_out)
def quorum_continuity(run: Timeline) -> Finding:
    if run.plan.job.restart_policy.restarts_whole_job:
        return _from_checkpoints(run)
    budget = run.plan.expect.max_stall
    worst = sorted(run.stalls, key=lambda stall: -stall.seconds)
    longest = worst[0].seconds if worst else 0.0
    fewest = min(len(commit.members) for commit in run.lineage.commits)
    figures: dict[str, Any] = {
        "longest_stall": longest,
        "usual_interval": run.usual_interval,
        "fewest_members": fewest,
    }
    problems = [*_lost_progress(run), *_below_the_floor(run)]
    for stall in worst:
        if stall.seconds > budget and not (stall.ended and run.was_held_up(stall.after.t, stall.until)):
            facts = {"stall": _stall(run, stall), "budget": seconds(budget), "details": _heals(run, stall)}
            heals_again = bool(repeats_between(run, stall.after.t, stall.until))
            anomaly = _livelock(run, stall) or Anomaly("stall", facts={"heals_again": heals_again})
            anomaly.t, anomaly.facts = stall.until, anomaly.facts | facts
            problems.append(anomaly)
    problems += _left_behind(run)
    if problems:
        return failure(run, problems, sentences=SENTENCES, **figures)
    # Replicas that are only slowed excuse a stall, but do not explain a job that stands still.
    blocked = [recovery for recovery in run.recoveries if recovery.injection.fault.blocks]
    for stall in stalls(run.records, run.surviving, blocked, run.end):
        if stall.seconds > budget:
            held_up = run.was_held_up(stall.after.t, stall.until)
            why = (
                f"but {held_up}"
                if held_up
                else "while too many replicas were slowed by faults to say whether it should have"
            )
            return finding("inconclusive", f"{_stall(run, stall)}, {why}", (), **figures)
    if (last := run.injection_before(run.end)) and last.start > run.surviving[-1].t:
        return finding("inconclusive", f"the job ended before it had committed a step after {last.label}")
    summary = (
        f"{counted(len(run.surviving), 'step')} in one lineage, with no quorum under"
        f" {counted(fewest, 'replica')}; the longest stall was {seconds(longest)},"
        f" of {seconds(budget)} allowed"
    )
    if (excused := sum(stall.excused for stall in run.stalls)) > 0.05:
        summary += (
            f" (not counted: {seconds(excused)} with the lighthouse down or too few replicas able to train)"
        )
    notable = [_stall(run, stall) for stall in worst[:5] if stall.seconds > max(0.1, run.usual_interval)]
    return finding("pass", summary, notable, **figures)


def _others_finished(run: Timeline, rank: Rank) -> bool:
    ending = run.records.ending
    return ending is not None and ending.reason == "job-ended" and (not rank.ended or rank.ended.t > run.end)


def _aborted_alone(round_: Round, free: float | None) -> bool:
    return round_.commit is not None and not round_.committed and round_.started.t > (free or 0)


def _from_checkpoints(run: Timeline) -> Finding:
    """Such a job restarts whole by design, so it cannot pass. It can still lose more than it had to."""
    for commit in (each for each in run.lineage.commits if _begins_again(each, run.lineage.commits[0])):
        if commit.step - 1 < (saved := last_complete(run.records, commit.t, commit.step - 1)):
            lost, born = f"though step {saved} had been saved", min(rank.joined.t for rank in commit.fresh)
            if commit.step == 1 and any(born <= each.t <= commit.t for each in run.records.disk_reads):
                lost += ": it loaded a file, but is the Manager's state in it?"
            anomaly = Anomaly(
                "began again", commit.t, who="the job", facts={"resumed": commit.step - 1, "lost": lost}
            )
            return failure(run, [anomaly], sentences=SENTENCES)
    if (ending := run.records.ending) is not None and ending.reason == "job-died":
        return failure(
            run, [Anomaly("no replica left", run.end, facts={"last": run.last_step})], sentences=SENTENCES
        )
    if ending is not None and ending.reason == "stalled":
        return failure(run, [Anomaly("hung", run.end, facts={"detail": ending.detail, "after": ""})])
    return finding("skipped", "under checkpoint-restart the whole job restarts by design")


def _lost_progress(run: Timeline) -> Iterator[Anomaly]:
    first = run.lineage.commits[0]
    restarts = [commit for commit in run.lineage.commits if _begins_again(commit, first)]
    for commit in restarts:
        held = max(each.step for each in run.lineage.commits if each.t < commit.t)
        who = (
            "the job"
            if commit.survived or not _lineage_outlives(run, commit)
            else words.replicas(commit.committers)
        )
        facts = {"resumed": commit.step - 1, "lost": f"after step {held} had been committed"}
        yield Anomaly("began again", commit.t, who=who, facts=facts)
    for round_, held in run.lineage.rollbacks[:1]:
        yield Anomaly("went back", round_.started.t, facts={"held": held, "resumed": round_.started.max_step})
    lost = [commit for commit in run.lineage.commits if not commit.survived and not _local_only(commit)]
    if lost:
        steps = sorted(commit.step for commit in lost)
        span = f"step {steps[0]}" if steps[0] == steps[-1] else f"steps {steps[0]} to {steps[-1]}"
        forked = next((commit for commit in run.surviving if len(commit.parents) > 1), None)
        committers = words.replicas(replica for commit in lost for replica in commit.committers)
        if forked is not None:
            yield Anomaly(
                "forked lineage", forked.t, who=committers, facts={"span": span, "rejoined": forked.step}
            )
        else:
            yield Anomaly("lost progress", lost[-1].t, who=committers, facts={"span": span})
    ending = run.records.ending
    if ending is not None and ending.reason == "job-died":
        yield Anomaly("no replica left", run.end, facts={"last": run.last_step})


def _begins_again(commit: Commit, first: Commit) -> bool:
    """Whether it was made by restarted replicas alone, none of which had healed."""
    if commit is first or not commit.fresh:
        return False
    committers = [round_.rank for round_ in commit.rounds if round_.committed]
    return all(rank in commit.fresh for rank in committers) and (
        not _local_only(first) or all(rank.joined.t > first.t for rank in committers)
    )


def _lineage_outlives(run: Timeline, commit: Commit) -> bool:
    return run.surviving[0].t < commit.t < run.surviving[-1].t


def _local_only(commit: Commit) -> bool:
    """A commit is local, so one that part of its quorum aborted may be redone. That loses nothing."""
    return len(commit.committers) < len(commit.members) and all(parent.survived for parent in commit.parents)


def _below_the_floor(run: Timeline) -> Iterator[Anomaly]:
    floors = (
        ("min_replicas", run.plan.min_replicas, "replica", lambda commit: len(commit.members)),
        (
            "min_participants",
            run.plan.expect.min_participants or 0,
            "participant",
            lambda commit: commit.participants,
        ),
    )
    for name, floor, noun, size in floors:
        if low := [commit for commit in run.lineage.commits if size(commit) < floor]:
            facts = {
                "size": counted(size(low[0]), noun),
                "key": name,
                "floor": floor,
                "count": counted(len(low), "such step"),
            }
            yield Anomaly("too few replicas", low[0].t, low[0].step, facts=facts)


def _left_behind(run: Timeline) -> Iterator[Anomaly]:
    """Replicas that are alive and under no fault, and that the others have long gone on without."""
    for replica in range(run.plan.job.replicas):
        own = [recovery.until for recovery in run.recoveries if recovery.injection.component == replica]
        for rank in run.records.first_ranks[replica][-1:]:
            away = run.surviving[-1].t - max([rank.in_step_at, *own])
            # The run may be stopped between two replicas' commits of one step.
            is_behind = sum(commit.t > rank.in_step_at for commit in run.surviving[-3:]) == 3
            if (
                away > run.plan.expect.max_recovery
                and is_behind
                and (rank.ended is None or rank.ended.t > run.end)
            ):
                heals = sum(bool(each.healed) for each in rank.rounds if each.started.t > rank.in_step_at)
                how = f"it healed {counted(heals, 'time')}, and never caught up" if heals else "it is stuck"
                repeats = repeats_between(run, rank.in_step_at, run.end, replica)
                facts = {"away": seconds(away), "how": repeats or how, "heals_again": bool(repeats)}
                yield Anomaly("left behind", rank.in_step_at, who=f"replica {replica}", facts=facts)


def _stall(run: Timeline, stall: Stall) -> str:
    injection = run.injection_before(stall.until)
    how_long = seconds(stall.seconds) + ("" if stall.ended else " and never went on")
    cause = f", following {injection.label}" if injection else ""
    return f"the job stalled after step {stall.after.step} for {how_long}{cause}"


def _heals(run: Timeline, stall: Stall) -> str:
    if repeats := repeats_between(run, stall.after.t, stall.until):
        return f": {repeats}"
    heal = slowest_heal(run, stall.after.t, stall.until)
    return f": a heal took {heal.describe()}" if heal and heal.total > stall.seconds / 3 else ""


def _livelock(run: Timeline, stall: Stall) -> Anomaly | None:
    """A replica that the lighthouse still hears is never evicted, however useless it is to its peers."""
    for recovery in run.recoveries:
        injection = recovery.injection
        if (
            isinstance(injection.fault, NetworkFault)
            and injection.fault.blocks
            and injection.fault.far_side not in ("all", "lighthouse")
        ):
            rounds = (
                round_ for rank in run.records.first_ranks[injection.component] for round_ in rank.rounds
            )
            start, end = max(stall.after.t, injection.start), min(stall.until, injection.end)
            if aborted := sum(start < round_.started.t < end and not round_.committed for round_ in rounds):
                return Anomaly(
                    "livelock",
                    who=f"replica {injection.component}",
                    facts={"quorums": counted(aborted, "quorum")},
                )
    return None
