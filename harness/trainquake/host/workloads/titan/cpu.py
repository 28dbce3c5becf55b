"""All that TorchTitan 0.3.0 needs in order to run on a CPU. On a GPU, nothing here is called."""

from __future__ import annotations

import importlib.util
import os
import sys
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch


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
    if importlib.util.find_spec("triton") is None:
        # Kernels for mixtures of experts, which Llama never calls.
        sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = MagicMock()


def adapt_config(config: Any) -> None:
    adapt_model(config)
    config.fault_tolerance.process_group = "gloo"


def adapt_model(config: Any) -> None:
    from torchtitan.models.common.attention import ScaledDotProductAttention

    # FlexAttention has no backward pass on a CPU.
    for layer in config.model_spec.model.layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()


def adapt_trainer(trainer: Any) -> None:
    for part in trainer.model_parts:
        for module in part.modules():
            # Gloo has no PREMUL_SUM.
            if isinstance(module, torch.distributed.fsdp.FSDPModule):
                module.set_force_sum_reduction_for_comms(True)
