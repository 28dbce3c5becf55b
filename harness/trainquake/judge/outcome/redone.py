"""A step that is made twice, from the same weights, input and random state, has the same loss.

That holds in a job that never repeats itself from run to run, since the first try stands in for the twin.
"""

from __future__ import annotations

import itertools
import statistics
from dataclasses import dataclass, field

from trainquake.history.model import Round
from trainquake.history.outcomes import BATCHES, are_samples_known, outcome_of, views_of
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
#: On a CPU, the loss stays within that for this many steps after the bits have begun to differ.
_STEPS_OF_DRIFT = 2


@dataclass
class Redone:
    failures: list[Anomaly] = field(default_factory=list)
    warnings: list[Anomaly] = field(default_factory=list)
    doubt: str = ""


def compare_redone_steps(run: Timeline, lost: list[NotRestored]) -> Redone:
    """`lost` has the suspects."""
    found = Redone()
    for resume in resumes(run) if run.sync == "ddp" and not _has_unreadable_noise(run) else ():
        if not resume.is_resharded:
            _compare_after(run, resume, [each for each in lost if each.rank is resume.rank], found)
    return found


def _compare_after(run: Timeline, resume: Resume, lost: list[NotRestored], found: Redone) -> None:
    resumed, who = resume.event.step, resume.rank.label
    facts = {"resumed": resumed, "suspects": _suspects(resume, lost)}
    # With all its state restored, a job that differs has noise of a source that cannot be read.
    may_have_lost_state = bool(facts["suspects"])
    is_on_a_cpu = resume.rank.ready is not None and resume.rank.ready.device == "cpu"
    steps_left = _STEPS_OF_DRIFT if is_on_a_cpu and not outcome_of(run).sums_in_any_order else 0
    has_equal_bits = True
    for step in itertools.count(resumed + 1):
        first, again = resume.own(step), resume.redone(step)
        if first is None or again is None or first.started.peer or not _drew_alike(run, first, again):
            return
        views, views_again = views_of(first), views_of(again)
        # Recorded ids are not enough, since a loader's worker may augment those samples otherwise.
        if BATCHES not in (common := views.keys() & views_again.keys()):
            return
        if any(views[name] != views_again[name] for name in common):
            order = INDICES if INDICES in common else BATCHES
            if step == resumed + 1 and set(views[order]).isdisjoint(views_again[order]):
                anomaly = Anomaly("redone input", step=step, who=who, facts=facts)
                if may_have_lost_state and not are_samples_known(outcome_of(run), outcome_of(run), resumed):
                    found.doubt = f"{wording.say(run, anomaly)}. {wording.UNKNOWN_SAMPLES}"
                else:
                    found.warnings.append(anomaly)
            return
        if losses := _differing_losses(run, first, again, _CPU_TOLERANCE if is_on_a_cpu else _GPU_TOLERANCE):
            anomaly = Anomaly("redone step", step=step, who=who, facts=facts | losses)
            (found.failures if may_have_lost_state else found.warnings).append(anomaly)
            return
        assert first.digest and again.digest
        has_equal_bits &= first.digest.state == again.digest.state
        if has_equal_bits and may_have_lost_state and (copy := _other_copy(run, resume, lost, first, again)):
            what = {"what": habits_of(run).labels[copy]}
            owner = wording.owner_of(copy)
            found.failures.append(Anomaly("redone copy", step=step, who=who, part=owner, facts=facts | what))
            return
        if not has_equal_bits and (steps_left := steps_left - 1) < 0:
            return


def _other_copy(run: Timeline, resume: Resume, lost: list[NotRestored], first: Round, again: Round) -> str:
    """An average of the weights that the resume has restored, and that has since gone another way."""
    before, now = HeldState.after(run, first), HeldState.after(run, again)
    assert before and now
    habits, earlier, loaded = habits_of(run), before.by_name(), HeldState.of(run, resume.event.held).by_name()
    not_restored = {each.difference.name for each in lost}
    # One that has the bits of the weights may be a scratch copy, which the job never saved.
    weights = {digest for name, digest in loaded.items() if habits.kinds.get(name) == "parameters"}
    for name, digest in now.by_name().items():
        is_restored = name in loaded and name not in not_restored and loaded[name] not in weights
        is_a_copy = habits.kinds.get(name) in ("other parameters", "copy") and habits.moves(name)
        if is_a_copy and is_restored and digest != earlier.get(name, digest):
            return name
    return ""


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


def _differing_losses(run: Timeline, first: Round, again: Round, tolerance: float) -> dict[str, float]:
    earlier, now = (round_.ended.loss if round_.ended else None for round_ in (first, again))
    if earlier is None or now is None:
        return {}
    usual = statistics.fmean([abs(loss) for loss in run.curve().loss.values()] or [0])
    return {"own": now, "first": earlier} if abs(now - earlier) > tolerance * max(usual, abs(earlier)) else {}


def _suspects(resume: Resume, lost: list[NotRestored]) -> str:
    """As the end of a sentence. A number that only says where this start began is no suspect."""
    own = (each for each in lost if each.is_carried)
    names = [
        each.difference.name
        for each in sorted(own, key=lambda each: (not each.is_reset, each.difference.kind != NUMBER))
        if each.difference.kind != "random state" and each.difference.own != str(resume.event.step)
    ]
    said = f"; what is not as it was at the save is {wording.owners(names[:4])}" if names else ""
    unread = resume.event.held.left_out
    return said + (f"; what could not be read is {wording.owners(unread[:4])}" if unread else "")
