"""Workarounds for the defects of TorchTitan and torchft.

`options.without` switches each off by name.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from datetime import timedelta
from typing import Any
from unittest.mock import patch

from trainquake.host.workloads import watchdog
from trainquake.host.workloads.titan import data_position, warm_up
from trainquake.host.workloads.titan.release import Release, TrainerParts


def for_config(release: Release, config: Any, without: Collection[str], quorum_timeout: float) -> None:
    release.work_around_own_defects(config, without)
    if "titan-no-heal-state" not in without and not release.has_a_checkpointer(config):
        # Only a checkpointer gives torchft any state to heal from. This one never writes a model.
        release.turn_checkpointer_on(config).interval = 10**9
    if "lighthouse-restart" not in without:
        os.environ.setdefault("TORCHFT_QUORUM_RETRIES", str(int(2 * quorum_timeout)))
    if "rccl-watchdog" not in without:
        # With a flight recorder, TorchTitan would turn the dump on again.
        config.comm.trace_buf_size = 0
        watchdog.before_any_group()


@contextlib.contextmanager
def for_manager(config: Any, without: Collection[str]) -> Iterator[None]:
    """While the trainer is built. TorchTitan has no setting for these arguments of torchft's Manager."""
    import torchft

    build, more = torchft.Manager, dict[str, Any]()
    if "titan-init-sync" not in without and config.debug.seed is not None:
        # Equal seeds give equal weights, so one donor need not send its state to every other replica.
        more["init_sync"] = False

    def manager(*, pg: Any, **given: Any) -> Any:
        if "rccl-watchdog" not in without:
            watchdog.turn_off_for(pg)
        if "titan-heal-locks" not in without:
            # Two locks of a heal take this argument, 60 s by default, and never the variable.
            seconds = timedelta(seconds=int(os.environ["TORCHFT_TIMEOUT_SEC"]))
            given["timeout"] = max(given.get("timeout", timedelta(seconds=60)), seconds)
        return build(pg=pg, **more | given)

    with patch.object(torchft, "Manager", manager):
        yield


def for_trainer(parts: TrainerParts, without: Collection[str], goes_back: bool = False) -> None:
    parts.work_around_own_defects(without)
    # In the other sync modes, each replica's schedule counts its own updates.
    if "titan-scheduler-drift" not in without and parts.is_ddp:
        _schedule_only_commits(parts.schedulers, parts.manager)
    if "titan-donor-race" not in without:
        _after(parts.manager, "start_quorum", parts.manager.wait_quorum)
    # The other sync modes train for a while before their first quorum anyway.
    if "titan-late-compile" not in without and parts.is_ddp:
        warm_up.before_the_first_step(parts)
    # Around the warm-up, so that after a resume that takes the batch of its own step.
    if "titan-data-position" not in without:
        data_position.follow_the_step(parts, goes_back)


def _schedule_only_commits(schedulers: Any, manager: Any) -> None:
    """TorchTitan also counts aborted steps, so a replica that misses one falls behind in the schedule."""
    should_commit, step, committed = manager.should_commit, schedulers.step, False

    def vote(*args: Any, **kwargs: Any) -> bool:
        nonlocal committed
        committed = bool(should_commit(*args, **kwargs))
        return committed

    def step_if_committed() -> None:
        if committed:
            step()

    manager.should_commit, schedulers.step = vote, step_if_committed


def _after(owner: Any, name: str, then: Callable[[], None]) -> None:
    """For the donor's race: its state is read before the forward pass swaps shards for whole parameters."""
    original = getattr(owner, name)

    def wrapped(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        then()

    setattr(owner, name, wrapped)
