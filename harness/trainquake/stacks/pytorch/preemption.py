"""After a signal that it handles, a job ends within its grace period, and what it saved is of one step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from trainquake.history.alignment import steps_with
from trainquake.history.checkpoints import saves_of
from trainquake.history.model import InjectionRecord, Rank
from trainquake.history.resumes import JobRestart, restarts
from trainquake.history.timeline import Timeline
from trainquake.host.plugins import check
from trainquake.judge.anomaly import Anomaly
from trainquake.judge.finding import Finding, failure, finding
from trainquake.stacks.hangs import hang_between
from trainquake.words import few, listed, seconds

HANGS, MIXED_STEPS = "hangs after a signal", "ranks saved different steps"


@check("preemption", order=12, diagnosis_order=-1, stack="pytorch")
def preemption(run: Timeline) -> Finding:
    handled = [injection for injection in run.records.injections.values() if injection.signalled]
    if not handled:
        return finding("skipped", "no rank got a signal that it has a handler for")
    failures, warnings, endings = [], list[Anomaly](), []
    # A signal to all nodes is one injection on each.
    for injection in {each.fired.occurrence: each for each in reversed(handled)}.values():
        ranks = _ranks_warned(run, injection)
        ended = max((rank.ended.t if rank.ended else run.end for rank in ranks), default=0.0)
        if ended < injection.grace_ends:
            endings.append(f"it ended {seconds(max(0.0, ended - injection.start))} after {_told(injection)}")
            warnings += _unused_save(run, injection, ranks)
        elif _is_still_training(injection, ranks):
            warnings.append(_anomaly("trains on after a signal", injection))
            endings.append(f"it trained on after {_told(injection)}")
        else:
            hang = hang_between(run, injection.start, injection.grace_ends)
            failures.append(_anomaly(HANGS, injection, where=f": {hang.summary}" if hang else ""))
        failures += _mixed_steps(run, injection, ranks)
    if failures:
        return failure(run, failures).warning_of(run, warnings)
    return finding("pass", f"{few(endings, 3)}, and left no checkpoint of mixed steps").warning_of(
        run, warnings
    )


def _ranks_warned(run: Timeline, injection: InjectionRecord) -> list[Rank]:
    """All of the start that got the signal, whichever of them it was sent to."""
    earlier = [rank for rank in run.records.ranks if rank.joined.t <= injection.fired.t]
    return [rank for rank in run.records.ranks if earlier and rank.start == earlier[-1].start]


def _is_still_training(injection: InjectionRecord, ranks: list[Rank]) -> bool:
    halfway = (injection.start + injection.grace_ends) / 2
    rounds = (round_ for rank in ranks for round_ in rank.rounds[-2:])
    return any(round_.ended and round_.ended.t > halfway for round_ in rounds)


def _next_start(run: Timeline, injection: InjectionRecord) -> JobRestart | None:
    later = (each for each in restarts(run) if each.t > injection.start)
    return min(later, key=lambda each: each.t, default=None)


def _unused_save(run: Timeline, injection: InjectionRecord, ranks: list[Rank]) -> Iterator[Anomaly]:
    """A handler may rightly give up a save that is under way."""
    restart = _next_start(run, injection)
    since = (save.step for save in saves_of(run.records) if save.rank in ranks and save.t > injection.start)
    if restart and injection.fault.phase != "saving" and (saved := max(since, default=0)) > restart.step:
        yield _anomaly("save at a signal was not used", injection, saved=saved, resumed=restart.step)


def _mixed_steps(run: Timeline, injection: InjectionRecord, ranks: list[Rank]) -> Iterator[Anomaly]:
    """Files of several steps do no harm if the job passes over them, so the next start decides."""
    if (restart := _next_start(run, injection)) is None:
        ending, saved = run.records.ending, {rank.label: rank.saves[-1].step for rank in ranks if rank.saves}
        has_saved_since = any(save.t > injection.start for rank in ranks for save in rank.saves)
        is_down = ending is not None and ending.reason in run.plan.job.terms.breakdowns
        if is_down and has_saved_since and len(set(saved.values())) > 1:
            yield _anomaly(MIXED_STEPS, injection, steps=_listed(saved), then="the job cannot resume from it")
        return
    # DDP gives every rank the first one's weights, and leaves each its own optimizer.
    for kind in ("optimizer", "parameters"):
        held = {
            rank.label: steps
            for rank in restart.ranks
            if (event := rank.resumed or rank.began)
            and (steps := steps_with(run.records, ranks, event.held, kind))
        }
        if held and not set.intersection(*held.values()):
            latest = {label: max(steps) for label, steps in held.items()}
            yield _anomaly(MIXED_STEPS, injection, steps=_listed(latest), then="the job resumed from it")
            return
    if counts := _counts_that_differ(injection, ranks, restart.step):
        yield _anomaly(MIXED_STEPS, injection, steps=counts, then="the job resumed from it")


def _counts_that_differ(injection: InjectionRecord, ranks: list[Rank], step: int) -> str:
    """A whole number that the ranks' saves had alike before the signal, and not at that step."""
    numbers: dict[tuple[int, bool, str], dict[str, str]] = defaultdict(dict)
    for rank in ranks:
        for save in rank.saves:
            for key in (key for key, value in save.numbers.items() if value.isdigit()):
                numbers[save.step, save.t > injection.start, key][rank.label] = save.numbers[key]
    for (at, is_since, key), values in numbers.items():
        before = [own for (_, since, other), own in numbers.items() if other == key and not since]
        was_alike = any(len(own) > 1 for own in before) and all(len({*own.values()}) == 1 for own in before)
        if at == step and is_since and was_alike and len(set(values.values())) > 1:
            return f"`{key}` with {_listed({label: int(value) for label, value in values.items()}, 'at')}"
    return ""


def _listed(steps: dict[str, int], at: str = "at step") -> str:
    first_at = {step: label for label, step in sorted(steps.items(), reverse=True)}
    return listed(sorted(f"{label} {at} {step}" for step, label in first_at.items()))


def _told(injection: InjectionRecord) -> str:
    """Such as "SIGTERM reached rank 1 in step 10"."""
    settings, fault = injection.fault.settings(), injection.fault
    whom = fault.target.replace(":", " ") if fault.aim.is_one_rank or fault.aim.replicas else "the ranks"
    when = f"in step {injection.fired.step}"
    if fault.phase == "saving":
        when = f"during the save of step {injection.fired.step}"
    return f"{settings['signal']} reached {whom} {when}{' and the next' if settings['staggered'] else ''}"


def _anomaly(kind: str, injection: InjectionRecord, **facts: object) -> Anomaly:
    facts |= {"signalled": _told(injection), "grace": seconds(injection.fault.settings()["grace"])}
    return Anomaly(kind, injection.start, injection.fired.step, facts=facts)
