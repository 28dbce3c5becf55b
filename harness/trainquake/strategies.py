"""Hypothesis strategies for faults that a correct job should survive. Public."""

from __future__ import annotations

from collections.abc import Collection

from hypothesis import strategies as st

from trainquake.errors import BadInput
from trainquake.scenario.faults import KINDS, Fault
from trainquake.scenario.models import Job
from trainquake.scenario.values import choose
from trainquake.search.space import Space

__all__ = ["fault_plans"]


def fault_plans(
    job: Job | None = None, *, kinds: Collection[str] | None = None, max_episodes: int = 4
) -> st.SearchStrategy[list[Fault]]:
    """Lists of faults for `chaos.run(job, *faults)`. They shrink towards one kill.

    An episode is a fault, or a fault with a second during its recovery. Without `kinds`, those are used that
    need no GPU. Lasting faults are sized by the job's timeouts.
    """
    try:
        named = None if kinds is None else {choose(kind, KINDS, "kind") for kind in kinds}
    except ValueError as error:
        raise BadInput(str(error), "kinds") from None
    space = Space(
        job or Job(),
        lambda fault: fault.needs not in ("gpu", "rccl") if named is None else fault.kind in named,
    )
    if not space.cells or max_episodes < 1:
        raise BadInput(
            "leaves no fault that the job could be expected to survive",
            "kinds" if max_episodes > 0 else "max_episodes",
        )

    @st.composite
    def plans(draw: st.DrawFn) -> list[Fault]:
        count = draw(st.integers(1, max_episodes))
        faults: list[Fault] = []
        for number in range(1, count + 1):
            cell = draw(st.sampled_from(space.cells_for(last=number == count)))
            faults += space.episode(cell, lambda options: draw(st.sampled_from(options)), at_step=3).faults
        return faults

    return plans()
