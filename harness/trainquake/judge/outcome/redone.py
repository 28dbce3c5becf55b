"""A step that is made twice, from the same weights, input and random state, has the same loss.

That holds in a job that never repeats itself from run to run, since the first try stands in for the twin.
"""

from __future__ import annotations

import statistics

from trainquake.history.model import Round
from trainquake.history.outcomes import BATCHES, outcome_of, views_of
from trainquake.history.resumes import Resume, resumes
from trainquake.history.timeline import Timeline
from trainquake.host.protocol import INDICES
from trainquake.judge import wording
from trainquake.judge.anomaly import Anomaly
from trainquake.judge.state.comparison import NUMBER, HeldState
from trainquake.judge.state.habits import habits_of
from trainquake.judge.state.restoration import NotRestored

#: As a share of the job's usual loss. On a GPU, a new process may choose other kernels.
_CPU_TOLERANCE, _GPU_TOLERANCE = 1e-3, 2e-2


def compare_redone_steps(run: Timeline, lost: list[NotRestored]) -> tuple[list[Anomaly], list[Anomaly]]:
    """The failures and the warnings of the first step after each resume. `lost` has the suspects."""
    failures, warnings = list[Anomaly](), list[Anomaly]()
    for resume in resumes(run) if run.sync == "ddp" and not _has_unreadable_noise(run) else ():
        step = resume.event.step + 1
        first, again = resume.own(step), resume.redone(step)
        if first is None or again is None or first.started.peer or not _drew_alike(run, first, again):
            continue
        facts = {"resumed": resume.event.step, "suspects": _suspects(resume, lost)}
        views, views_again = views_of(first), views_of(again)
        # Recorded ids are not enough, since a loader's worker may augment those samples otherwise.
        if BATCHES not in (common := views.keys() & views_again.keys()):
            continue
        order = INDICES if INDICES in common else BATCHES
        if all(views[name] == views_again[name] for name in common):
            if losses := _differing_losses(run, first, again):
                # With all its state restored, the job has noise of a source that cannot be read.
                may_have_lost_state = facts["suspects"] or resume.event.held.left_out
                (failures if may_have_lost_state else warnings).append(
                    Anomaly("redone step", step=step, who=resume.rank.label, facts=facts | losses)
                )
        elif set(views[order]).isdisjoint(views_again[order]):
            warnings.append(Anomaly("redone input", step=step, who=resume.rank.label, facts=facts))
    return failures, warnings


def _has_unreadable_noise(run: Timeline) -> bool:
    """Whether the twin's first step had the same input and random state, and yet another loss."""
    twin = run.references.twin
    twins = twin.steps.get(1, {}) if twin else {}
    return any(
        own.loss != other.loss
        and own.views == other.views
        and all(other.parts.get(name) == own.parts[name] for name in own.parts if "(random state)" in name)
        for rank, own in outcome_of(run).steps.get(1, {}).items()
        if (other := twins.get(rank))
    )


def _drew_alike(run: Timeline, first: Round, again: Round) -> bool:
    """Whether both left each generator that the job draws from in the same state."""
    before, after, habits = HeldState.after(run, first), HeldState.after(run, again), habits_of(run)
    if before is None or after is None:
        return False
    now = after.by_name()
    return all(
        value == now.get(name) or not habits.moves(name)
        for name, value in before.by_name().items()
        if habits.kinds.get(name) == "random state"
    )


def _differing_losses(run: Timeline, first: Round, again: Round) -> dict[str, float]:
    earlier, now = (round_.ended.loss if round_.ended else None for round_ in (first, again))
    if earlier is None or now is None:
        return {}
    usual = statistics.fmean([abs(loss) for loss in run.curve().loss.values()] or [0])
    tolerance = _CPU_TOLERANCE if again.rank.ready and again.rank.ready.device == "cpu" else _GPU_TOLERANCE
    return {"own": now, "first": earlier} if abs(now - earlier) > tolerance * max(usual, abs(earlier)) else {}


def _suspects(resume: Resume, lost: list[NotRestored]) -> str:
    """As the end of a sentence. A number that only says where this start began is no suspect."""
    own = (each for each in lost if each.rank is resume.rank and each.is_carried)
    names = [
        each.difference.name
        for each in sorted(own, key=lambda each: (not each.is_reset, each.difference.kind != NUMBER))
        if each.difference.kind != "random state" and each.difference.own != str(resume.event.step)
    ]
    return f"; what is not as it was at the save is {wording.owners(names[:4])}" if names else ""
