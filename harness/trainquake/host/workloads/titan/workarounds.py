"""Workarounds for the defects of TorchTitan 0.3.0 and torchft 0.2.0.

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


def for_config(config: Any, without: Collection[str], quorum_timeout: float) -> None:
    if "titan-no-heal-state" not in without and not config.checkpoint.enable:
        # Only an enabled checkpointer gives torchft any state to heal from. This one never writes a model.
        config.checkpoint.enable, config.checkpoint.interval = True, 10**9
    if "titan-fused-qkv" not in without:
        _unfuse(config.model_spec.model)
    if "lighthouse-restart" not in without:
        os.environ.setdefault("TORCHFT_QUORUM_RETRIES", str(int(2 * quorum_timeout)))
    if "titan-spmd-types" not in without and config.parallelism.spmd_backend == "spmd_types":
        # TorchTitan's default, which torch 2.13's FSDP refuses on any device.
        config.parallelism.spmd_backend = "partial_dtensor"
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
    if "titan-heal-locks" not in without:
        # Two locks of a heal take this argument, 60 s by default, and never the variable.
        more["timeout"] = timedelta(seconds=max(60, int(os.environ["TORCHFT_TIMEOUT_SEC"])))

    def manager(*, pg: Any, **given: Any) -> Any:
        if "rccl-watchdog" not in without:
            watchdog.turn_off_for(pg)
        return build(pg=pg, **more | given)

    with patch.object(torchft, "Manager", manager):
        yield


def _unfuse(model: Any) -> None:
    """A fused projection's state dict runs a collective, which a donor's ranks enter alone."""
    from torchtitan.models.common.attention import FusedQKVLinear, QKVLinear
    from torchtitan.models.common.linear import Linear

    for layer in getattr(model, "layers", ()):
        attention = getattr(layer, "attention", None)
        if type(fused := getattr(attention, "qkv_linear", None)) is FusedQKVLinear.Config:
            assert attention is not None and fused is not None

            def projection(
                heads: int, fused: Any = fused, init: Any = layer.feed_forward.w1.param_init
            ) -> Any:
                return Linear.Config(
                    in_features=fused.wqkv.in_features, out_features=heads * fused.head_dim, param_init=init
                )

            attention.qkv_linear = QKVLinear.Config(
                head_dim=fused.head_dim, wq=projection(fused.n_heads), wkv=projection(fused.n_kv_heads)
            )


def for_trainer(trainer: Any, without: Collection[str], goes_back: bool = False) -> None:
    if "titan-stale-lr" not in without:
        _send_the_live_rate(trainer.optimizers)
    # In the other sync modes, each replica's schedule counts its own updates.
    if "titan-scheduler-drift" not in without and trainer.ft_manager.use_async_quorum:
        _schedule_only_commits(trainer.lr_schedulers, trainer.ft_manager.manager)
    if "titan-donor-race" not in without:
        _after(trainer.ft_manager.manager, "start_quorum", trainer.ft_manager.manager.wait_quorum)
    if "titan-data-position" not in without:
        from trainquake.host.workloads.titan import data_position

        data_position.follow_the_step(trainer, goes_back)
    # The other sync modes train for a while before their first quorum anyway.
    if "titan-late-compile" not in without and trainer.ft_manager.use_async_quorum:
        from trainquake.host.workloads.titan import warm_up

        warm_up.before_the_first_step(trainer)


def _send_the_live_rate(optimizers: Any) -> None:
    """What a donor sends was cached at start-up. Its tensors are live, and its learning rates are not."""

    def state_dict() -> dict[str, Any]:
        optimizers.init_cache_state_dict()
        return dict(optimizers.cache_state_dict)

    optimizers.state_dict = state_dict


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
