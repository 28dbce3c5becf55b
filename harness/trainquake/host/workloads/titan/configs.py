"""TorchTitan's config for a job: Llama 3 at one of two sizes, or the user's own, and then the job's keys."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from trainquake.host.workloads.titan import assets

#: For each size: TorchTitan's name for it, and the defaults of batch, context, lr and warmup.
SIZES = {"debug": ("debugmodel", 4, 32, 1e-3, 20), "8b": ("8B", 1, 8192, 3e-4, 200)}
_NEVER = 10**9


def config_for(settings: SimpleNamespace, scratch: Path) -> Any:
    from torchtitan.config import ConfigManager

    if settings.module:
        config = ConfigManager().parse_args([f"--module={settings.module}", f"--config={settings.config}"])
        if not hasattr(config, "fault_tolerance"):
            raise ValueError(
                f"{settings.config} is no FaultTolerantTrainer.Config; see TorchTitan's experiments/torchft"
            )
    else:
        config = llama3(settings, scratch)
    _fit_to_the_job(config, settings, scratch)
    return config


def with_flags(config: Any, flags: list[str]) -> Any:
    """As TorchTitan's command line would change it."""
    import tyro
    from torchtitan.config.manager import ConfigManager, custom_registry

    ConfigManager()
    return tyro.cli(type(config), args=flags, default=config, registry=custom_registry) if flags else config


def llama3(settings: SimpleNamespace, scratch: Path) -> Any:
    """There is no stock fault-tolerant config of the 8B size, so both sizes grow from the debug one."""
    from torchtitan.components.optimizer import default_adamw
    from torchtitan.experiments.torchft.llama3 import model_registry
    from torchtitan.experiments.torchft.llama3.config_registry import llama3_torchft_debugmodel
    from torchtitan.models.common.config_utils import decoder_vocab_size

    flavor, batch, context, lr, warmup = SIZES[settings.size]
    config = llama3_torchft_debugmodel()
    config.model_spec = model_registry(flavor)
    config.model_spec.model.layers = config.model_spec.model.layers[: settings.layers]
    config.loss.global_vocab_size = decoder_vocab_size(config.model_spec)
    config.hf_assets_path = settings.tokenizer or assets.tokenizer(scratch)
    if settings.data:
        config.dataloader.dataset, config.dataloader.dataset_path = _streamed(settings.data), settings.data
    elif settings.size == "debug":
        # That name stands for any folder that `datasets` can load. It is converted whole.
        config.dataloader.dataset, config.dataloader.dataset_path = "c4_test", assets.data(scratch)
    else:
        config.dataloader.dataset = "c4"
    config.training.local_batch_size, config.training.seq_len = (
        settings.batch or batch,
        settings.context or context,
    )
    config.optimizer.param_groups = default_adamw(lr=settings.lr or lr).param_groups
    # It trains until it is stopped, on a schedule that does not depend on when that is.
    config.training.steps = _NEVER
    config.lr_scheduler.warmup_steps, config.lr_scheduler.decay_ratio = settings.warmup or warmup, 0.0
    config.profiler.enable_profiling = False
    config.debug.enable_structured_logging = False
    if settings.size == "debug":
        config.activation_checkpoint = None
    return config


def _streamed(folder: str) -> str:
    """The name of a data set that reads the folder as it goes. TorchTitan has one for C4's layout only."""
    from datasets import load_dataset
    from torchtitan.hf_datasets.text_datasets import DATASETS

    stream = functools.partial(load_dataset, split="train", streaming=True)
    DATASETS["streamed"] = dataclasses.replace(DATASETS["c4_test"], path=folder, loader=stream)
    return "streamed"


def _fit_to_the_job(config: Any, settings: SimpleNamespace, scratch: Path) -> None:
    tolerance, replica = config.fault_tolerance, int(os.environ["REPLICA_GROUP_ID"])
    tolerance.enable, tolerance.replica_id, tolerance.group_size = True, replica, settings.replicas
    tolerance.min_replica_size = settings.min_replicas
    tolerance.process_group_timeout_ms = math.ceil(1000 * settings.collective)
    tolerance.semi_sync_method = None if settings.sync == "ddp" else settings.sync.replace("-", "_")
    tolerance.sync_steps, tolerance.num_fragments = settings.sync_every, settings.fragments
    tolerance.fragment_sync_delay = settings.fragment_sync_delay
    tolerance.process_group = vars(settings).get("process_group") or tolerance.process_group
    # A graph would capture torchft's allreduce once, and never see another quorum.
    config.training.disable_cuda_graphs = True
    config.debug.seed = settings.seed
    # A rank may wait for a sibling that is itself waiting for a quorum.
    config.comm.init_timeout_seconds = config.comm.train_timeout_seconds = math.ceil(2 * settings.quorum)
    # It lasts as long as the host, so a restart in place need not read its data from the start.
    config.dump_folder = str(scratch / f"replica-{replica}")
    if "checkpoints" in vars(settings):
        saving = config.checkpoint
        saving.enable, saving.folder, saving.keep_latest_k = True, settings.checkpoints, 2
        saving.interval = settings.checkpoint_every * settings.sync_every // settings.fragments
