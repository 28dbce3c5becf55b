"""Hypothesis strategies for faults that a correct job should survive. Public."""

from __future__ import annotations

from collections.abc import Collection

from hypothesis import strategies as st

from trainquake.errors import BadInput
from trainquake.explore.search.space import Space
from trainquake.scenario.faults import KINDS, Fault
from trainquake.scenario.models import Job
from trainquake.scenario.values import choose

__all__ = ["fault_plans"]


def fault_plans(
    job: Job | None = None, *, kinds: Collection[str] | None = None, max_episodes: int = 4
) -> st.SearchStrategy[list[Fault]]:
    """Lists of faults for `chaos.run(job, *faults)`. They shrink towards one kill.

    Args:
        job: The job that they are for. Lasting faults are sized by its timeouts.
        kinds: The built-in kinds of fault to draw from. The default is all that need no GPU.
        max_episodes: The most in a list. An episode is a fault, or a fault with a second during its recovery.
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
