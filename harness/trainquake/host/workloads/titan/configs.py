"""TorchTitan's config for a job: Llama 3 at one of two sizes, or the user's own, and then the job's keys."""

from __future__ import annotations

import importlib.util
import math
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from trainquake.host.workloads.titan import assets, cpu, workarounds
from trainquake.host.workloads.titan.release import C4, LlamaRecipe, Release
from trainquake.host.workloads.titan.release_0_3 import Release03

#: For each size: TorchTitan's name for it, and the defaults of batch, context, lr and warmup.
SIZES = {"debug": ("debugmodel", 4, 32, 1e-3, 20), "8b": ("8B", 1, 8192, 3e-4, 200)}
_NEVER = 10**9


def installed_release() -> Release:
    return Release() if importlib.util.find_spec("torchtitan.training_engine") else Release03()


def config_for(release: Release, settings: SimpleNamespace, scratch: Path) -> Any:
    if settings.module:
        config = release.own_config(settings.module, settings.config)
        if not hasattr(config, "fault_tolerance"):
            raise ValueError(
                f"{settings.config} is no FaultTolerantTrainer.Config; see TorchTitan's experiments/torchft"
            )
    else:
        config = llama3(release, settings, scratch)
    _fit_to_the_job(release, config, settings, scratch)
    if settings.device == "cpu":
        cpu.adapt_config(release, config)
    workarounds.for_config(release, config, settings.without, settings.quorum)
    return release.with_flags(config, settings.flags) if settings.flags else config


def data_of(settings: SimpleNamespace) -> str | None:
    """With its own tokenizer, the full size trains on C4."""
    return settings.data or (C4 if settings.size == "8b" and settings.tokenizer else None)


def llama3(release: Release, settings: SimpleNamespace, scratch: Path) -> Any:
    flavor, batch, context, lr, warmup = SIZES[settings.size]
    recipe = LlamaRecipe(
        flavor,
        settings.layers,
        settings.batch or batch,
        settings.context or context,
        settings.lr or lr,
        settings.warmup or warmup,
        settings.dtype,
        settings.tensor_parallel,
        settings.pipeline_parallel,
        settings.pipeline_schedule,
        recomputes_activations=settings.size != "debug",
        data=data_of(settings),
    )
    config = release.llama3(recipe)
    config.hf_assets_path = settings.tokenizer or assets.tokenizer(scratch)
    # It trains until it is stopped, on a schedule that does not depend on when that is.
    config.training.steps = _NEVER
    config.debug.enable_structured_logging = False
    return config


def _fit_to_the_job(release: Release, config: Any, settings: SimpleNamespace, scratch: Path) -> None:
    tolerance, replica = config.fault_tolerance, int(os.environ["REPLICA_GROUP_ID"])
    tolerance.enable, tolerance.replica_id, tolerance.group_size = True, replica, settings.replicas
    tolerance.min_replica_size = settings.min_replicas
    tolerance.process_group_timeout_ms = math.ceil(1000 * settings.collective)
    tolerance.semi_sync_method = None if settings.sync == "ddp" else settings.sync.replace("-", "_")
    tolerance.sync_steps, tolerance.num_fragments = settings.sync_every, settings.fragments
    tolerance.fragment_sync_delay = settings.fragment_sync_delay
    tolerance.process_group = vars(settings).get("process_group") or tolerance.process_group
    # A graph would capture torchft's allreduce once, and never see another quorum.
    release.turn_graphs_off(config)
    config.debug.seed = settings.seed
    # A rank may wait for a sibling that is itself waiting for a quorum.
    config.comm.init_timeout_seconds = config.comm.train_timeout_seconds = math.ceil(2 * settings.quorum)
    # It lasts as long as the host, so a restart in place need not read its data from the start.
    config.dump_folder = str(scratch / f"replica-{replica}")
    if "checkpoints" in vars(settings):
        saving = release.turn_checkpointer_on(config)
        saving.folder, saving.keep_latest_k = settings.checkpoints, 2
        saving.interval = settings.checkpoint_every * settings.sync_every // settings.fragments
