"""The job keeps its committed progress, keeps its quorum, and does not stall."""

from __future__ import annotations

from collections.abc import Iterator

from trainquake import words
from trainquake.checks.finding import Finding, finding
from trainquake.history.checkpoints import last_complete
from trainquake.history.lineage import Commit
from trainquake.history.stalls import Stall, stalls
from trainquake.history.subjects import Rank, Round
from trainquake.history.timeline import Timeline
from trainquake.scenario.faults.network import NetworkFault
from trainquake.words import counted, seconds

#: A fault may cost a replica a few rounds, but not this many in a row that its peers commit.
_TRIES = 5


def check(run: Timeline) -> Finding:
    if run.plan.job.orchestrator == "checkpoint-restart":
        return _from_checkpoints(run)
    budget = run.plan.expect.max_stall
    worst = sorted(run.stalls, key=lambda stall: -stall.seconds)
    longest = worst[0].seconds if worst else 0.0
    fewest = min(len(commit.members) for commit in run.lineage.commits)
    figures = {"longest_stall": longest, "usual_interval": run.usual_interval, "fewest_members": fewest}
    problems = [*_lost_progress(run), *_below_the_floor(run)]
    problems += [
        f"{_stall(run, stall)}, over the limit of {seconds(budget)}{_livelock(run, stall)}"
        for stall in worst
        if stall.seconds > budget and not (stall.ended and run.was_held_up(stall.after.t, stall.until))
    ]
    problems += _left_behind(run)
    if problems:
        return finding("fail", problems[0], problems, **figures)
    # Replicas that are only slowed excuse a stall, but do not explain a job that stands still.
    blocked = [recovery for recovery in run.recoveries if recovery.hit.fault.blocks]
    for stall in stalls(run.records, run.surviving, blocked, run.end):
        if stall.seconds > budget:
            held_up = run.was_held_up(stall.after.t, stall.until)
            why = (
                f"but {held_up}"
                if held_up
                else "while too many replicas were slowed by faults to say whether it should have"
            )
            return finding("inconclusive", f"{_stall(run, stall)}, {why}", (), **figures)
    if (last := run.hit_before(run.end)) and last.start > run.surviving[-1].t:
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


def replicas_left_out(run: Timeline) -> Finding | None:
    """However short the run, a replica that never commits or never finishes did not train with the others."""
    problems = []
    for replica in range(run.plan.job.replicas):
        lives = run.records.leaders[replica]
        rounds = [each for life in lives for each in life.rounds if each.quorum.t <= run.end]
        # For a victim, only the rounds since its last fault count.
        free = max((hit.end for hit in run.records.hits.values() if hit.replica == replica), default=None)
        tries = sum(each.quorum.t > (free or 0) for each in rounds)
        had_its_chance = tries > _TRIES if free is not None else len(run.surviving) > _TRIES
        if had_its_chance and not any(each.committed for each in rounds):
            took_part = f"it was in {counted(len(rounds), 'quorum')}"
            problems.append(f"replica {replica} never committed a step, of {run.last_step:,}: {took_part}")
        elif len(last := rounds[-_TRIES:]) == _TRIES and all(_refused_alone(each, free) for each in last):
            since = max((each.step for each in rounds if each.committed), default=0)
            problems.append(f"replica {replica} committed nothing after step {since}, while the others did")
        elif lives and lives[-1].is_left_waiting(run.plan) and _others_finished(run, lives[-1]):
            problems.append(
                f"replica {replica} was left waiting for a quorum for step {lives[-1].step},"
                " when the others had finished"
            )
    return finding("fail", problems[0], problems) if problems else None


def _others_finished(run: Timeline, rank: Rank) -> bool:
    ending = run.records.ending
    return ending is not None and ending.reason == "job-ended" and (not rank.ended or rank.ended.t > run.end)


def _refused_alone(attempt: Round, free: float | None) -> bool:
    return attempt.commit is not None and not attempt.committed and attempt.quorum.t > (free or 0)


def _from_checkpoints(run: Timeline) -> Finding:
    """Such a job restarts whole by design, so it cannot pass. It can still lose more than it had to."""
    for commit in (each for each in run.lineage.commits if _begins_again(each, run.lineage.commits[0])):
        if commit.step - 1 < (saved := last_complete(run.records, commit.t, commit.step - 1)):
            summary = f"the job began again at step {commit.step - 1}, though step {saved} had been saved"
            born = min(rank.joined.t for rank in commit.fresh)
            if commit.step == 1 and any(born <= each.t <= commit.t for each in run.records.disk_reads):
                summary += ": it loaded a file, but is the Manager's state in it?"
            return finding("fail", summary)
    if run.records.ending is not None and run.records.ending.reason in ("job-died", "stalled"):
        return finding("fail", run.records.ending.detail)
    return finding("skipped", "under checkpoint-restart the whole job restarts by design")


def _lost_progress(run: Timeline) -> Iterator[str]:
    first = run.lineage.commits[0]
    restarts = [commit for commit in run.lineage.commits if _begins_again(commit, first)]
    for commit in restarts:
        held = max(each.step for each in run.lineage.commits if each.t < commit.t)
        who = (
            "the job"
            if commit.survived or not _lineage_outlives(run, commit)
            else words.replicas(commit.committers)
        )
        yield f"{who} began again at step {commit.step - 1}, after step {held} had been committed"
    for attempt, held in run.lineage.rollbacks[:1]:
        back = f"from step {held} to step {attempt.quorum.max_step}"
        yield f"the job went back {back}{run.since_fault(attempt.quorum.t)}"
    lost = [commit for commit in run.lineage.commits if not commit.survived and not _local_only(commit)]
    if lost:
        steps = sorted(commit.step for commit in lost)
        span = f"step {steps[0]}" if steps[0] == steps[-1] else f"steps {steps[0]} to {steps[-1]}"
        forked = next((commit for commit in run.surviving if len(commit.parents) > 1), None)
        committers = words.replicas(replica for commit in lost for replica in commit.committers)
        if forked is not None:
            rejoined = f"rejoined at step {forked.step} without healing"
            yield f"the lineage forked: {committers} committed {span} apart, and {rejoined}"
        else:
            yield f"committed progress was lost: {span}, committed by {committers}"
    ending = run.records.ending
    if ending is not None and ending.reason == "job-died":
        yield f"no replica was left after step {run.last_step}"


def _begins_again(commit: Commit, first: Commit) -> bool:
    """Whether it was made by restarted replicas alone, none of which had healed."""
    if commit is first or not commit.fresh:
        return False
    committers = [attempt.rank for attempt in commit.rounds if attempt.committed]
    return all(rank in commit.fresh for rank in committers) and (
        not _local_only(first) or all(rank.joined.t > first.t for rank in committers)
    )


def _lineage_outlives(run: Timeline, commit: Commit) -> bool:
    return run.surviving[0].t < commit.t < run.surviving[-1].t


def _local_only(commit: Commit) -> bool:
    """A commit is local, so one that part of its quorum refused may be redone. That loses nothing."""
    return len(commit.committers) < len(commit.members) and all(parent.survived for parent in commit.parents)


def _below_the_floor(run: Timeline) -> Iterator[str]:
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
            yield (
                f"step {low[0].step} was committed with {counted(size(low[0]), noun)}, below {name} = {floor}"
                f"{run.since_fault(low[0].t)} ({counted(len(low), 'such step')})"
            )


def _left_behind(run: Timeline) -> Iterator[str]:
    """Replicas that are alive and under no fault, and that the others have long gone on without."""
    for replica in range(run.plan.job.replicas):
        own = [recovery.until for recovery in run.recoveries if recovery.hit.replica == replica]
        for rank in run.records.leaders[replica][-1:]:
            away = run.surviving[-1].t - max([rank.in_step_at, *own])
            if away > run.plan.expect.max_recovery and (rank.ended is None or rank.ended.t > run.end):
                heals = sum(bool(each.healed) for each in rank.rounds if each.quorum.t > rank.in_step_at)
                how = f"it healed {counted(heals, 'time')} in vain" if heals else "it is stuck"
                alone = f"the others went on without it for {seconds(away)}"
                yield f"replica {replica} is alive, but {alone}: {how}"


def _stall(run: Timeline, stall: Stall) -> str:
    hit = run.hit_before(stall.until)
    how_long = seconds(stall.seconds) + ("" if stall.ended else " and never went on")
    cause = f", following {hit.label}" if hit else ""
    return f"the job stalled after step {stall.after.step} for {how_long}{cause}"


def _livelock(run: Timeline, stall: Stall) -> str:
    """A replica that the lighthouse still hears is never evicted, however useless it is to its peers."""
    for recovery in run.recoveries:
        hit = recovery.hit
        if (
            isinstance(hit.fault, NetworkFault)
            and hit.fault.blocks
            and hit.fault.far_side not in ("all", "lighthouse")
        ):
            rounds = (attempt for rank in run.records.leaders[hit.replica] for attempt in rank.rounds)
            start, end = max(stall.after.t, hit.start), min(stall.until, hit.end)
            if futile := sum(start < attempt.quorum.t < end and not attempt.committed for attempt in rounds):
                return (
                    f": livelock: replica {hit.replica} is cut from its peers but still reaches the"
                    f" lighthouse, so nobody was evicted, and {counted(futile, 'quorum')} committed nothing"
                )
    return ""
