"""After a resume on another number of ranks, each rank holds other shards. So whole tensors are compared."""

from __future__ import annotations

from collections.abc import Iterator

from trainquake.history.resumes import Resume
from trainquake.history.timeline import Timeline
from trainquake.history.whole_tensors import TensorGroup, WholeState, held_after, held_at_the_start, is_among
from trainquake.host.protocol import VARIABLE_KIND, part_name
from trainquake.judge import wording
from trainquake.judge.state.comparison import LIKE_WEIGHTS, NUMBER, TENSORS, Difference, HeldState, Pairing
from trainquake.words import counted

#: These are judged by their whole tensors alone.
_SHARDED = ("parameters", "optimizer")


def whole_states(run: Timeline, resume: Resume) -> tuple[WholeState, list[WholeState]] | None:
    """What that start's ranks hold, and what they are to hold. None if some rank has not reported."""
    now = held_at_the_start([rank for rank in run.records.ranks if rank.start == resume.rank.start])
    before = held_after(resume.ranks_before, resume.event.step)
    return (now, before) if now is not None and before else None


def differences_as_whole_tensors(run: Timeline, resume: Resume, pairing: Pairing) -> Iterator[Difference]:
    """`pairing` has this rank with all that saved, so a part that is not sharded is one of theirs."""
    if (states := whole_states(run, resume)) is None:
        return
    now, before = states
    of_this_rank = list(pairing.differences())
    for group, whole in before[-1].items():
        is_lost = not is_among(group, now, before) or (group.kind == "optimizer" and _was_empty(run, resume))
        if group.kind in _SHARDED and is_lost:
            cause = next((each.cause for each in of_this_rank if each.kind == group.kind), "unknown")
            label = f"`{whole.owner}` ({group.name or group.kind})"
            ranks = f"{len(resume.ranks_before)} to {counted(resume.rank.joined.world, 'rank')}"
            yield Difference(
                name=part_name(whole.owner, group.kind, ""),
                owner=whole.owner,
                kind=group.kind,
                what=f"{label}, as whole tensors from {ranks},",
                own="",
                other="",
                # What a shard is saved as is often not the shard itself.
                cause=cause if cause == "not loaded" else "unknown",
            )
    is_a_new_rank = all(other.label != resume.rank.label for other in resume.ranks_before)
    for difference in of_this_rank:
        is_a_variable = difference.kind in (NUMBER, TENSORS, LIKE_WEIGHTS)
        group = TensorGroup(
            VARIABLE_KIND if is_a_variable else difference.kind, wording.owner_of(difference.name)
        )
        has_no_counterpart = difference.kind == "random state" or (is_a_variable and is_a_new_rank)
        if not (difference.kind in _SHARDED or has_no_counterpart or is_among(group, now, before)):
            yield difference


def _was_empty(run: Timeline, resume: Resume) -> bool:
    """Whether this rank's optimizers began with nothing. In a sum, another rank's copy would hide that."""

    def has_state(held: HeldState | None) -> bool:
        return held is not None and any(part.items for part in held.layout.parts if part.kind == "optimizer")

    after_a_step = HeldState.after(run, resume.redone(resume.event.step + 1))
    return has_state(after_a_step) and not has_state(HeldState.of(run, resume.event.held))
