"""All that differs in TorchTitan 0.3, which is the last release that runs on the ROCm image's torch."""

from __future__ import annotations

import dataclasses
import importlib.util
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any
from unittest.mock import MagicMock, patch

import torch

from trainquake.host.workloads.titan import assets
from trainquake.host.workloads.titan.release import C4, LlamaRecipe, Release, TrainerParts


class TrainerParts03(TrainerParts):
    def __init__(self, trainer: Any) -> None:
        self.trainer = self.engine = trainer
        self.optimizers, self.schedulers = trainer.optimizers, trainer.lr_schedulers
        self.degrees, self.microbatches = trainer.parallel_dims, trainer.num_pipeline_parallel_microbatches

    def steps_done(self, is_in_a_step: bool) -> int:
        return int(self.trainer.step - is_in_a_step)

    def load_data_position(self, step: int) -> None:
        self.trainer.checkpointer._ft_load()

    def on_each_loss(self, tell: Callable[[torch.Tensor], None]) -> None:
        forward_backward = self.trainer.forward_backward_step

        def telling(**arguments: Any) -> Any:
            loss = forward_backward(**arguments)
            tell(loss.detach() * self.trainer.gradient_accumulation_steps)
            return loss

        self.trainer.forward_backward_step = telling

    def forward_backward(self, batches: list[Any]) -> None:
        device, is_pipelined = self.trainer.device, self.degrees.pp_enabled

        def on_device(value: Any) -> Any:
            return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value

        inputs = [{key: on_device(value) for key, value in batch.items()} for batch, _ in batches]
        labels = [on_device(own) for _, own in batches]
        type(self.trainer).forward_backward_step(
            self.trainer,
            input_dict=inputs if is_pipelined else inputs[0],
            labels=labels if is_pipelined else labels[0],
            global_valid_tokens=torch.tensor(labels[0].numel(), device=device),
        )

    def read_again(self, batches: list[Any]) -> Iterable[Any]:
        return batches

    def work_around_own_defects(self, without: Collection[str]) -> None:
        if "titan-stale-lr" not in without:
            _send_the_live_rate(self.optimizers)
        if "titan-pipeline-step" not in without and self.degrees.pp_enabled:
            _take_microbatches(self.trainer.pp_schedule)


class Release03(Release):
    parts = TrainerParts03
    _LOGGING = "torchtitan.tools.logging"

    def adapt_imports(self, is_on_cpu: bool) -> None:
        # TorchTitan calls it by the name that it has from torch 2.14 on.
        if not hasattr(torch.distributed, "set_timeout"):
            vars(torch.distributed)["set_timeout"] = torch.distributed.distributed_c10d._set_pg_timeout
        if is_on_cpu and importlib.util.find_spec("triton") is None:
            # Kernels for mixtures of experts, which Llama never calls.
            sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = MagicMock()

    def own_config(self, module: str, name: str) -> Any:
        from torchtitan.config import ConfigManager

        return ConfigManager().parse_args([f"--module={module}", f"--config={name}"])

    def with_flags(self, config: Any, flags: list[str]) -> Any:
        import tyro
        from torchtitan.config.manager import ConfigManager, custom_registry

        ConfigManager()
        return tyro.cli(type(config), args=flags, default=config, registry=custom_registry)

    def llama3(self, recipe: LlamaRecipe) -> Any:
        from torchtitan.components.optimizer import default_adamw
        from torchtitan.experiments.torchft.llama3 import model_registry
        from torchtitan.experiments.torchft.llama3.config_registry import llama3_torchft_debugmodel
        from torchtitan.models.common.config_utils import decoder_vocab_size

        config = llama3_torchft_debugmodel()
        config.model_spec = model_registry(recipe.flavor)
        config.model_spec.model.layers = config.model_spec.model.layers[: recipe.layers]
        config.loss.global_vocab_size = decoder_vocab_size(config.model_spec)
        config.parallelism.tensor_parallel_degree = recipe.tensor_parallel
        config.parallelism.pipeline_parallel_degree = recipe.pipeline_parallel
        config.parallelism.pipeline_parallel_schedule = recipe.pipeline_schedule
        config.parallelism.pipeline_parallel_microbatch_size = recipe.batch
        config.training.local_batch_size = recipe.batch * recipe.pipeline_parallel
        config.training.seq_len = recipe.context
        config.training.dtype = config.training.mixed_precision_reduce = recipe.dtype
        config.dataloader.dataset = self.dataset(recipe.data)
        config.optimizer.param_groups = default_adamw(lr=recipe.lr).param_groups
        config.lr_scheduler.warmup_steps, config.lr_scheduler.decay_ratio = recipe.warmup, 0.0
        config.profiler.enable_profiling = False
        if not recipe.recomputes_activations:
            config.activation_checkpoint = None
        return config

    def dataset(self, data: str | None) -> str:
        """The name of one that is read as it goes. TorchTitan has such a one for C4's layout only."""
        from datasets import IterableDataset, load_dataset
        from torchtitan.hf_datasets.text_datasets import DATASETS

        def stream(_: str) -> Any:
            if data:
                return load_dataset(data, split="train", streaming=True)
            return IterableDataset.from_generator(_endless_rows)

        DATASETS["streamed"] = dataclasses.replace(DATASETS["c4_test"], path=data or "", loader=stream)
        return C4 if data == C4 else "streamed"

    def model_of(self, config: Any) -> Any:
        return config.model_spec.model

    def has_a_checkpointer(self, config: Any) -> bool:
        return bool(config.checkpoint.enable)

    def turn_checkpointer_on(self, config: Any) -> Any:
        config.checkpoint.enable = True
        return config.checkpoint

    def adapt_model_to_cpu(self, config: Any) -> None:
        from torchtitan.models.common.attention import ScaledDotProductAttention

        for layer in config.model_spec.model.layers:
            layer.attention.inner_attention = ScaledDotProductAttention.Config()

    def work_around_own_defects(self, config: Any, without: Collection[str]) -> None:
        if "titan-fused-qkv" not in without:
            _unfuse(config.model_spec.model)
        if "titan-spmd-types" not in without and config.parallelism.spmd_backend == "spmd_types":
            # TorchTitan's default, which torch 2.13's FSDP refuses on any device.
            config.parallelism.spmd_backend = "partial_dtensor"
        if "titan-tensor-parallel" not in without:
            from torchtitan.distributed.utils import set_spmd_backend

            # The ordinary trainer makes this call, and the fault-tolerant one forgets to.
            set_spmd_backend(config.parallelism.spmd_backend)


def _endless_rows() -> Iterator[dict[str, str]]:
    text = assets.EndlessText()
    yield from map(text.__getitem__, range(len(text)))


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


def _send_the_live_rate(optimizers: Any) -> None:
    """What a donor sends was cached at start-up. Its tensors are live, and its learning rates are not."""

    def state_dict() -> dict[str, Any]:
        optimizers.init_cache_state_dict()
        return dict(optimizers.cache_state_dict)

    optimizers.state_dict = state_dict


def _take_microbatches(schedule: Any) -> None:
    """TorchTitan gives a schedule its batch already split, which torch takes only from 2.14 on."""
    step = schedule.step

    def split_already(*, arg_mbs: Any, kwarg_mbs: list[Any], target_mbs: Any, **more: Any) -> Any:
        inputs = arg_mbs or [()] * len(kwarg_mbs), kwarg_mbs
        with patch.object(schedule, "_split_inputs", lambda *_: inputs):
            return step(target=target_mbs and torch.cat(target_mbs), **more)

    if "arg_mbs" not in inspect.signature(step).parameters:
        schedule.step = split_already
