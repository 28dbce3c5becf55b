"""All that every release of TorchTitan needs in order to run on a CPU. On a GPU, nothing here is called."""

from __future__ import annotations

import os
from types import SimpleNamespace
from typing import Any

import torch

from trainquake.host.workloads.titan.release import Release


def adapt_imports() -> None:
    """Call this before any other part of TorchTitan is imported: they copy these names."""
    from torchtitan.tools import utils

    def nothing(*_: object) -> None:
        pass

    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    utils.device_type = "cpu"
    utils.device_module = SimpleNamespace(
        **dict.fromkeys(("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"), nothing),
        current_device=lambda: 0,
        device_count=lambda: 1,
        get_device_name=lambda device: "cpu",
        get_device_properties=lambda device: SimpleNamespace(total_memory=memory),
        memory_stats=lambda device: {},
    )


def adapt_config(release: Release, config: Any) -> None:
    # FlexAttention has no backward pass on a CPU.
    release.adapt_model_to_cpu(config)
    config.fault_tolerance.process_group = "gloo"


def adapt_model(model_parts: list[torch.nn.Module]) -> None:
    for module in (module for part in model_parts for module in part.modules()):
        # Gloo has no PREMUL_SUM.
        if isinstance(module, torch.distributed.fsdp.FSDPModule):
            module.set_force_sum_reduction_for_comms(True)
