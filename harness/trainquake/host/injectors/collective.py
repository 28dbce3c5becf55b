"""Faults in a process group, of any backend. They land on the rank's next collective in that group."""

from __future__ import annotations

import functools
import math
import sys
import time
from typing import Literal

from trainquake.host.injectors.collective_hook import Collective, CollectiveHook, ranks_hook
from trainquake.host.injectors.victims import RankInjection
from trainquake.host.plugins.injection import Missed
from trainquake.host.plugins.keys import PositiveSeconds
from trainquake.host.plugins.registry import DEFAULT_DURATION, fault

Group = Literal["replicas", "ranks"]


@fault("collective-abort", where="rank", manual=True)
def collective_abort(injection: RankInjection, group: Group = "replicas") -> None:
    """The process group is aborted."""

    def abort(call: Collective) -> None:
        began = time.monotonic()
        call.abort_group()
        injection.landed(f"{call.name} met an aborted group", at=began)

    if group == "replicas":
        injection.victim.replicas_hook.before_next(abort)
    else:
        _require_own_group()
        injection.victim.in_the_trainer(functools.partial(_abort_own_groups, injection))


@fault("collective-error", where="rank", manual=True)
def collective_error(injection: RankInjection, group: Group = "replicas") -> None:
    """One collective raises an error."""

    def fail(call: Collective) -> None:
        injection.landed(f"{call.name} raised")
        raise RuntimeError(f"{call.name} failed: error injected by trainquake")

    _hook_of(injection, group).before_next(fail)


@fault("collective-hang", where="rank", manual=True, duration=DEFAULT_DURATION)
def collective_hang(injection: RankInjection, group: Group = "replicas") -> None:
    """Collectives block for `duration`."""
    _hook_of(injection, group).delay_each(injection, math.inf)


@fault("collective-delay", where="rank", manual=True, duration=DEFAULT_DURATION, blocks=False)
def collective_delay(
    injection: RankInjection, group: Group = "replicas", delay: PositiveSeconds = 0.05
) -> None:
    """For `duration`, each collective starts `delay` late."""
    _hook_of(injection, group).delay_each(injection, delay)


def _hook_of(injection: RankInjection, group: Group) -> CollectiveHook:
    if group == "replicas":
        return injection.victim.replicas_hook
    _require_own_group()
    return ranks_hook()


def _require_own_group() -> None:
    if not sys.modules["torch.distributed"].is_initialized():
        raise Missed('the rank has no process group of its own; use group = "replicas"')


def _abort_own_groups(injection: RankInjection) -> None:
    """Acts at once, because DDP's and DTensor's collectives start in C++ and pass no hook."""
    from torch.distributed import distributed_c10d as c10d

    began, groups = time.monotonic(), len(c10d._world.pg_map)
    c10d._abort_process_group()
    if c10d.is_initialized():
        injection.missed("the default group survived the abort")
    else:
        injection.landed(f"groups aborted: {groups}; the default group is gone", at=began)
